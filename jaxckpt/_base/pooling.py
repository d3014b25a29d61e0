"""The gradient of a max-pool, in operations that XLA fuses.

XLA's own, on a CPU or a GPU, stores an array of indices as large as the image for each of its axes,
and takes many times longer than the pool. Here each window notes in one byte where its maximum is,
and each element then collects from the few windows that hold it. For windows of 3, 2 apart:

    x        1 5 2 0 7      the windows are (1 5 2) and (2 0 7), with cotangents a and b
    places   1 2            the first maximum in each
    result   0 a 0 0 b      the 2 is at place 2 of the first window and place 0 of the second
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

# The code grows with the window. This takes in a pool of 5 x 5, or of 3 x 3 x 3.
_LARGEST_WINDOW = 32


def can_unpool(x: Any, params: Mapping[str, Any]) -> bool:
    """Whether `unpool` serves a `select_and_scatter_add` with these parameters on the image `x`."""
    aval = jax.typeof(x)
    sizes = zip(x.shape, params["padding"], params["window_dimensions"], strict=True)
    return (
        math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
        and x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
        and not any(aval.sharding.spec)
        and all(min(pads) >= 0 and 0 < window <= n + sum(pads) for n, pads, window in sizes)
    )


def unpool(cotangent: Any, x: Any, params: Mapping[str, Any]) -> Any:
    """What `select_and_scatter_add` gives, ties and NaNs included."""
    window, strides = params["window_dimensions"], params["window_strides"]
    places = lax.optimization_barrier(_places(x, cotangent.shape, params))
    # An element lies in at most this many windows along each axis.
    overlaps = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    ends = [n + low for n, (low, _) in zip(x.shape, params["padding"], strict=True)]
    counts = [-(-end // stride) for end, stride in zip(ends, strides, strict=True)]
    terms = (
        _collected(cotangent, places, back, counts, window, strides)
        for back in itertools.product(*map(range, overlaps))
    )
    total = functools.reduce(lax.add, terms)
    total = total.reshape([count * stride for count, stride in zip(counts, strides, strict=True)])
    return lax.slice(total, [low for low, _ in params["padding"]], ends)


def _places(x: Any, shape: Sequence[int], params: Mapping[str, Any]) -> Any:
    """For each window, the flat position of the element that it selects."""
    select, strides = params["select_prim"], params["window_strides"]
    fill = -np.inf if select is lax.ge_p else np.inf
    padded = lax.pad(x, jnp.full_like(x, fill, shape=()), [(*p, 0) for p in params["padding"]])

    def elements(start: Sequence[int]) -> Any:
        ranges = zip(start, shape, strides, strict=True)
        return lax.slice(padded, start, [a + (n - 1) * step + 1 for a, n, step in ranges], strides)

    first, *others = itertools.product(*map(range, params["window_dimensions"]))
    best, places = elements(first), jnp.zeros(shape, jnp.int8)
    for place, start in enumerate(others, 1):
        stays = select.bind(best, candidate := elements(start))
        best, places = jnp.where(stays, best, candidate), jnp.where(stays, places, np.int8(place))
    return places


def _collected(
    cotangent: Any,
    places: Any,
    back: Sequence[int],
    counts: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
) -> Any:
    """What each element gets from the window that starts `back` strides before its own.

    Each axis of the result is a pair: the number of a stride, and the position within it.
    """
    shape = [n for pair in zip(counts, strides, strict=True) for n in pair]
    shifts = [(b, count - n - b, 0) for b, count, n in zip(back, counts, places.shape, strict=True)]

    def spread(y: Any) -> Any:
        shifted = lax.pad(y, jnp.zeros_like(y, shape=()), shifts)
        return lax.broadcast_in_dim(shifted, shape, range(0, len(shape), 2))

    # Where each position of a stride is in that window, or -1 if it is past the end.
    own = np.full(strides, -1, np.int8)
    for position in np.ndindex(*strides):
        inside = np.add(position, np.multiply(back, strides))
        if (inside < window).all():
            own[position] = np.ravel_multi_index(tuple(inside), tuple(window))
    chosen = spread(places) == lax.broadcast_in_dim(own, shape, range(1, len(shape), 2))
    return jnp.where(chosen, spread(cotangent), 0)
