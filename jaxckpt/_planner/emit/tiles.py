"""Reading and writing windows, and running a node on them. See `ir/tiles.py`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit import buffers
from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops.record import EdgeFill
from jaxckpt._planner.ir.tiles import Span, Tile

Apply = Callable[[Node, list[Any]], Sequence[Any]]


def read(x: Any, span: Span) -> Any:
    """A window of a whole value."""
    axis, length = span.axis, span.length
    if span.inside and not span.period:
        return buffers.take(x, span.start, length, axis)
    found, most = None, min(length, span.extent)
    for start in _laps(span):
        nearest = jnp.clip(start, 0, span.extent - most)
        piece = _shifted(buffers.take(x, nearest, most, axis), start - nearest, length, axis)
        there = _within(start, length, span.extent, axis, x.ndim)
        found = piece if found is None else jnp.where(there, piece, found)
    return found


def write(buffer: Any, window: Any, span: Span) -> Any:
    """`buffer` with the true elements of a window."""
    axis, length = span.axis, span.length
    if span.inside and not span.period:
        return buffers.update(buffer, window, span.start, axis)
    most = min(length, span.extent)
    for start in _laps(span):
        nearest = jnp.clip(start, 0, span.extent - most)
        new = _shifted(window, nearest - start, most, axis)
        there = _within(nearest - start, most, length, axis, buffer.ndim)
        piece = jnp.where(there, new, buffers.take(buffer, nearest, most, axis))
        buffer = buffers.update(buffer, piece, nearest, axis)
    return buffer


def _laps(span: Span) -> list[Any]:
    """Where a window starts, as seen from each lap of the ring that it can reach."""
    if not span.period:
        return [span.start]
    laps = 1 + math.ceil((span.length - 1) / span.period)
    return [span.start % span.period - lap * span.period for lap in range(laps)]


def _shifted(x: Any, offset: Any, length: int, axis: int) -> Any:
    """`length` elements of `x` from `offset`, with zeros past its ends."""
    padding = [(length, length, 0) if d == axis else (0, 0, 0) for d in range(x.ndim)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), padding)
    return buffers.take(padded, jnp.clip(offset + length, 0, x.shape[axis] + length), length, axis)


def _within(start: Any, length: int, extent: int, axis: int, rank: int, period: int = 0) -> Any:
    shape = [length if d == axis else 1 for d in range(rank)]
    positions = start + lax.broadcasted_iota(jnp.int32, shape, axis)
    return positions % period < extent if period else (positions >= 0) & (positions < extent)


def _masked(x: Any, span: Span, fill: Any) -> Any:
    if span.inside:
        return x
    true = _within(span.start, span.length, span.extent, span.axis, x.ndim, span.period)
    return jnp.where(true, x, fill)


def _cropped(x: Any, span: Span, crop: tuple[int, int]) -> Any:
    return lax.slice_in_dim(x, crop[0], sum(crop), axis=span.axis)


def _has_other_axes(x: Any) -> bool:
    """Whether an array's mesh axes are explicit where the current ones are not, or the reverse.

    That happens inside `auto_axes`, as in a gather with an `out_sharding`, and at its two ends.
    """
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return not own.empty and not current.empty and own.explicit_axes != current.explicit_axes


def _on_mesh_of(x: Any) -> contextlib.AbstractContextManager[Any]:
    if _has_other_axes(x):
        return jax.sharding.use_abstract_mesh(jax.typeof(x).sharding.mesh)
    return contextlib.nullcontext()


def _on_this_mesh(span: Span) -> Span:
    """A span whose start, which the loop over the tiles counts, can be used under these axes."""
    if _has_other_axes(span.start):
        return span._replace(start=jax.sharding.reshard(span.start, jax.P()))
    return span


def _window(operands: Sequence[Any], i: int, tile: Tile, span: Span) -> Any:
    """What a node sees of an operand, with the fill that it needs past the ends."""
    crop, fill = tile.crops[i], tile.slide.taps[i].fill
    x = _cropped(operands[i], span, crop) if crop else read(operands[i], span)
    if fill is EdgeFill.NOTHING:
        return x
    return _masked(
        x, span, operands[1] if fill is EdgeFill.GIVEN else jnp.array(fill.value, x.dtype)
    )


def run(node: Node, operands: list[Any], apply: Apply) -> Sequence[Any]:
    """The results of a node in its tiles, where `apply` runs a node's primitive."""
    count, operands = len(operands), list(operands)
    for tile in node.tiles:
        for i, span in enumerate(tile.spans[:count]):
            if span:
                with _on_mesh_of(operands[i]):
                    operands[i] = _window(operands, i, tile, _on_this_mesh(span))
        if tile.slide.placed:
            tile = tile._replace(spans=tuple(span and _on_this_mesh(span) for span in tile.spans))
            apply = functools.partial(_PLACED[node.op], tile=tile, apply=apply)
    if node.tiles and "unique_indices" in node.params:
        # The indices past the ends are anything.
        node = _with(node, unique_indices=False, indices_are_sorted=False)
    results = apply(node, operands)
    for tile in node.tiles:
        ends = zip(results, tile.spans[count:], tile.crops[count:], strict=True)
        results = [_cropped(x, span, crop) if span else x for x, span, crop in ends]
    return results


