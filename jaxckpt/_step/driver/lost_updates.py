"""Refusing a step that trains an NNX module in place, where plain `jit` would lose the update.

To `jit` a module is a pytree, so the step works on a copy. That is fine if it returns the copy or
its state. It is also fine if a parameter only went through one of Flax's transforms, which gives
it a new tracer with the old value.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.extend.core import Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt._base.private.equations import inner_jaxprs

# What Flax's transforms do to a parameter that they only pass on.
_MOVES = ("transpose", "sharding_constraint", "reshard", "optimization_barrier", "copy")


def parameters(arguments: Any) -> dict[str, Any]:
    """The arrays of the `nnx.Param`s in the modules among some arguments, by path."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return {}
    found = {}
    nodes = jax.tree.leaves_with_path(arguments, is_leaf=lambda x: isinstance(x, nnx.Pytree))
    for start, node in nodes:
        if isinstance(node, nnx.Pytree):
            for path, variable in _params(node):
                for i, x in enumerate(jax.tree.leaves(variable)):
                    found[
                        f"{jax.tree_util.keystr((*start, *path), simple=True, separator='.')}#{i}"
                    ] = x
    return found


def _params(tree: Any) -> Iterator[tuple[Any, Any]]:
    nnx = sys.modules["flax.nnx"]
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return ((path, x) for path, x in pairs if isinstance(x, nnx.Param))


def unreturned(before: dict[str, Any], arguments: Any, result: Any) -> dict[str, Any]:
    """The `parameters` that hold other arrays than `before`, and that the result lacks."""
    if not before:
        return {}
    returned = set(map(id, jax.tree.leaves(result)))
    # A step may return its parameters in another form, such as cast or averaged.
    shapes = {jnp.shape(x) for _, param in _params(result) for x in jax.tree.leaves(param)}
    return {
        path: x
        for path, x in parameters(arguments).items()
        if x is not before.get(path) and id(x) not in returned and jnp.shape(x) not in shapes
    }


def check(name: str, paths: Sequence[str], jaxpr: Jaxpr) -> None:
    """Raises if a jaxpr does more than move its outputs, which are the parameters at `paths`.

    Raises:
        TypeError: An update would be lost.
    """

    def computes(used: Sequence[bool]) -> bool:
        return _computes(dce_jaxpr(jaxpr, used)[0])

    if not computes([True] * len(paths)):
        return
    path = next(path for path in paths if computes([other == path for other in paths]))
    raise TypeError(
        f"{name} changes the parameter {path.partition('#')[0]} in place and doesn't return it, so "
        "jaxckpt.jit would lose the update. Use jaxckpt.nnx.jit, or return the module."
    )


def _computes(jaxpr: Jaxpr) -> bool:
    """Whether any floating-point result is more than moved. Effects remain, but give no result."""
    wanted = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        outs = [var for var in eqn.outvars if id(var) in wanted]
        dtypes = (getattr(var.aval, "dtype", bool) for var in outs)
        if not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
            continue
        inner = inner_jaxprs(eqn)
        if any(map(_computes, inner)) if inner else eqn.primitive.name not in _MOVES:
            return True
        wanted.update(map(id, eqn.invars))
    return False
