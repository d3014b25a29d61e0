"""The bytes and seconds of a schedule. Nothing here knows JAX."""
