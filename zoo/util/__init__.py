"""Plumbing that knows nothing of networks: validation, files, downloads and the console."""
