"""From a flow and a placement to a JAX program."""
