"""What a search adds to training: its strategies, its prices, and spaces made of the user's own modules."""
