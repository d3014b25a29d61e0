"""Reads and writes at constant offsets, as the slices and pads that tiles can follow.

JAX writes `x.at[:, 1:].set(y)` as a scatter, and its transpose as a gather. Only a window that
covers most of its array is rewritten: a small one is cheaper to update in place than to pad.
"""

from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.ir import ops

_WRITES = ("dynamic_update_slice", "scatter", "scatter-add")


def shifted(at: Equation) -> list[int] | None:
    """The same results from `slice` and `pad`."""
    ins, params, values = at.ins, at.params, at.values
    if values[ins[0]].sharded:
        return None
    shape, writes = values[ins[0]].shape, at.op in _WRITES
    if at.op.startswith("dynamic"):
        starts = [_constant(at, v) for v in (ins[2:] if writes else ins[1:])]
        update = ins[1] if writes else None
    else:
        window, collapsed, addressed, *batches = params["dimension_numbers"]
        whole = len(window) == len(shape) and not collapsed and not any(batches)
        if not whole or values[ins[1]].shape != (1,):
            return None
        start = _constant(at, ins[1])
        starts = [start if d in addressed else 0 for d in range(len(shape))]
        update = ins[2] if writes else None
    sizes = params["slice_sizes"] if update is None else values[update].shape
    lows = [start for start in starts if start is not None]
    if len(lows) < len(shape) or 2 * np.prod(sizes) < values[ins[0]].elements:
        return None
    gaps = [(low, n - size - low, 0) for low, size, n in zip(lows, sizes, shape, strict=True)]
    if any(min(gap) < 0 for gap in gaps) or not values[ins[0]].is_float:
        return None  # Out of bounds, each primitive has its own rule.
    if update is None:
        return at.apply(lambda x: lax.slice(x, lows, np.add(lows, sizes).tolist()), ins[:1])

    def written(x: Any, y: Any) -> list[Any]:
        padded = lax.pad(y, jnp.zeros((), y.dtype), gaps)
        if values[ins[0]].zero:
            return [padded]
        if at.op == "scatter-add":
            return [x + padded]
        return [lax.select(lax.pad(jnp.ones(sizes, bool), np.False_, gaps), padded, x)]

    return at.apply(written, [ins[0], update])


def _constant(at: Equation, v: int) -> int | None:
    """The one integer that a value is known to hold."""
    while view := at.made_by(v, *ops.VIEWS):
        v = view.ins[0]
    if v not in at.literals or np.size(at.literals[v]) != 1:
        return None
    return int(np.asarray(at.literals[v]).item())


def mirrored_border(at: Equation) -> list[int] | None:
    """The `rev` of reflected padding, as its few rows in the other order."""
    (v,), axes = at.ins, at.params["dimensions"]
    maker = at.made_by(v, "slice", "split")
    if len(axes) != 1 or maker is None or at.values[v].sharded:
        return None
    (axis,) = axes
    rows, whole = at.values[v].shape[axis], at.values[maker.ins[0]].shape[axis]
    if not 0 < rows <= tuning.BORDER or rows * tuning.ENOUGH_UNITS > whole:
        return None

    def mirrored(x: Any) -> list[Any]:
        pieces = [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in reversed(range(rows))]
        return [lax.concatenate(pieces, axis) if rows > 1 else x]

    return at.apply(mirrored, [v])
