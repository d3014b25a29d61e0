"""Telling XLA when an array may exist: it would merge repeated work, and start other work early."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import AbstractValue, ShapedArray
from jax.extend.core.primitives import convert_element_type_p

from jaxckpt._base.quirks import Quirks
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Chunk, Step

Env = dict[int, Any]
# Cuts an array as a slice cuts the value `v`. The array has v's rank, and varies along some axes.
Cutter = Callable[[Any, int, Sequence[int]], Any]


class MachineLike(Protocol):
    """What a loop needs of the `Machine` that it is part of."""

    @property
    def quirks(self) -> Quirks: ...

    @property
    def masks(self) -> Any: ...

    def inside(self, cutter: Cutter) -> "MachineLike": ...

    def on_one_device(self, masks: Mapping[Any, Any]) -> "MachineLike": ...

    def for_chunk(self, graph: Graph, chunk: Chunk) -> tuple[Chunk, "MachineLike"]: ...

    def run(
        self,
        graph: Graph,
        steps: Sequence[Step],
        env: Env,
        keep: Iterable[int],
        *,
        partial_sums: Sequence[tuple[int, int]] = (),
    ) -> None: ...


def dtype_of(graph: Graph, v: int) -> Any:
    """The dtype that a value is computed in."""
    return jnp.float32 if v in graph.wide else graph.avals[v].dtype


def hide(
    values: Sequence[Any], after: Sequence[Any], quirks: Quirks
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns both lists. XLA takes `values` for new ones, which exist only once `after` does."""
    sides = [list(values), list(after)]
    # Under shard_map, tying a shared value to one that varies by device would make it vary too.
    for axes in dict.fromkeys(map(varying, values)):
        chosen = [[i for i, x in enumerate(side) if varying(x) == axes] for side in sides]
        tie = _barrier if quirks.barriers_hold else _dependency
        tied = tie(*([side[i] for i in each] for side, each in zip(sides, chosen, strict=True)))
        for side, each, new in zip(sides, chosen, tied, strict=True):
            for i, x in zip(each, new, strict=True):
                side[i] = x
    return sides[0], sides[1]


def varying(x: Any) -> frozenset[Any]:
    """The axes of a `shard_map` along which an array, or a type, differs between devices."""
    aval = x if isinstance(x, AbstractValue) else jax.typeof(x)
    return aval.manual_axis_type.varying if isinstance(aval, ShapedArray) else frozenset()


def varied(x: Any, axes: frozenset[Any]) -> Any:
    """`x`, typed as differing along `axes` of a `shard_map`, as a loop's carry must be."""
    missing = axes - varying(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def typed(graph: Graph, v: int, x: Any) -> Any:
    """`x` with the type of a value, as a loop's carry or a branch's result must have."""
    return varied(jnp.asarray(x, dtype_of(graph, v)), varying(graph.avals[v]))


def weak_as(x: Any, aval: Any) -> Any:
    """`x`, weakly typed just if `aval` is. A result that a loop fills has its buffer's type."""
    weak = getattr(aval, "weak_type", False)
    if getattr(jax.typeof(x), "weak_type", False) == weak:
        return x
    return convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def _barrier(values: Sequence[Any], after: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return lax.optimization_barrier((values, after))


def _dependency(values: Sequence[Any], after: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Without a barrier only a true data dependency will do: a test that is true either way."""
    numbers = [x for x in (*values, *after) if x.size and jnp.issubdtype(x.dtype, jnp.floating)]
    probe = sum(map(_corner, numbers), jnp.float32(0))
    true = lax.cond(jnp.isnan(probe), lambda: True, lambda: lax.optimization_barrier(True))
    return [lax.select(true, x, jnp.zeros_like(x)) for x in values], after


def _corner(x: Any) -> Any:
    """A number that depends on `x`. An axis that its type shards can be summed, but not indexed."""
    spec = (*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: x.ndim]
    return x[tuple(slice(None) if names else 0 for names in spec)].astype(jnp.float32).sum()


def isolated(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls a function whose result is like its last operand, in a computation of its own."""
    return lax.cond(lax.optimization_barrier(True), function, lambda *xs: xs[-1], *operands)


def filled(aval: Any, shape: Sequence[int]) -> Any:
    """Zeros with a type's dtype and sharding. A PRNG key stays one, unlike its zero tangent."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    zero = varied(jnp.zeros((), aval.dtype), varying(aval))
    return lax.broadcast_in_dim(zero, tuple(shape), (), out_sharding=sharding)


def blanks(
    graph: Graph,
    values: Iterable[int],
    env: Env,
    reads: Iterable[int],
    quirks: Quirks,
    *,
    wide: Iterable[int] = (),
    shapes: Mapping[int, tuple[int, ...]] | None = None,
) -> Env:
    """Zeros for a loop to fill, which take no memory before it starts and are its own.

    Args:
        graph: The graph.
        values: The values to stand for.
        env: The values so far.
        reads: Those that the loop reads.
        quirks: The target's.
        wide: Those of `values` that are held in single precision.
        shapes: Those of `values` that are held in another shape.
    """
    values, wide = list(values), set(wide)
    if not values:
        return {}
    arrays = [v for v in reads if graph.values[v].itemsize and v not in graph.literals]
    computed = [v for v in arrays if v not in graph.arguments and graph.values[v].shape]
    after = [env[v] for v in computed or arrays]
    # Each has a zero of its own. XLA would otherwise fill one array, and copy it for the others.
    given = [varied(jnp.float32(0), varying(graph.avals[v])) for v in values]
    zeros, found = dict(zip(values, hide(given, after, quirks)[0], strict=True)), {}
    for v in values:
        aval, value = graph.avals[v], graph.values[v]
        dtype = jnp.float32 if v in wide else dtype_of(graph, v)
        if jnp.issubdtype(dtype, jax.dtypes.extended):
            zero = varied(jnp.zeros((), dtype), varying(aval))
        else:
            zero = zeros[v].astype(dtype)
        sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
        shape = (shapes or {}).get(v, value.shape)
        sharding = sharding if shape == value.shape else None
        found[v] = lax.broadcast_in_dim(zero, shape, (), out_sharding=sharding)
    return found


def update(buffer: Any, piece: Any, offset: Any, axis: int) -> Any:
    ours, theirs = jax.typeof(buffer).sharding, jax.typeof(piece).sharding
    if ours.mesh.empty and theirs.mesh.explicit_axes:
        # Outside `jax.set_mesh`, the type of what a scan stacks can lack its mesh.
        buffer = jax.sharding.reshard(buffer, theirs)
    return lax.dynamic_update_slice_in_dim(
        buffer, piece, offset, axis, allow_negative_indices=False
    )


def take(buffer: Any, offset: Any, size: int, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(buffer, offset, size, axis, allow_negative_indices=False)
