"""The search for a maximum along an array's one long axis, in a form that can be sliced along it.

    x = [1 5 | 7 2]      blocks' maxima: [5 | 7]      the best block: [no | yes]
    found = [0 1 | 1 0] within the blocks, and so [0 0 | 1 0] in all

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
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.ir.graph import Node, Value

_Mode = lax.GatherScatterMode


def _is_worth_blocks(x: Value) -> bool:
    return x.is_float and not x.sharded and x.size >= tuning.SMALLEST_SLICED


def over_axes(at: Equation) -> list[int] | None:
    """`(x == x.max(axes, keepdims=True)).astype(dtype)`, if the axes have most of the elements."""
    dtype, search = at.params["new_dtype"], at.made_by(at.ins[0], "eq")
    view = search and at.made_by(search.ins[1], "reshape")
    found = view and at.made_by(view.ins[0], "reduce_max", "reduce_min")
    if not (search and found and found.ins == search.ins[:1]):
        return None
    x, axes = at.values[search.ins[0]], tuple(found.params["axes"])
    kept = tuple(1 if d in axes else extent for d, extent in enumerate(x.shape))
    if not jnp.issubdtype(dtype, jnp.floating) or at.values[search.ins[1]].shape != kept:
        return None
    if not axes or not _is_worth_blocks(x):
        return None
    # The channels are no way out, as the layer before needs them all. A long batch axis is.
    batch = math.prod(kept[:-1])
    axis = max(axes, key=x.shape.__getitem__)
    most = min(x.elements // math.prod(kept) // tuning.STATISTIC, tuning.SLICE_LEVELS[-1])
    counts = range(tuning.ENOUGH_UNITS, most + 1)
    count = max((n for n in counts if x.shape[axis] % n == 0), default=0)
    if not count or batch >= tuning.ENOUGH_UNITS:
        return None
    within = tuple(d + 1 if d >= axis else d for d in axes)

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

    return at.apply(function, found.ins)


def _agree_out_of_bounds(scatter: Node, gather: Node) -> bool:
    """Whether a row whose id is out of bounds meets a maximum that it took part in, or none.

    Otherwise it is compared with a fill value, or with a segment that it was dropped from, and its
    own block can't tell the answer.
    """
    if gather.params["mode"] == _Mode.FILL_OR_DROP:
        return bool(np.isnan(gather.params["fill_value"]))  # Nothing equals NaN.
    return scatter.params["mode"] != _Mode.FILL_OR_DROP


def over_segments(at: Equation) -> list[int] | None:
    """`x == segment_max(x, ids)[ids]`, if a table for each block is smaller than the rows."""
    gather = at.made_by(at.ins[1], "gather")
    found = gather and at.made_by(gather.ins[0], "scatter-max", "scatter-min")
    if not (gather and found and found.ins[1:] == (gather.ins[1], at.ins[0])):
        return None
    table, ids, x = (at.values[v] for v in found.ins)
    if not _is_worth_blocks(x) or at.values[at.ins[1]].shape != x.shape:
        return None
    if not _agree_out_of_bounds(found, gather):
        return None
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

        def rows(tables: Any, **out_of_bounds: Any) -> Any:
            return jax.vmap(
                lambda table, ids: table.at[ids].get(wrap_negative_indices=False, **out_of_bounds)
            )(tables, ids[..., 0])

        own, tops = (
            tables(lax.scatter_max, -empty, blocks),
            -tables(lax.scatter_min, empty, -blocks),
        )
        best = tops == jnp.maximum(tops.max(0), start)
        in_best = rows(best, mode=gather.params["mode"], fill_value=False)
        return [jnp.logical_and(blocks == rows(own, mode="clip"), in_best).reshape(x.shape)]

    return at.apply(function, found.ins)
