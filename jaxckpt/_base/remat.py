"""`jax.checkpoint`, made to save memory on every supported JAX.

A checkpoint relies on an optimization barrier to keep XLA from merging the recomputed values with
the originals. Before jax 0.12.1, XLA on CPU drops barriers before it merges. There, a checkpoint of
ours is compiled with a few of its inputs passed through a `select` that XLA can't see through, and
that waits for the cotangents. Only the compiling differs: the traced program is JAX's own, on every
version and for every device.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives
from jax.interpreters import mlir

from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.private.stacks import is_recomputed
from jaxckpt._base.private.traces import lowering_of
from jaxckpt._base.quirks import quirks_of
from jaxckpt._base.sizes import nbytes

# XLA reads through these without making an array, so merging them costs no memory.
_VIEWS = frozenset(
    {"broadcast_in_dim", "convert_element_type", "copy", "name", "reshape", "slice", "squeeze"}
    | {"stop_gradient", "transpose"}
)
# Hiding an input may copy it, so it must lead to this many times its size in results, most of which
# XLA would have fused and never stored.
_RETURN = 4
_LOOPS = ("scan", "while")


def remat(
    fun: Callable[..., Sequence[Any]],
    *,
    policy: Callable[..., Any] | None = None,
    prevent_cse: bool = True,
) -> Callable[..., Sequence[Any]]:
    """Checkpoints a pure function from arrays to a list of arrays."""
    if prevent_cse and not quirks_of("cpu").barriers_hold:
        _guard_on_cpu()
        policy = _Guarded(policy or jax.checkpoint_policies.nothing_saveable)
    return jax.checkpoint(fun, policy=policy, prevent_cse=prevent_cse)


def is_guarded(eqn: JaxprEqn) -> bool:
    """Whether an equation is a checkpoint that XLA can't merge even where barriers don't hold."""
    return isinstance(eqn.params.get("policy"), _Guarded)


@dataclasses.dataclass(frozen=True)
class _Guarded:
    """Marks a checkpoint as ours. The policy is the one parameter that every transform keeps."""

    policy: Callable[..., Any]

    def __call__(self, *args: Any, **params: Any) -> Any:
        return self.policy(*args, **params)


@functools.cache
def _guard_on_cpu() -> None:
    stock = lowering_of(primitives.remat_p)

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        if not (isinstance(params["policy"], _Guarded) and params["differentiated"]):
            return stock(ctx, *args, **params)

        def guarded(*values: Any) -> Sequence[Any]:
            hidden = _hide(params["jaxpr"], values)
            return primitives.remat_p.bind(*hidden, **{**params, "policy": None})

        return mlir.lower_fun(guarded, multiple_results=True)(ctx, *args)

    mlir.register_lowering(primitives.remat_p, lower, platform="cpu")


def _hide(jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
    """The inputs of a checkpoint's backward pass, such that what it recomputes looks new to XLA."""
    again = [eqn for eqn in jaxpr.eqns if is_recomputed(eqn.source_info, outermost=True)]
    early = {x for eqn in again for x in eqn.invars if isinstance(x, Var)}
    late = [x for var, x in zip(jaxpr.invars, values, strict=True) if var not in early]
    late = [x for x in late if _is_array(x) and x.size and jnp.issubdtype(x.dtype, jnp.inexact)]
    chosen = _worth_hiding(jaxpr.invars, again)
    if not late or not chosen:
        return list(values)
    # XLA folds this if the cotangents are constants. Nothing then comes between the two passes.
    unknown = jnp.isnan(sum(map(_corner, late)))
    true = lax.cond(unknown, lambda: lax.optimization_barrier(True), lambda: True)
    return [
        lax.select(true, x, jnp.zeros_like(x)) if var in chosen and _is_array(x) else x
        for var, x in zip(jaxpr.invars, values, strict=True)
    ]


def _is_array(x: Any) -> bool:
    aval = jax.typeof(x)
    return isinstance(aval, ShapedArray) and aval.memory_space == jax.memory.Space.Device


def _corner(x: Any) -> jax.Array:
    """A number that depends on `x`. An axis that its type shards can be summed, but not indexed."""
    spec = (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: x.ndim]
    return x[tuple(slice(None) if names else 0 for names in spec)].real.astype(jnp.float32).sum()


def _worth_hiding(inputs: Sequence[Var], eqns: Sequence[JaxprEqn]) -> set[Var]:
    """The smallest inputs from which the large results descend."""
    order = {var: (nbytes(var.aval), i) for i, var in enumerate(inputs)}
    saved, chosen = dict.fromkeys(inputs, 0), set()
    for sources, size in _results(eqns, {var: frozenset([var]) for var in inputs}):
        if sources and chosen.isdisjoint(sources):
            for var in sources:
                saved[var] += size
            if worth := [var for var in sources if saved[var] > _RETURN * nbytes(var.aval)]:
                chosen.add(min(worth, key=order.__getitem__))
    return chosen


def _results(
    eqns: Sequence[JaxprEqn], sources: dict[Var, frozenset[Var]]
) -> Iterator[tuple[frozenset[Var], int]]:
    """For each operation, the inputs that it descends from and the bytes that it makes."""
    for eqn in eqns:
        given = [sources.get(x, frozenset()) if isinstance(x, Var) else () for x in eqn.invars]
        every, inner = frozenset().union(*given), inner_jaxprs(eqn)
        sources.update(dict.fromkeys(eqn.outvars, every))
        # XLA inlines calls, and can then merge a part of one.
        if len(inner) == 1 and eqn.primitive.name not in _LOOPS:
            within = dict(zip(inner[0].invars, map(frozenset, given), strict=False))
            yield from _results(inner[0].eqns, within)
            for var, result in zip(eqn.outvars, inner[0].outvars, strict=False):
                sources[var] = within.get(result, every) if isinstance(result, Var) else every
        elif eqn.primitive.name not in _VIEWS:
            yield every, sum(nbytes(var.aval) for var in eqn.outvars)
