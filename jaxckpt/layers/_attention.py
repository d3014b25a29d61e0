"""Attention's arguments."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import numpy as jnp
from jax.typing import ArrayLike

from jaxckpt._base.aliases import required
from jaxckpt.layers._arrays import (
    accumulator,
    as_array,
    as_float,
    broadcastable,
    check_count,
    check_shape,
)
from jaxckpt.layers._attention_tiles import Tiling, tiled_attention
from jaxckpt.layers._sharding import on_mesh

_TILE_SCORES = 2**20
# The score that JAX gives a masked key, as a share of the largest float.
_MASKED = -0.7

# The options of each kind of call that has been traced, by the name that it has in a jaxpr.
_TILINGS: dict[str, Tiling] = {}


def attention(
    q: ArrayLike | None = None,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
    chunk_size: int | None = None,
    query: ArrayLike | None = None,
    key: ArrayLike | None = None,
    value: ArrayLike | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, in memory linear in the length.

    As there, a query that may attend to no key gets the mean of all the values.

    Args:
        q: Queries, `(batch, queries, heads, features)`. All three may omit the batch axis.
        k: Keys, `(batch, keys, key_heads, features)`. Each serves `heads // key_heads` heads.
        v: Values, `(batch, keys, key_heads, value_features)`.
        bias: Added to the scores, to which it broadcasts like `mask`. It has a gradient.
        mask: Booleans that broadcast to `(batch, heads, queries, keys)`. True may attend.
        scale: What the scores are multiplied by. The default is `features ** -0.5`.
        is_causal: Whether query `i` attends only to keys up to `i`.
        query_seq_lengths: Integers, `(batch,)`. Queries past these lengths give zeros.
        key_value_seq_lengths: Integers, `(batch,)`. Keys past these lengths are masked.
        local_window_size: Query `i` attends only to keys `i - left` to `i + right`. Give
            `(left, right)`, or one number for both.
        implementation: "cudnn" hands the call to cuDNN's fused kernel, with the limits that it has
            in JAX. Otherwise the scores are computed in tiles, on any device.
        return_residual: Whether to return each query's log-sum-exp too, with no gradient.
        chunk_size: A tile has this many queries and keys. The default follows from the shapes.
        query: JAX's name for `q`.
        key: Its name for `k`.
        value: Its name for `v`.

    Returns:
        `(batch, queries, heads, value_features)`, in the common dtype of `q`, `k` and `v`. With
        `return_residual`, that and the log-sum-exp, `(batch, queries, heads)`.

    Examples:
        >>> x = jnp.ones((2, 16, 4, 8))
        >>> attention(x, x[:, :, :2], x[:, :, :2], is_causal=True).shape
        (2, 16, 4, 8)
    """
    q = as_float(required(None, q=q, query=query), "q")
    k = as_float(required(None, k=k, key=key), "k")
    v = as_float(required(None, v=v, value=value), "v")
    _check_shapes(q, k, v)
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f'implementation={implementation!r} must be "xla", "cudnn" or None.')
    dtype, unbatched = jnp.result_type(q, k, v), q.ndim == 3
    q, k, v = ((x[None] if unbatched else x).astype(dtype) for x in (q, k, v))
    (batch, queries, heads, features), keys = q.shape, k.shape[1]
    scores, axes = (batch, heads, queries, keys), "(batch, heads, queries, keys)"
    if mask is not None:
        mask = broadcastable(as_array(mask, "mask"), scores, "mask", axes)
        if mask.dtype != bool:
            raise TypeError(
                f"mask has dtype {mask.dtype}, but must be boolean. Pass an additive mask as bias."
            )
    if bias is not None:
        bias = as_array(bias, "bias")
        bias = bias.astype(accumulator(q)) if jnp.issubdtype(bias.dtype, jnp.integer) else bias
        bias = broadcastable(as_float(bias, "bias"), scores, "bias", axes)
    constant = max(features, 1) ** -0.5
    if isinstance(scale, int | float):
        constant = float(scale)
    elif scale is not None:
        factor = broadcastable(as_float(scale, "scale"), (), "scale", "a scalar")
        q, constant = (q.astype(accumulator(q)) * factor).astype(dtype), 1.0
    query_lengths = _lengths(query_seq_lengths, batch, "query_seq_lengths")
    key_lengths = _lengths(key_value_seq_lengths, batch, "key_value_seq_lengths")
    window = _window(local_window_size)
    size = _default_chunk(*scores) if chunk_size is None else check_count(chunk_size, "chunk_size")

    if implementation == "cudnn":
        fused: Any = jax.nn.dot_product_attention
        found = fused(
            *(q, k, v, bias, mask),
            scale=constant,
            is_causal=is_causal,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
            local_window_size=window,
            implementation="cudnn",
            return_residual=return_residual,
        )
    else:
        left, right = window or (None, None)
        tiling = Tiling(size, left, min(right or 0, 0) if is_causal else right, constant)
        found = _in_tiles(q, k, v, bias, mask, query_lengths, key_lengths, tiling)
        found = found if return_residual else found[0]
    return jax.tree.map(lambda x: x[0], found) if unbatched else found


