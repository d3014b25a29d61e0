"""Each module here adds its `CHECKS` to the table."""
