"""What a search adds to training: estimators, evolution, and spaces made of the user's own modules."""
