"""Tagging values for a policy, and finding the tags in a program."""

import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._checkpoint.policy import Policy, matches
from jaxckpt._values import map_leaves

T = TypeVar("T")


def name(tree: T, name: str) -> T:
    """Tags the arrays in `tree`, so that `policies.names` can select them. Use what it returns.

    Args:
        tree: An array, or any Python value that holds arrays. It is not changed.
        name: The tag.

    Returns:
        An equal value, of the same types and key order, whose arrays carry the tag.

    Examples:
        >>> import jax.numpy as jnp
        >>> name({"z": jnp.ones(2), "flag": True}, "attn_out")
        {'z': Array([1., 1.], dtype=float32), 'flag': True}
    """
    if not isinstance(name, str):
        raise TypeError(
            f"name must be a string, but is a {type(name).__name__}. Call name(value, 'a_name')."
        )
    return map_leaves(lambda array: checkpoint_name(array, name), tree)


def name_given_by(eqn: JaxprEqn) -> str | None:
    """The tag, if this equation tags its operand."""
    if eqn.primitive.name == "name":
        return eqn.params["name"]
    operation: Any = eqn.params.get("_prim")  # With JAX_REMAT3=1.
    return operation.name if type(operation).__name__.startswith("CheckpointName") else None


def _names_in(jaxpr: Jaxpr) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if (given := name_given_by(eqn)) is not None:
            yield given
        for inner in inner_jaxprs(eqn):
            yield from _names_in(inner)


def warn_of_unmatched_names(policy: Policy, jaxpr: Jaxpr, function: str) -> None:
    """Warns of each name in `policy` that selects nothing in `jaxpr`."""
    patterns = [pattern for term in policy._terms() for pattern in term._patterns()]
    given = sorted(set(_names_in(jaxpr))) if patterns else []
    for pattern in patterns:
        if not any(matches(name, pattern) for name in given):
            warn(
                f"The name {pattern!r} in policy={policy!r} matches nothing in {function}, whose "
                f"names are {given}. Correct it, or tag a value with `x = jaxckpt.name(x, ...)`."
            )


def warn(message: str) -> None:
    """Warns at the nearest line of the user's."""
    here = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(jax.__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(here):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
