"""Which rows each trip of a loop takes, and how it reads and writes them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit import buffers
from jaxckpt._planner.masks.rows import Cut


class Trip(Protocol):
    """The rows of one trip. Those that are not `fresh` belong to another trip too."""

    @property
    def fresh(self) -> Any: ...

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]: ...

    def read(self, x: Any, cut: Cut) -> Any: ...

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any: ...


class AllRows:
    """The one trip that takes every row where it is."""

    fresh = None

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return shape

    def read(self, x: Any, cut: Cut) -> Any:
        return x

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any:
        return piece


def _cut_shape(shape: Sequence[int], cut: Cut, size: int) -> tuple[int, ...]:
    extents = {d: size if stride == 1 else 1 for d, stride in cut}
    return tuple(extents.get(d, extent) for d, extent in enumerate(shape))


def _live_first(live: Any) -> Any:
    """The numbers of all the rows or blocks. The dead ones fill up the last trip, harmlessly."""
    return jnp.argsort(~live, stable=True).astype(jnp.int32)


class Gathers:
    """Trips of any `size` rows. Results are stored with one leading axis for all their rows."""

    def __init__(self, live: Any, size: int) -> None:
        self._order, self._size, self._rows = _live_first(live), size, live.size
        self.most, self.count = (
            -(-live.size // size),
            (live.sum(dtype=jnp.int32) + size - 1) // size,
        )

    def trip(self, i: Any) -> Trip:
        first, fresh = _window(i, self._size, self._rows)
        return _Gather(buffers.take(self._order, first, self._size, 0), fresh, self._rows)

    def stored(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return self._rows, *(extent for d, extent in enumerate(shape) if d not in dict(cut))

    def restored(self, x: Any, shape: tuple[int, ...], cut: Cut) -> Any:
        axes = [d for d, _ in cut]
        x = x.reshape(*(shape[d] for d in axes), *x.shape[1:])
        return jnp.moveaxis(x, range(len(axes)), axes)


def _window(i: Any, size: int, extent: int) -> tuple[Any, Any]:
    """Where the `i`th run of `size` starts, and which of it the one before has not taken."""
    if extent % size == 0:
        return i * size, None
    first = jnp.minimum(i * size, extent - size)
    return first, first + lax.iota(jnp.int32, size) >= i * size


@dataclasses.dataclass(frozen=True)
class _Gather:
    rows: Any
    fresh: Any
    count: int

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return _cut_shape(shape, cut, self.rows.size)

    def read(self, x: Any, cut: Cut) -> Any:
        x, axes = jnp.asarray(x), [d for d, _ in cut]
        extents = [x.shape[d] for d in axes]
        table = jnp.moveaxis(x, axes, range(len(axes)))
        rest = table.shape[len(axes) :]
        table, index = table.reshape(math.prod(extents), *rest), self.rows
        if len(table) < self.count:
            index = jnp.zeros_like(index)
            for (_, stride), extent in zip(cut, extents, strict=True):
                index = index * extent + self.rows // stride % extent
        numbers = lax.GatherDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
        table = lax.gather(table, index[:, None], numbers, (1, *rest), mode="promise_in_bounds")
        table = lax.expand_dims(table, range(len(axes) - 1))
        return jnp.moveaxis(table, range(len(axes)), axes)

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any:
        piece = jnp.moveaxis(piece, [d for d, _ in cut], range(len(cut)))
        piece = piece.reshape(self.rows.size, *buffer.shape[1:]).astype(buffer.dtype)
        numbers = lax.ScatterDimensionNumbers(tuple(range(1, buffer.ndim)), (0,), (0,))
        return lax.scatter(
            buffer,
            self.rows[:, None],
            piece,
            numbers,
            unique_indices=True,
            mode="promise_in_bounds",
        )


class Blocks:
    """Trips of `size` neighbouring rows, within an example of `span` rows."""

    def __init__(self, live: Any, size: int, span: int) -> None:
        self._size, self._span, self._each = size, span, -(-span // size)
        padded = jnp.pad(live.reshape(-1, span), ((0, 0), (0, self._each * size - span)))
        blocks = padded.reshape(-1, size).any(1)
        self._order, self.most = _live_first(blocks), blocks.size
        self.count = blocks.sum(dtype=jnp.int32)

    def trip(self, i: Any) -> Trip:
        block = buffers.take(self._order, i, 1, 0)[0]
        first, fresh = _window(lax.rem(block, jnp.int32(self._each)), self._size, self._span)
        return _ConsecutiveRows(
            lax.div(block, jnp.int32(self._each)) * self._span + first, fresh, self._size
        )

    def stored(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return shape

    def restored(self, x: Any, shape: tuple[int, ...], cut: Cut) -> Any:
        return x


@dataclasses.dataclass(frozen=True)
class _ConsecutiveRows:
    first: Any
    fresh: Any
    size: int

    def shape(self, shape: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        return _cut_shape(shape, cut, self.size)

    def _corner(self, shape: Sequence[int], cut: Cut) -> list[Any]:
        corner = [jnp.int32(0)] * len(shape)
        for d, stride in cut:
            corner[d] = lax.rem(lax.div(self.first, jnp.int32(stride)), jnp.int32(shape[d]))
        return corner

    def read(self, x: Any, cut: Cut) -> Any:
        sizes = tuple(map(min, x.shape, self.shape(x.shape, cut)))
        return lax.dynamic_slice(x, self._corner(x.shape, cut), sizes, allow_negative_indices=False)

    def write(self, buffer: Any, piece: Any, cut: Cut) -> Any:
        corner, piece = self._corner(buffer.shape, cut), piece.astype(buffer.dtype)
        return lax.dynamic_update_slice(buffer, piece, corner, allow_negative_indices=False)