def _with(node: Node, **changes: Any) -> Node:
    return dataclasses.replace(node, params={**node.params, **changes})


def _split(node: Node, operands: list[Any], tile: Tile, apply: Apply) -> Sequence[Any]:
    """Each piece is the whole window, under its own positions."""
    (x,), count, axis = operands, len(node.outs), node.params["axis"]
    return apply(_with(node, sizes=(x.shape[axis],) * count), [lax.concatenate([x] * count, axis)])


def _joined(node: Node, operands: list[Any], tile: Tile, apply: Apply) -> Sequence[Any]:
    """At each position just one piece has a true element. XLA drops the concatenation."""
    found, *pieces = jnp.split(apply(node, operands)[0], len(operands), node.params["dimension"])
    for piece, span in zip(pieces, tile.spans[1:], strict=False):
        assert span is not None
        found = _masked(piece, span, found)
    return [found]


def _grouped(node: Node, operands: list[Any], tile: Tile, apply: Apply) -> Sequence[Any]:
    """A grouped matmul, with what the window has of each group."""
    span, sizes = tile.spans[0], operands[2]
    assert span is not None
    ends = jnp.clip(jnp.cumsum(sizes, -1, jnp.int32) - span.start, 0, span.length)
    return apply(node, [*operands[:2], jnp.diff(ends, axis=-1, prepend=0).astype(sizes.dtype)])


def _column(node: Node, indices: Any, span: Span) -> tuple[Any, Callable[[Any], Any]]:
    """The indices into a sliced axis, and a function that puts others in their place."""
    column = tuple(node.params["dimension_numbers"])[2].index(span.axis)
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    elif jnp.issubdtype(indices.dtype, jnp.unsignedinteger):
        # A huge index must stay past the end, and not wrap round to before the start.
        indices = jnp.minimum(indices, jnp.iinfo(jnp.int32).max).astype(jnp.int32)
    chosen = lax.broadcasted_iota(jnp.int32, indices.shape, indices.ndim - 1) == column
    return indices[..., column], lambda new: jnp.where(chosen, new[..., None], indices)


def _gathered(node: Node, operands: list[Any], tile: Tile, apply: Apply) -> Sequence[Any]:
    """The rows that are in the window, and zeros. The nearest tile answers for a stray index."""
    (table, indices), span = operands, tile.spans[0]
    assert span is not None
    asked, replaced = _column(node, indices, span)
    nearest = jnp.clip(asked, 0, span.extent - 1)
    local = nearest - span.start
    ours = (local >= 0) & (local < span.length)
    if node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        local = jnp.where(asked == nearest, local, -1)
    (rows,) = apply(node, [table, replaced(local)])
    ours = jnp.expand_dims(ours, node.params["dimension_numbers"].offset_dims)
    return [jnp.where(ours, rows, jnp.zeros((), rows.dtype))]


def _scattered(node: Node, operands: list[Any], tile: Tile, apply: Apply) -> Sequence[Any]:
    """Drops the rows that are for other windows."""
    (table, indices, rows), span = operands, tile.spans[0]
    assert span is not None
    asked, replaced = _column(node, indices, span)
    if node.params["mode"] == lax.GatherScatterMode.CLIP:
        asked = jnp.clip(asked, 0, span.extent - 1)
    dropping = _with(node, mode=lax.GatherScatterMode.FILL_OR_DROP)
    local = asked - span.start
    if local.size > 1:
        return apply(dropping, [table, replaced(local), rows])
    # XLA drops a single row by writing back what it reads at the nearest place. In jax 0.10.2 it
    # reads that from the whole array, outside the window. So this index must be in bounds.
    nearest = jnp.clip(local, 0, span.length - 1)
    (written,) = apply(dropping, [table, replaced(nearest), rows])
    return [jnp.where((local == nearest).all(), written, table)]


_PLACED = {
    "concatenate": _joined,
    "split": _split,
    "gather": _gathered,
    "ragged_dot_general": _grouped,
    **dict.fromkeys(("scatter", "scatter-add", "scatter-apply", "scatter-sub"), _scattered),
    **dict.fromkeys(("scatter-max", "scatter-min", "scatter-mul"), _scattered),
}
