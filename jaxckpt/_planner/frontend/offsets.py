"""Reads and writes at constant offsets, as the slices and pads that tiles can follow.

JAX writes `x.at[:, 1:].set(y)` as a scatter, and its transpose as a gather. Only a window that
covers most of its array is rewritten: a small one is cheaper to update in place than to pad.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.extend.core import JaxprEqn

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node, Value

Form = tuple[Callable[..., list[Any]], list[int]]
_WRITES = ("dynamic_update_slice", "scatter", "scatter-add")


def shifted_form(
    eqn: JaxprEqn,
    ins: Sequence[int],
    producers: Mapping[int, Node],
    values: Sequence[Value],
    literals: Mapping[int, Any],
) -> Form | None:
    """The same results from `slice` and `pad`, with the operands that those need."""
    name, params = eqn.primitive.name, eqn.params
    if name not in (*_WRITES, "dynamic_slice", "gather", "rev") or values[ins[0]].sharded:
        return None
    if name == "rev":
        return _border(params["dimensions"], ins[0], producers, values)
    shape, writes = values[ins[0]].shape, name in _WRITES
    if name.startswith("dynamic"):
        starts = [_constant(v, producers, literals) for v in ins[1 + writes :]]
        update = ins[1] if writes else None
    else:
        window, collapsed, addressed, *batches = params["dimension_numbers"]
        whole = len(window) == len(shape) and not collapsed and not any(batches)
        if not whole or values[ins[1]].shape != (1,):
            return None
        start = _constant(ins[1], producers, literals)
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
        return lambda x: [lax.slice(x, lows, np.add(lows, sizes).tolist())], [ins[0]]

    def written(x: Any, y: Any) -> list[Any]:
        padded = lax.pad(y, jnp.zeros((), y.dtype), gaps)
        if values[ins[0]].zero:
            return [padded]
        if name == "scatter-add":
            return [x + padded]
        return [lax.select(lax.pad(jnp.ones(sizes, bool), np.False_, gaps), padded, x)]

    return written, [ins[0], update]


def _constant(v: int, producers: Mapping[int, Node], literals: Mapping[int, Any]) -> int | None:
    """The one integer that a value is known to hold."""
    while v in producers and producers[v].op in ops.VIEWS:
        v = producers[v].ins[0]
    return (
        int(np.asarray(literals[v]).item()) if v in literals and np.size(literals[v]) == 1 else None
    )


def _border(
    axes: Sequence[int], v: int, producers: Mapping[int, Node], values: Sequence[Value]
) -> Form | None:
    """The mirrored border of reflected padding, as its few rows in the other order."""
    maker = producers.get(v)
    if len(axes) != 1 or maker is None or maker.op not in ("slice", "split"):
        return None
    (axis,) = axes
    rows = values[v].shape[axis]
    if (
        not 0 < rows * tuning.ENOUGH_UNITS <= values[maker.ins[0]].shape[axis]
        or rows > tuning.BORDER
    ):
        return None

    def mirrored(x: Any) -> list[Any]:
        pieces = [lax.slice_in_dim(x, i, i + 1, axis=axis) for i in reversed(range(rows))]
        return [lax.concatenate(pieces, axis) if rows > 1 else x]

    return mirrored, [v]
