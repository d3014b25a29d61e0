"""Attention a tile of scores at a time (Rabe and Staats, 2021; Dao et al., 2022).

The forward pass keeps each query's running maximum and sum of exponentials, and the backward pass
computes each tile again from them. The two are kept apart, since their sum in log space rounds
away under a bias such as -1e30. One scan visits the tiles, except those that lie wholly outside the
window.

Arrays here are (batch, key heads, heads per key head, length, features).
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from jaxckpt._custom_vjp import custom_vjp
from jaxckpt.layers._arrays import accumulator
from jaxckpt.layers._chunks import Chunk, sum_to
from jaxckpt.layers._forward_mode import by_autodiff


class Tiling(NamedTuple):
    """The static options of a call. Query `i` may attend to keys `i - left` to `i + right`."""

    size: int
    left: int | None
    right: int | None
    scale: float


def tiled_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, masks: Any, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """Attention on checked, non-empty arguments of rank 4, under all of `masks`.

    Returns:
        The output, and each query's log-sum-exp, which has no gradient and is -inf without keys.
    """

    def group(x: jax.Array) -> jax.Array:
        key_heads = min(k.shape[2], x.shape[1])
        return x.reshape(len(x), key_heads, x.shape[1] // key_heads, *x.shape[2:])

    values = group(v.swapaxes(1, 2))
    queries, keys = group(q.swapaxes(1, 2)), group(k.swapaxes(1, 2))
    bias, masks = jax.tree.map(group, (bias, masks))
    out, lse = _attend(queries, keys, values, bias, masks, tiling)
    if masks or bias is not None or tiling.left is not None or (tiling.right or 0) < 0:
        out = jnp.where(lse == -jnp.inf, values.mean(3, keepdims=True), out)
    out, lse = (x.reshape(len(q), q.shape[2], *x.shape[3:]).swapaxes(1, 2) for x in (out, lse))
    return out, lax.stop_gradient(lse[..., 0])


def _scan_tiles(
    step: Any, carry: Any, q: Any, k: Any, bias: Any, masks: Any, tiling: Tiling
) -> Any:
    """Scans `step(carry, rows, columns, scores)` over the tiles. Masked scores are -inf."""
    lengths = np.array([q.shape[3], k.shape[3]])
    counts = -(-lengths // tiling.size)
    sizes = -(-lengths // counts)
    starts = np.indices(counts.tolist()).reshape(2, -1).T * sizes
    if tiling.right is not None:
        starts = starts[starts[:, 1] < starts[:, 0] + sizes[0] + tiling.right]
    if tiling.left is not None:
        starts = starts[starts[:, 0] < starts[:, 1] + sizes[1] + tiling.left]

    def visit(carry: Any, start: jax.Array) -> tuple[Any, None]:
        # A last tile that would overhang is moved back, and what it then repeats is masked.
        rows, columns = (
            Chunk(jnp.minimum(start[axis], int(lengths[axis] - sizes[axis])), int(sizes[axis]))
            for axis in (0, 1)
        )
        scores = _dot("bkgtf,bksf->bkgts", rows.of(q, 3), columns.of(k, 3)[:, :, 0]) * tiling.scale
        if bias is not None:
            scores += columns.of(rows.of(bias, 3), 4).astype(scores.dtype)
        i = rows.start + jnp.arange(rows.size).reshape(1, 1, 1, -1, 1)
        j = columns.start + jnp.arange(columns.size).reshape(1, 1, 1, 1, -1)
        conditions = [columns.of(rows.of(mask, 3), 4) for mask in masks]
        if tiling.right is not None:
            conditions.append(j <= i + tiling.right)
        if tiling.left is not None:
            conditions.append(j >= i - tiling.left)
        if (lengths % sizes).any():
            conditions += [i >= start[0], j >= start[1]]
        if conditions:
            scores = jnp.where(functools.reduce(jnp.logical_and, conditions), scores, -jnp.inf)
        return step(carry, rows, columns, scores), None

    return lax.scan(visit, carry, starts.astype(np.int32))[0]


def _dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product in the dtype of `b`, summed in at least float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=accumulator(b))


def _forward(q: Any, k: Any, v: Any, bias: Any, masks: Any, tiling: Tiling) -> tuple[Any, ...]:
    """The output, and each query's largest score and sum of exponentials relative to it."""
    wide = accumulator(q)

    def step(carry: Any, rows: Chunk, columns: Chunk, scores: jax.Array) -> Any:
        out, peak, total = (rows.of(x, 3) for x in carry)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(4, keepdims=True)))
        decay, exp = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        out = out * decay + _dot("bkgts,bksf->bkgtf", exp, columns.of(v, 3)[:, :, 0])
        parts = out, new_peak, total * decay + exp.sum(4, keepdims=True)
        return tuple(rows.put(x, part, 3) for x, part in zip(carry, parts, strict=True))

    total = jnp.zeros_like(q, wide, shape=(*q.shape[:4], 1))
    out = jnp.zeros_like(q, wide, shape=(*q.shape[:4], v.shape[4]))
    start = out, total + jnp.finfo(wide).min, total
    out, peak, total = _scan_tiles(step, start, q, k, bias, masks, tiling)
    return (out / jnp.where(total == 0, 1, total)).astype(q.dtype), peak, total


