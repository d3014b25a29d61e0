"""The search for a maximum along an array's one long axis, in a form that can be sliced along it.

The derivative of a maximum looks for the elements that equal it, and so must see the very copy that
it came from. Over a long axis that would keep the array whole. The same elements are those that
equal the maximum of their own block, in the blocks whose maximum is the greatest. The first test
stays inside a slice, and the second is on a small array.

The derivative also divides by how many elements it found, and a block that is computed again may
have more or fewer equal ones. So what a block finds is scaled to the number that it first found.
Segments are not scaled, so their search and its count are kept or recomputed together.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import JaxprEqn

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.offsets import Form
from jaxckpt._planner.ir.graph import Node, Value


def blocked_form(
    eqn: JaxprEqn, ins: Sequence[int], producers: Mapping[int, Node], values: Sequence[Value]
) -> Form | None:
    """The same comparison in blocks, or its result as numbers, with the operands that it needs."""
    dtype, search = eqn.params.get("new_dtype", bool), producers.get(ins[0]) if ins else None
    numbers = eqn.primitive.name == "convert_element_type" and jnp.issubdtype(dtype, jnp.floating)
    if numbers and search and search.op == "eq":
        ins = search.ins
    elif eqn.primitive.name != "eq":
        return None
    view = producers.get(ins[1])
    found = producers.get(view.ins[0]) if view and view.ins else None
    if view is None or found is None:
        return None
    x = values[ins[0]]
    if x.sharded or not x.is_float or x.size < tuning.SMALLEST_SLICED:
        return None
    if view.op == "reshape" and found.op in ("reduce_max", "reduce_min") and found.ins == (ins[0],):
        return _over_axes(found, ins, values, dtype) if numbers else None
    if not numbers and view.op == "gather" and found.op in ("scatter-max", "scatter-min"):
        return (
            _over_segments(found, view, values) if found.ins[1:] == (view.ins[1], ins[0]) else None
        )
    return None


def _over_axes(found: Node, ins: Sequence[int], values: Sequence[Value], dtype: Any) -> Form | None:
    """`x == x.max(axes, keepdims=True)` as `dtype`, if those axes have most of the elements."""
    x, axes = values[ins[0]], tuple(found.params["axes"])
    kept = tuple(1 if d in axes else extent for d, extent in enumerate(x.shape))
    if values[ins[1]].shape != kept:
        return None
    # The channels are no way out, as the layer before needs them all. A long batch axis is.
    batch = math.prod(kept[:-1])
    axis = max(axes, key=x.shape.__getitem__)
    most = min(x.elements // math.prod(kept) // tuning.STATISTIC, tuning.SLICE_LEVELS[-1])
    counts = range(tuning.ENOUGH_UNITS, most + 1)
    count = max((n for n in counts if x.shape[axis] % n == 0), default=0)
    if not count or batch >= tuning.ENOUGH_UNITS:
        return None
    within = tuple(d + (d >= axis) for d in axes)

    def function(x: Any) -> list[Any]:
        blocks = (x if found.op == "reduce_max" else -x).reshape(
            *x.shape[:axis], count, -1, *x.shape[axis + 1 :]
        )
        # The two are written differently so as not to be merged: one is kept, and one recomputed.
        own, tops = blocks.max(within, keepdims=True), -(-blocks).min(within, keepdims=True)
        best = tops == tops.max(axis, keepdims=True)
        equal = blocks == own
        # The same goes for the two counts.
        now = equal.sum(within, jnp.float32, keepdims=True)
        first = x.size // own.size - (~equal).sum(within, jnp.int32, keepdims=True)
        share = best * first.astype(jnp.float32) / jnp.maximum(now, 1)
        return [(equal.astype(dtype) * share.astype(dtype)).reshape(x.shape)]

    return function, [ins[0]]


def _over_segments(found: Node, gather: Node, values: Sequence[Value]) -> Form | None:
    """`x == segment_max(x, ids)[ids]`, if a table for each block is smaller than the rows."""
    table, ids, x = (values[v] for v in found.ins)
    numbers, rest = found.params["dimension_numbers"], tuple(range(1, len(x.shape)))
    by_row = (
        tuple(numbers) == tuple(gather.params["dimension_numbers"]) == (rest, (0,), (0,), (), ())
    )
    if not by_row or ids.shape != (x.shape[0], 1) or table.shape[1:] != x.shape[1:]:
        return None
    # More blocks make smaller slices and more tables. Their sum is least near this many.
    depth = x.shape[0] // max(table.shape[0], 1)
    counts = (n for n in range(tuning.FEWEST_BLOCKS, depth // 2 + 1) if x.shape[0] % n == 0)
    count = min(counts, key=lambda n: abs(n - 2 * math.sqrt(depth)), default=0)
    if not count or table.sharded or ids.sharded or x.elements < tuning.FEWEST_BLOCKS * x.shape[0]:
        return None  # With few columns, the rows are small next to what they are computed from.

    def function(start: Any, ids: Any, x: Any) -> list[Any]:
        start, x = (start, x) if found.op == "scatter-max" else (-start, -x)
        blocks, ids = (each.reshape(count, -1, *each.shape[1:]) for each in (x, ids))
        empty = jnp.full((count, *table.shape), jnp.inf, x.dtype)

        def tables(scatter: Any, empty: Any, blocks: Any) -> Any:
            one = functools.partial(scatter, dimension_numbers=numbers, mode=found.params["mode"])
            return jax.vmap(one)(empty, ids, blocks)

        def rows(tables: Any) -> Any:
            # A row whose index is out of bounds is dropped, whatever it is compared with.
            return jax.vmap(
                lambda table, ids: table.at[ids[:, 0]].get(mode="clip", wrap_negative_indices=False)
            )(tables, ids)

        own, tops = (
            tables(lax.scatter_max, -empty, blocks),
            -tables(lax.scatter_min, empty, -blocks),
        )
        best = tops == jnp.maximum(tops.max(0), start)
        return [jnp.logical_and(blocks == rows(own), rows(best)).reshape(x.shape)]

    return function, list(found.ins)
