"""What a step of a dynamic network costs, against stock PyTorch on the same routes."""
