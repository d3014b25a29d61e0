"""A whole step as a list of operations, loops and passes over its state."""
