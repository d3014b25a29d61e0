"""What the proofs may know of arrays that a step closes over, such as a mask made with NumPy.

Those are inputs, and calls share a plan if they trace alike. So an array counts as known only if it
has a short description, which is kept with the program: calls share a plan only if that is the
same too. `np.tri(3)` is described by its five diagonals, `0 0 1 1 1`, and `np.arange(3)` by itself.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp
from jax.core import Tracer
from numpy.lib.stride_tricks import sliding_window_view


class Reading(NamedTuple):
    """An input, with the bytes of its elements or of its diagonals, from the top right."""

    position: int
    shape: tuple[int, ...]
    dtype: Any
    data: bytes

    def array(self) -> np.ndarray:
        """The input, which takes no more memory than its description."""
        line, (*rows, columns) = np.frombuffer(self.data, self.dtype), _sides(self.shape)
        array = sliding_window_view(line, columns)[:, ::-1] if rows else line
        return np.expand_dims(array, [d for d, n in enumerate(self.shape) if n == 1])


Readings = tuple[Reading, ...]


def readings_of(arrays: Mapping[int, Any]) -> Readings:
    """Those of some inputs, by position, that count positions or depend only on a distance."""
    found = ((position, x, _description(x)) for position, x in sorted(arrays.items()))
    return tuple(
        Reading(position, x.shape, line.dtype, line.tobytes())
        for position, x, line in found
        if line is not None
    )


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _description(x: Any) -> np.ndarray | None:
    if isinstance(x, Tracer | jax.Ref) or not hasattr(x, "__array__"):
        return None
    kinds, sides = (np.bool_, np.integer, jnp.floating), _sides(x.shape)
    if not any(jnp.issubdtype(x.dtype, kind) for kind in kinds) or len(sides) not in (1, 2):
        return None
    if not x.size or not getattr(x, "is_fully_addressable", True) or len(set(sides)) > 1:
        return None
    if len(sides) == 1:
        line = np.asarray(x).ravel()
        counts = line.dtype.kind in "if" and np.array_equal(line, line[0] + np.arange(len(line)))
        return line if counts else None
    # Frozen weights are closed over too, and are not worth a copy from their device.
    with jax.ensure_compile_time_eval():
        corner = np.asarray(x[(slice(2),) * len(x.shape)]).ravel()
    if corner[0] != corner[3]:
        return None
    matrix = np.asarray(x).reshape(sides)
    line = np.concatenate([matrix[0, :0:-1], matrix[:, 0]])
    # A mask that hides nothing is data that the next call may change.
    is_band = np.any(line != line[0]) and np.array_equal(matrix[1:, 1:], matrix[:-1, :-1])
    return line if is_band else None
