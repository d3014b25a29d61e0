"""Gathers, scatters, pads and slices, with every parameter drawn. See `drawing.py`."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

_MODES = "clip", "fill", "promise_in_bounds"

# On a mesh, jax 0.10.2 aborts the process on int16 indices, in plain JAX too.
_NARROW = "int16" if jax.__version_info__ >= (0, 12) else "int32"


def _integers(draw, low, high, shape):
    return np.random.default_rng(draw.getrandbits(32)).integers(low, high, shape)


class _Access(NamedTuple):
    """The indices of a gather or a scatter, its dimension numbers, and its window's sizes."""

    indices: np.ndarray
    numbers: tuple
    sizes: list
    options: dict


def _access(draw, shape, *, unique):
    """Each axis is whole, a batch axis, or addressed: by a row, or by the start of a window."""
    roles = [draw.choice(["whole", "whole", "batch", "row", "window"]) for _ in shape]
    roles[draw.randrange(len(shape))] = draw.choice(["row", "row", "window"])

    def axes(*wanted):
        return tuple(d for d, role in enumerate(roles) if role in wanted)

    widths = ({"whole": n, "window": draw.randint(1, n)} for n in shape)
    sizes = [width.get(role, 1) for width, role in zip(widths, roles, strict=True)]
    addressed, mode = list(axes("row", "window")), draw.choice(_MODES)
    draw.shuffle(addressed)
    # The axes of the indices are the batch axes and one that counts windows, in any order.
    order = [*axes("batch"), None]
    draw.shuffle(order)
    first = addressed[0]
    apart = range(0, shape[first] - sizes[first] + 1, sizes[first])
    count = draw.randint(1, len(apart)) if unique else draw.choice([1, 3, shape[first]])
    extents = [count if d is None else shape[d] for d in order]
    # Windows that are clipped may meet.
    beyond = 2 if mode == "fill" or (mode == "clip" and not unique) else 0
    ends = (shape[d] - sizes[d] + 1 + beyond for d in addressed)
    indices = np.stack([_integers(draw, -beyond, end, extents) for end in ends], -1)
    if unique:
        np.moveaxis(indices[..., 0], order.index(None), -1)[...] = draw.sample(apart, count)
    ordered = len(order) == len(addressed) == 1 and draw.random() < 0.5
    indices = np.sort(indices, 0) if ordered else indices
    unsigned = ["uint8", "uint32"] if indices.min() >= 0 else []
    windows = len(axes("whole", "window"))
    offsets = tuple(sorted(draw.sample(range(windows + len(order)), windows)))
    paired = tuple(map(order.index, axes("batch")))
    return _Access(
        indices.astype(draw.choice(["int32", "int32", _NARROW, *unsigned])),
        (offsets, axes("row"), tuple(addressed), axes("batch"), paired),
        sizes,
        {"mode": mode, "unique_indices": unique, "indices_are_sorted": ordered},
    )


def _gathered(h, access, fill):
    numbers = lax.GatherDimensionNumbers(*access.numbers)
    return lax.gather(h, access.indices, numbers, access.sizes, fill_value=fill, **access.options)


def gather(draw, h):
    return _gathered(h, _access(draw, h.shape, unique=draw.random() < 0.3), draw.choice([0, 1.5]))


def scatter(draw, h):
    variant = draw.choice(["", "_add", "_add", "_sub", "_mul", "_min", "_max"])
    # Which of two writes to one place wins is not defined, and nor is a product's derivative.
    access = _access(draw, h.shape, unique=variant in ("", "_mul") or draw.random() < 0.3)
    updates = jnp.cos(3 * _gathered(h, access, 0.5))
    target = draw.choice([h, h, jnp.zeros_like(h), jnp.full_like(h, 0.3)])
    numbers, write = lax.ScatterDimensionNumbers(*access.numbers), getattr(lax, f"scatter{variant}")
    return write(target, access.indices, updates, numbers, **access.options)


def _subscript(draw, shape):
    """A NumPy index that names no element twice."""

    def basic(n):
        cuts = slice(1, None), slice(-1), slice(None, None, 2), slice(None, None, -1)
        return draw.choice([slice(None)] * 5 + [draw.randrange(-n, n), *(cuts if n > 1 else ())])

    index, axis = list(map(basic, shape)), draw.randrange(len(shape))
    kind, n = draw.choice(["basic", "shift", "rows", "one of each row"]), shape[axis]
    if kind == "shift" and n > 1:
        return (*[slice(None)] * axis, draw.choice([slice(1, None), slice(-1)]))
    if kind == "rows":
        index[axis] = np.array(draw.sample(range(n + 1), draw.randint(1, n)))
    if kind == "one of each row":
        index[axis - 1] = _integers(draw, -1, shape[axis - 1] + 1, n)
        index[axis] = jnp.arange(n)
    return tuple(index)


