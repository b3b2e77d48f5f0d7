"""The coarse half of a search: races whole networks on the user's data, to choose the outline to search inside."""
