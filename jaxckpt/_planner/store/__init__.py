"""Plans in files and caches, and telling which program a plan is for."""