def subscript(draw, h):
    index, method = _subscript(draw, h.shape), draw.choice(["get", "set", "add", "mul", "max"])
    part = h.at[index].get(mode=draw.choice(["fill", "clip"]), fill_value=0.5)
    if method == "get":
        return part
    write = getattr(h.at[index], method)
    return write(draw.choice([jnp.cos(3 * part), 0.25]), unique_indices=True, mode="drop")


def applied(draw, h):
    """`apply` has no derivative, so it runs on a constant, or in a backward rule."""
    seed, function = draw.random(), draw.choice([jnp.sin, jnp.negative, jnp.tanh])

    def apply(x):
        return x.at[_subscript(type(draw)(seed), x.shape)].apply(function, mode="drop")

    if draw.random() < 0.5:
        return h * apply(lax.stop_gradient(h))
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (apply(g),))
    return identity(h)


def along_an_axis(draw, h):
    axis, mode = draw.randrange(h.ndim), draw.choice(_MODES)
    shape = [draw.choice([1, 1, 2]) if d == axis else n for d, n in enumerate(h.shape)]
    beyond = 0 if mode == "promise_in_bounds" else 2
    indices = _integers(draw, -beyond, h.shape[axis] + beyond, shape)
    return jnp.take_along_axis(h, indices, axis, mode=mode, fill_value=draw.choice([0, 2]))


def segments(draw, h):
    """Enough rows for a maximum to be sought in blocks, and ids past either end."""
    rows = jnp.concatenate([h, -h, h / 2, h], -1).reshape(-1, h.shape[-1])
    reduce = draw.choice([jax.ops.segment_sum, jax.ops.segment_max, jax.ops.segment_min])
    ids = _integers(draw, -1, 4, len(rows))
    return reduce(rows, ids, 3, mode=draw.choice(["clip", "drop"])).clip(-9, 9)


def pad(draw, h):
    def edges(n):
        low, high = draw.randint(-min(2, n - 1), 2), draw.randint(-1 if n > 3 else 0, 2)
        return draw.choice([(0, 0, 0), (low, high, 0), (low, high, draw.randint(0, 2))])

    return lax.pad(h, draw.choice([0.0, 0.0, 0.7, h.mean()]), list(map(edges, h.shape)))


def border(draw, h):
    widths = [draw.choice([(0, 0), (0, 0), (1, 1), (2, 0), (1, 3)]) for _ in h.shape]
    return jnp.pad(h, widths, draw.choice(["reflect", "reflect", "symmetric", "edge", "wrap"]))


def strided_slice(draw, h):
    def cut(n):
        start = draw.randint(0, min(2, n - 1))
        stop = draw.randint(max(start + 1, n - 2), n)
        return draw.choice([(0, n, 1), (start, stop, 1), (start, stop, draw.randint(1, 3))])

    return lax.slice(h, *zip(*map(cut, h.shape), strict=True))


def dynamic_window(draw, h):
    """Its starts may be negative, too large, or data."""
    sizes = [draw.choice([n, n, max(n - 1, 1), draw.randint(1, n)]) for n in h.shape]
    data = (h.ravel()[0] > 0).astype(jnp.int32)
    options = {"allow_negative_indices": draw.random() < 0.5}
    last = -1 if options["allow_negative_indices"] else 0

    def starts():
        return [draw.choice([0, 0, 0, 1, last, n, data]) for n in h.shape]

    window = lax.dynamic_slice(h, starts(), sizes, **options)
    if draw.random() < 0.4:
        return window
    return lax.dynamic_update_slice(h, jnp.cos(window), starts(), **options)


def rearranged(draw, h):
    axis, order = draw.randrange(h.ndim), draw.sample(range(h.ndim), h.ndim)
    cut = draw.randint(0, h.shape[axis])
    forms = [
        lambda: lax.rev(h, order[: draw.randint(1, 2)]),
        lambda: jnp.roll(h, draw.randint(-3, 3), axis),
        lambda: lax.reshape(h, h.shape, order),
        lambda: h.transpose(order).reshape(-1, h.shape[order[-1]]),
        lambda: jnp.concatenate(lax.split(h, (cut, h.shape[axis] - cut), axis)[::-1], axis),
        lambda: jnp.concatenate([jnp.concatenate([h, h * h], axis), -h], axis),
        lambda: jnp.stack([h, h * h], axis),
        lambda: jnp.tile(h, [draw.randint(1, 2) for _ in h.shape]),
        lambda: jnp.repeat(h, 2, axis),
        lambda: jnp.diagonal(h, -1 if h.shape[order[0]] > 1 else 0, *order[:2]),
    ]
    return draw.choice(forms)()


OPERATIONS = [gather, scatter, subscript, applied, along_an_axis, segments, pad, border]
OPERATIONS += [strided_slice, dynamic_window, rearranged]
