"""Keeping a caller's arrays and tracers out of the caches."""

from jax.extend.core import Jaxpr


def without_consts(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, which still takes its consts but does not hold their values.

    On newer JAX a jaxpr holds them itself, and a variable is a const only while it has one.
    """
    if not getattr(jaxpr, "consts", ()):
        return jaxpr
    return jaxpr.replace(consts=[var.aval for var in jaxpr.constvars])
