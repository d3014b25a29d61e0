"""Entry points and results."""
