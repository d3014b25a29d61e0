"""Telling whether two runs computed the same arrays, without keeping the arrays.

Each piece of an array is summed with fixed random weights. Unlike a mean or a sample, that moves
with any change to any element: another dropout mask moves it by about the change's own norm.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

_PIECE = 2**14
_WEIGHTS = np.random.default_rng(0).standard_normal((2, _PIECE))
# The share of its norm by which an array may move. A CPU repeats itself exactly. An accelerator
# adds in any order, and the last bit can then switch a few ReLUs.
_CPU_SLACK, _ACCELERATOR_SLACK = 1e-12, 3e-2


class _Sketch(NamedTuple):
    kind: Hashable
    sums: np.ndarray
    slack: float

    def matches(self, other: "_Sketch") -> bool:
        return self.kind == other.kind and np.allclose(self.sums, other.sums, 0, self.slack)


class Witness:
    """Remembers the first run of each kind."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[list[_Sketch], dict[Hashable, list[_Sketch]]]] = {}

    def agrees(self, kind: Hashable, outputs: Sequence[Any], residuals: Sequence[Any]) -> bool:
        """Whether a run has the first one's outputs, and only residuals that it had too.

        The residuals show what the outputs may hide, such as a mask on an input of zeros.
        """
        results, kept = _sketches(outputs), _sketches(residuals)
        if kind not in self._first:
            by_kind = collections.defaultdict(list)
            for sketch in kept:
                by_kind[sketch.kind].append(sketch)
            self._first[kind] = results, by_kind
            return True
        first, by_kind = self._first[kind]
        return (
            len(results) == len(first)
            and all(map(_Sketch.matches, results, first))
            and all(any(map(sketch.matches, by_kind[sketch.kind])) for sketch in kept)
        )


def _sketches(values: Sequence[Any]) -> list[_Sketch]:
    arrays = (np.asarray(x) if isinstance(x, float | np.generic) else x for x in values)
    return [_sketch(x) for x in arrays if isinstance(x, jax.Array | np.ndarray)]


def _sketch(x: Any) -> _Sketch:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    on_device = isinstance(x, jax.Array)
    exact = not on_device or all(device.platform == "cpu" for device in x.devices())
    pieces = [shard.data for shard in x.addressable_shards] if on_device else [x]
    sums, norm = [], 0.0
    if x.dtype != jax.dtypes.float0:
        for piece in jax.device_get(pieces):
            flat = np.ravel(piece)
            flat = flat.view(np.real(flat).dtype) if np.iscomplexobj(flat) else flat
            for start in range(0, len(flat), _PIECE):
                part = flat[start : start + _PIECE].astype(np.float64)
                # A mask's -1e30 would hide every other element.
                part = np.arcsinh(np.nan_to_num(part, nan=0.5))
                sums.append(_WEIGHTS[:, : len(part)] @ part)
                norm = max(norm, float(np.linalg.norm(part)))
    slack = norm * (_CPU_SLACK if exact else _ACCELERATOR_SLACK)
    return _Sketch((x.shape, x.dtype, len(sums)), np.array(sums), slack)
