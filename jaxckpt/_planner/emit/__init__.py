"""From a schedule to a JAX program."""
