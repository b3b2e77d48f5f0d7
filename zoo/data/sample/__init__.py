"""A sample of Fashion-MNIST, with its credit and licence."""