@custom_vjp
def _attend(ctx: Any, q: Any, k: Any, v: Any, bias: Any, masks: Any, tiling: Tiling) -> Any:
    """The output, which is 0 for a query with no keys, and the log-sum-exp as a constant."""
    out, peak, total = _forward(q, k, v, bias, masks, tiling)
    arguments = {"q": q, "k": k, "v": v, "bias": bias, "masks": masks, "tiling": tiling}
    ctx.save(arguments=arguments, results=(out, peak, total))
    return out, peak + jnp.log(total)


@_attend.jvp
def _(ctx: Any, tangents: Any) -> Any:
    return by_autodiff(_forward, ctx, tangents, **ctx.saved.arguments)[0], None


@_attend.backward
def _(ctx: Any, grads: Any) -> Any:
    q, k, v, bias, masks, tiling = ctx.saved.arguments.values()
    (out, peak, total), dout, wide = ctx.saved.results, grads[0], accumulator(q)
    share = 1 / jnp.where(total == 0, 1, total)
    expected = (dout.astype(wide) * out).sum(4, keepdims=True)

    def step(carry: Any, rows: Chunk, columns: Chunk, scores: jax.Array) -> Any:
        dq, dk, dv, dbias = carry
        g = rows.of(dout, 3)
        p = jnp.exp(scores - rows.of(peak, 3)) * rows.of(share, 3)
        dp = _dot("bkgtf,bksf->bkgts", g, columns.of(v, 3)[:, :, 0])
        dscores = p * (dp - rows.of(expected, 3))
        dq_part = _dot("bkgts,bksf->bkgtf", dscores, columns.of(k, 3)[:, :, 0])
        dk_part = _dot("bkgts,bkgtf->bksf", dscores, rows.of(q, 3))[:, :, None]
        dv_part = _dot("bkgts,bkgtf->bksf", p, g)[:, :, None]
        if dbias is not None:
            shape = columns.of(rows.of(dbias, 3), 4).shape
            dbias = rows.put(dbias, columns.add(rows.of(dbias, 3), sum_to(dscores, shape), 4), 3)
        dq, dk = rows.add(dq, dq_part * tiling.scale, 3), columns.add(dk, dk_part * tiling.scale, 3)
        return dq, dk, columns.add(dv, dv_part, 3), dbias

    # A bias can be as large as the scores, so its gradient is made only on demand.
    primals = q, k, v, bias if ctx.needs_grad["bias"] else None
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide), primals)
    return _scan_tiles(step, zeros, q, k, bias, masks, tiling)
