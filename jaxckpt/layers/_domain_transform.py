"""The domain transform's recursive filter (Gastal and Oliveira, 2011; Chen et al., 2016).

One sweep is `h[i] = (1 - w) x[i] + w h[i-1]`. Its adjoint is the same recurrence run the other
way, `a[i-1] = g[i-1] + w a[i]`, which gives `dx[i] = (1 - w) a[i]` and
`dw = a[i] (h[i-1] - x[i])`.

Only the inputs are saved. Both passes take a few channels at a time through every direction, in
place and with the swept axis leading, so that their intermediate images stay in the cache.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import ArrayLike

from jaxckpt._custom_vjp import custom_vjp
from jaxckpt.layers._arrays import accumulator, as_float, broadcastable, check_count
from jaxckpt.layers._chunks import AxisRange, fold_chunks, sum_to
from jaxckpt.layers._forward_mode import by_autodiff
from jaxckpt.layers._sharding import on_mesh


class _Sweep(NamedTuple):
    horizontal: bool
    reverse: bool


_SWEEPS = {
    "down": _Sweep(horizontal=False, reverse=False),
    "up": _Sweep(horizontal=False, reverse=True),
    "right": _Sweep(horizontal=True, reverse=False),
    "left": _Sweep(horizontal=True, reverse=True),
}
# The backward pass holds about this many arrays of a chunk's size.
_LIVE_CHUNKS = 12


def domain_transform(
    x: ArrayLike,
    weights: ArrayLike | tuple[ArrayLike, ArrayLike],
    *,
    directions: str | Sequence[str] = ("down", "up", "right", "left"),
    chunk_size: int | None = None,
) -> jax.Array:
    """Smooths images, except across edges.

    Starting from `h = x`, "down" is `h[i] += w[i] * (h[i-1] - h[i])` for each row from the second
    on, and "up" is `h[i] += w[i+1] * (h[i+1] - h[i])` from the last but one back. So `w[i]` links
    rows `i-1` and `i`: 0 is an edge, and 1 copies across. "right" and "left" do the same along
    columns.

    Args:
        x: Images, `(batch, channels, height, width)`.
        weights: Anything that broadcasts to `x`, or a pair (vertical, horizontal) of such.
        directions: One direction, or several to apply in order.
        chunk_size: Channels to filter at a time. The default is a twelfth of them, which holds
            the working memory near the size of `x`.

    Returns:
        The filtered images, in the shape and dtype of `x`.

    Examples:
        >>> x = jnp.array([[[[8.0, 0.0, 0.0, 0.0]]]])
        >>> domain_transform(x, jnp.array([0.0, 0.5, 0.5, 0.0]), directions="right")
        Array([[[[8., 4., 2., 0.]]]], dtype=float32)
    """
    x = as_float(x, "x")
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}, but must be (batch, channels, height, width).")
    names = [directions] if isinstance(directions, str) else directions
    if not isinstance(names, Sequence) or any(name not in tuple(_SWEEPS) for name in names):
        raise ValueError(f"directions={directions!r} must be a sequence of {list(_SWEEPS)}.")
    if not isinstance(weights, tuple | list):
        pair = (_weights(weights, x, "weights"),) * 2
    elif len(weights) == 2:
        pair = tuple(_weights(w, x, f"weights[{i}]") for i, w in enumerate(weights))
    else:
        raise ValueError(
            f"weights has {len(weights)} items. Pass one array, or a pair (vertical, horizontal)."
        )
    if chunk_size is None:
        chunk_size = max(1, x.shape[1] // _LIVE_CHUNKS)
    chunk_size = check_count(chunk_size, "chunk_size")
    sweeps = tuple(_SWEEPS[name] for name in names)
    sweeps = tuple(sweep for sweep in sweeps if x.shape[2 + sweep.horizontal] > 1)
    if not sweeps or not x.size:
        return x
    return on_mesh(lambda x, pair: _filter(x, pair, sweeps, chunk_size), x, pair, like=(x, 4))


def _weights(weights: Any, x: jax.Array, argument: str) -> jax.Array:
    w = as_float(float(weights) if isinstance(weights, int) else weights, argument)
    w = broadcastable(w, x.shape, argument, "(batch, channels, height, width)")
    return jnp.broadcast_to(w.astype(accumulator(x, w)), (*w.shape[:2], *x.shape[2:]))


def _row_major(x: jax.Array) -> jax.Array:
    """Left alone, XLA on CPU undoes a transposition by layout, or fuses it and runs it slowly."""
    if jax.device_count() > 1:
        return x  # The partitioner would gather a constrained array onto every device.
    pinned = functools.partial(with_layout_constraint, layouts=Layout(tuple(range(x.ndim))))
    return lax.platform_dependent(x, cpu=pinned, default=lambda x: x)


def _lay_out(images: jax.Array, horizontal: bool) -> jax.Array:
    """From NCHW to lines: (swept axis, batch, channels, other axis)."""
    return _turn(_row_major(jnp.moveaxis(images, 2, 0)), horizontal)


def _restore(lines: jax.Array, horizontal: bool) -> jax.Array:
    return jnp.moveaxis(_turn(lines, horizontal), 0, 2)


def _turn(lines: jax.Array, needed: bool) -> jax.Array:
    """Exchanges rows for columns."""
    return _row_major(_row_major(lines).swapaxes(0, 3)) if needed else lines


def _recur(lines: jax.Array, w: jax.Array, reverse: bool, *, adjoint: bool) -> jax.Array:
    """Runs a sweep's recurrence, or its adjoint's, along the first axis."""

    def step(carry: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[Any, None]:
        previous, lines = carry
        here = AxisRange(i - 1 if reverse else i, 1)
        line, link = here.of(lines, 0), AxisRange(i, 1).of(w, 0)
        line += link * (previous if adjoint else previous - line)
        return (line, here.put(lines, line, 0)), None

    first = lines[-1:] if reverse else lines[:1]
    return lax.scan(step, (first, lines), jnp.arange(1, len(lines)), reverse=reverse)[0][1]


def _sweep_vjp(
    x: jax.Array, h: jax.Array, w: jax.Array, g: jax.Array, reverse: bool
) -> tuple[jax.Array, jax.Array]:
    """The gradients of the lines `x` and of `w`, given that of the swept lines `h`."""
    a = _recur(g, w, not reverse, adjoint=True)
    head, tail = slice(None, -1), slice(1, None)
    source, target = (tail, head) if reverse else (head, tail)
    dw = _pad_line(sum_to(a[target] * (h[source] - x[target]), w[1:].shape), at_end=False)
    return a * (1 - _pad_line(w[1:], at_end=reverse)), dw


def _pad_line(lines: jax.Array, *, at_end: bool) -> jax.Array:
    return jnp.pad(lines, [(0, 1) if at_end else (1, 0), (0, 0), (0, 0), (0, 0)])


def _if_shared(convert: Any, pair: Sequence[jax.Array], shared: Sequence[bool]) -> list[jax.Array]:
    """Weights that all channels share are laid out once, outside the loop over channels."""
    return [convert(w, bool(i)) if shared[i] else w for i, w in enumerate(pair)]


def _filter_chunk(
    x: jax.Array,
    pair: Sequence[jax.Array],
    shared: Sequence[bool],
    sweeps: Sequence[_Sweep],
    chunk: AxisRange,
) -> list[tuple[jax.Array, jax.Array, jax.Array]]:
    """For each sweep of some channels: the lines before it and after it, and its weights."""
    horizontal, stages = sweeps[0].horizontal, []
    h = _lay_out(chunk.of(x, 1).astype(accumulator(*pair)), horizontal)
    for sweep in sweeps:
        before, horizontal = _turn(h, sweep.horizontal != horizontal), sweep.horizontal
        w = pair[horizontal]
        w = w if shared[horizontal] else _lay_out(chunk.of(w, 1), horizontal)
        h = _recur(before, w, sweep.reverse, adjoint=False)
        stages.append((before, h, w))
    return stages


@functools.partial(jax.jit, static_argnames=("sweeps", "chunk_size"))
def _forward(
    x: jax.Array, pair: Sequence[jax.Array], sweeps: Sequence[_Sweep], chunk_size: int
) -> jax.Array:
    shared = [w.shape[1] == 1 for w in pair]
    pair = _if_shared(_lay_out, pair, shared)

    def step(y: jax.Array, chunk: AxisRange) -> jax.Array:
        _, h, _ = _filter_chunk(x, pair, shared, sweeps, chunk)[-1]
        return chunk.put(y, _restore(h, sweeps[-1].horizontal), 1)

    return fold_chunks(step, jnp.zeros_like(x), x.shape[1], chunk_size)


@functools.partial(jax.jit, static_argnames=("sweeps", "chunk_size"))
def _backward(
    dy: jax.Array,
    x: jax.Array,
    pair: Sequence[jax.Array],
    sweeps: Sequence[_Sweep],
    chunk_size: int,
) -> Any:
    shared = [w.shape[1] == 1 for w in pair]
    pair = _if_shared(_lay_out, pair, shared)

    def step(carry: Any, chunk: AxisRange) -> Any:
        dx, dpair = carry[0], list(carry[1])
        stages = _filter_chunk(x, pair, shared, sweeps, chunk)
        horizontal = sweeps[-1].horizontal
        g = _lay_out(chunk.of(dx, 1).astype(accumulator(*pair)), horizontal)
        for sweep, stage in zip(sweeps[::-1], stages[::-1], strict=True):
            g, horizontal = _turn(g, sweep.horizontal != horizontal), sweep.horizontal
            g, dw = _sweep_vjp(*stage, g, sweep.reverse)
            if shared[horizontal]:
                dpair[horizontal] += dw
            else:
                dpair[horizontal] = chunk.add(dpair[horizontal], _restore(dw, horizontal), 1)
        return chunk.put(dx, _restore(g, horizontal), 1), dpair

    dx, dpair = fold_chunks(step, (dy, [*map(jnp.zeros_like, pair)]), x.shape[1], chunk_size)
    return dx, tuple(_if_shared(_restore, dpair, shared))


@custom_vjp
def _filter(
    ctx: Any, x: jax.Array, pair: Sequence[jax.Array], sweeps: Sequence[_Sweep], chunk_size: int
) -> jax.Array:
    ctx.save(x=x, pair=pair, sweeps=sweeps, chunk_size=chunk_size)
    return _forward(x, pair, sweeps, chunk_size)


_filter.backward(lambda ctx, dy: _backward(dy, **vars(ctx.saved)))
_filter.jvp(lambda ctx, tangents: by_autodiff(_forward, ctx, tangents, **vars(ctx.saved)))
