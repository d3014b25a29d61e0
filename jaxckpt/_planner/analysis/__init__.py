"""Explaining a schedule in the user's terms."""
