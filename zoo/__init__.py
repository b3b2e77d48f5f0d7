"""Dynamic networks, their pretrained files, and a trainer."""
