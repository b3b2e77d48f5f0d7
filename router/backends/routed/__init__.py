"""The backend of `distribute`, which all-reduces only the gradients of the route."""
