"""Looping over an axis a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax import numpy as jnp

_Carry = TypeVar("_Carry")


class AxisRange(NamedTuple):
    """A range of an axis, whose start may be traced."""

    start: Any
    size: int

    def of(self, array: jax.Array, axis: int) -> jax.Array:
        """This range of `array`. An axis of size 1 is broadcast, so it is returned whole."""
        if array.shape[axis] == 1:
            return array
        return lax.dynamic_slice_in_dim(
            array, self.start, self.size, axis, allow_negative_indices=False
        )

    def put(self, array: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """`array` with this range replaced by `part`."""
        return lax.dynamic_update_slice_in_dim(
            array, part.astype(array.dtype), self.start, axis, allow_negative_indices=False
        )

    def add(self, array: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        """`array` with `part` added to this range: the transpose of `of`."""
        return self.put(array, self.of(array, axis) + part, axis)


def fold_chunks(
    step: Callable[[_Carry, AxisRange], _Carry], carry: _Carry, length: int, size: int
) -> _Carry:
    """Scans `step` over the chunks of an axis. A shorter last chunk is not padded."""
    count, rest = divmod(length, size)
    if count:
        starts = jnp.arange(count, dtype=jnp.int32) * size
        carry, _ = lax.scan(lambda c, start: (step(c, AxisRange(start, size)), None), carry, starts)
    return step(carry, AxisRange(count * size, rest)) if rest else carry


def sum_to(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Sums over the axes on which `shape` is 1: the transpose of broadcasting."""
    return array.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)