def _in_tiles(
    q: Any, k: Any, v: Any, bias: Any, mask: Any, rows: Any, columns: Any, tiling: Tiling
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, given the lengths of the scores' `rows` and `columns`."""
    # The masks stay apart, as together they could be as large as the scores.
    masks = [] if mask is None else [mask]
    if columns is not None:
        masks.append((jnp.arange(k.shape[1])[None] < columns[:, None])[:, None, None])
    if 0 in (*q.shape[:3], k.shape[1]):
        out = jnp.zeros_like(q, shape=(*q.shape[:3], v.shape[3]))
        lse = jnp.full(q.shape[:3], -jnp.inf, accumulator(q))
    else:
        out, lse = on_mesh(_tiled(tiling), q, k, v, bias, masks, like=((q, 3), (q, 3)))
    if rows is not None:
        real = (jnp.arange(q.shape[1])[None] < rows[:, None])[:, :, None]
        out, lse = jnp.where(real[..., None], out, 0), jnp.where(real, lse, -jnp.inf)
    return out, jnp.maximum(lse, _MASKED * jnp.finfo(lse.dtype).max).astype(q.dtype)


@functools.lru_cache(maxsize=64)
def _tiled(tiling: Tiling) -> Callable[..., Any]:
    def call(*arrays: Any) -> Any:
        return tiled_attention(*arrays, tiling=tiling)

    call.__name__ = "_".join(map(str, ("tiled_attention", *tiling)))
    _TILINGS[call.__name__] = tiling
    return jax.jit(call)


def written_out(name: str, avals: Sequence[Any]) -> Callable[..., Any] | None:
    """For a jitted call of the tiles, the same without them, for a plan to turn into a kernel."""
    untransformed = all(getattr(x, "ndim", 0) == 4 for x in avals) and len(avals) >= 3
    if name not in _TILINGS or not untransformed or any(x.dtype != bool for x in avals[3:]):
        return None
    _, left, right, scale = _TILINGS[name]

    def attend(q: Any, k: Any, v: Any, *masks: Any) -> tuple[jax.Array, jax.Array]:
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=accumulator(q)) * scale
        distance = (jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None])[None, None]
        masks += () if left is None else (distance <= left,)
        masks += () if right is None else (distance >= -right,)
        for mask in masks:
            scores = jnp.where(mask, scores, _MASKED * jnp.finfo(scores.dtype).max)
        out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
        return out, jax.lax.stop_gradient(jax.nn.logsumexp(scores, -1).swapaxes(1, 2))

    return attend


def _lengths(lengths: Any, batch: int, argument: str) -> jax.Array | None:
    if lengths is None:
        return None
    array = as_array(lengths, argument)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{argument} has dtype {array.dtype}, but must hold integers.")
    check_shape(array, (batch,), argument, "(batch,)")
    return array.astype(jnp.int32)


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    pair = size if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2 or not all(isinstance(side, numbers.Integral) for side in pair):
        raise TypeError(
            f"local_window_size={size!r} must be a Python int or a pair (left, right) of them, and "
            "static under jax.jit."
        )
    # No sequence is longer, and the tiles' int32 positions can't overflow.
    left, right = (max(min(int(side), 2**30), -(2**30)) for side in pair)
    return left, right


def _default_chunk(batch: int, heads: int, queries: int, keys: int) -> int:
    size = 512
    while size > 64 and (batch * heads * size**2 > _TILE_SCORES or 4 * size > max(queries, keys)):
        size //= 2
    return size


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
        fix = "all must be (batch, length, heads, features), or all (length, heads, features)"
    elif q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        fix = "q and k must have the same batch size and number of features"
    elif k.shape[:-1] != v.shape[:-1]:
        fix = "k and v must have the same batch size, length and number of heads"
    elif not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        fix = "the number of heads in q must be a multiple of that in k"
    else:
        return
    raise ValueError(f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, but {fix}.")
