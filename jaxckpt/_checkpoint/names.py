"""Tagging values for a policy, and finding the tags in a program."""

import collections
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.ad_checkpoint import Offloadable, checkpoint_name
from jax.extend.core import Jaxpr, Var, primitives

from jaxckpt._base.private.equations import inner_jaxprs, name_given_by, uses_remat3
from jaxckpt._checkpoint.jaxprs import operands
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


def _names_in(jaxpr: Jaxpr, *, within: str | None = None) -> Iterator[str]:
    """The tags at any depth, or only those `within` some primitive."""
    for eqn in jaxpr.eqns:
        if within is None and (given := name_given_by(eqn)) is not None:
            yield given
        for inner in inner_jaxprs(eqn):
            yield from _names_in(inner, within=None if eqn.primitive.name == within else within)


def warn_of_idle_names(policy: Policy, jaxpr: Jaxpr, function: str) -> None:
    """Warns of each name in `policy` that selects nothing in `jaxpr`, or is offloaded in vain."""
    patterns = [pattern for term in policy._terms() for pattern in term._patterns()]
    given = sorted(set(_names_in(jaxpr))) if patterns else []
    for pattern in patterns:
        if not any(matches(name, pattern) for name in given):
            warn(
                f"The name {pattern!r} in policy={policy!r} matches nothing in {function}, whose "
                f"names are {given}. Correct it, or tag a value with `x = jaxckpt.name(x, ...)`."
            )
    hidden = _names_in(jaxpr, within="custom_vjp_call") if patterns and uses_remat3() else ()
    for name in sorted(set(hidden)):
        if any(matches(name, pattern) for pattern in patterns):
            warn(
                f"With JAX_REMAT3=1, policy={policy!r} can't keep or offload {name!r}, which "
                f"{function} tags inside a jax.custom_vjp. Write that rule with jaxckpt.custom_vjp."
            )
    for name in _offloaded_in_vain(policy, jaxpr) if patterns else ():
        warn(
            f"policy={policy!r} can't offload {name!r}, which {function} returns: whatever reads "
            "it next keeps it on the device. Name it where it is read. For a stack of blocks, "
            f"start each with `x = jaxckpt.name(x, {name!r})`."
        )


def _offloaded_in_vain(policy: Policy, jaxpr: Jaxpr) -> list[str]:
    """The names of results that this checkpoint does not read, or that the next one will keep."""
    returned, moved_inputs = {}, set()

    def visit(jaxpr: Jaxpr, inputs: set[Any], results: set[Any]) -> None:
        readers = collections.Counter(x for eqn in jaxpr.eqns for x in operands(eqn))
        for eqn in reversed(jaxpr.eqns):
            if eqn.primitive.name == "jit":
                (inner,) = inner_jaxprs(eqn)
                visit(
                    inner,
                    _paired(inner.invars, eqn.invars, inputs),
                    _paired(inner.outvars, eqn.outvars, results),
                )
            elif (given := name_given_by(eqn)) is not None and isinstance(eqn.invars[0], Var):
                source, var = eqn.invars[0], eqn.outvars[0]
                if not isinstance(policy(primitives.name_p, var.aval, name=given), Offloadable):
                    continue
                if source in inputs:
                    moved_inputs.add(_form(var))
                elif {source, var} & results:
                    returned[given, _form(var)] = readers[source] + readers[var] == 1

    inputs = {*jaxpr.constvars, *jaxpr.invars}
    visit(jaxpr, inputs, {x for x in jaxpr.outvars if isinstance(x, Var)})
    carried = set(map(_form, inputs))
    return [
        name
        for (name, form), unread in returned.items()
        if form not in moved_inputs and (unread or form in carried)
    ]


def _paired(inner: Sequence[Any], outer: Sequence[Any], chosen: set[Any]) -> set[Any]:
    pairs = zip(inner, outer, strict=True)
    return {a for a, b in pairs if isinstance(a, Var) and isinstance(b, Var) and b in chosen}


def _form(var: Any) -> tuple[Any, Any]:
    return getattr(var.aval, "shape", None), getattr(var.aval, "dtype", None)


def warn(message: str) -> None:
    """Warns at the nearest line of the user's."""
    here = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(jax.__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(here):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
