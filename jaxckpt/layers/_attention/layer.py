"""The attention layer: its arguments, and its derivative."""

import functools
import numbers
from typing import Any, Literal

import jax
from jax import numpy as jnp
from jax.typing import ArrayLike

from jaxckpt._base.aliases import required
from jaxckpt._custom_vjp import custom_vjp
from jaxckpt.layers._arrays import (
    accumulator,
    as_array,
    as_float,
    broadcastable,
    check_count,
    check_shape,
)
from jaxckpt.layers._attention import passes
from jaxckpt.layers._attention.kernel import Addition, Empty, Kernel, Operands
from jaxckpt.layers._forward_mode import by_autodiff
from jaxckpt.layers._sharding import on_mesh

# The score that JAX gives a masked key, as a share of the largest float.
_MASKED = -0.7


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
    size = None if chunk_size is None else check_count(chunk_size, "chunk_size")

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
        kernel = Kernel(constant, left, min(right or 0, 0) if is_causal else right, tile=size)
        found = _in_tiles(q, k, v, bias, mask, query_lengths, key_lengths, kernel)
        found = found if return_residual else found[0]
    return jax.tree.map(lambda x: x[0], found) if unbatched else found


def _in_tiles(
    q: Any, k: Any, v: Any, bias: Any, mask: Any, rows: Any, columns: Any, kernel: Kernel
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
        # Only a band that starts at the first key, and reaches it, leaves each query some key.
        sees = not masks and bias is None and kernel.left is None and (kernel.right or 0) >= 0
        biases = () if bias is None else (Addition(),)
        kernel = kernel._replace(
            masks=len(masks), biases=biases, empty=None if sees else Empty.ZERO
        )
        tiled = functools.partial(_tiled, kernel=kernel)
        out, lse = on_mesh(tiled, q, k, v, bias, masks, like=((q, 3), (q, 3)))
    if rows is not None:
        real = (jnp.arange(q.shape[1])[None] < rows[:, None])[:, :, None]
        out, lse = jnp.where(real[..., None], out, 0), jnp.where(real, lse, -jnp.inf)
    return out, jnp.maximum(lse, _MASKED * jnp.finfo(lse.dtype).max).astype(q.dtype)


@functools.partial(jax.jit, static_argnames="kernel")
def _tiled(q: Any, k: Any, v: Any, bias: Any, masks: Any, kernel: Kernel) -> tuple[Any, Any]:
    """The output, and each query's log-sum-exp, which has no gradient and is -inf without keys."""
    out, lse = _attend(q, k, v, bias, masks, kernel)
    if kernel.empty:
        mean = jnp.repeat(v.mean(1, keepdims=True), q.shape[2] // v.shape[2], 2)
        out = jnp.where(lse[..., None] == -jnp.inf, mean, out)
    return out, jax.lax.stop_gradient(lse)


def _operands(q: Any, k: Any, v: Any, bias: Any, masks: Any) -> Operands:
    return Operands(q, k, v, () if bias is None else (bias,), tuple(masks))


@custom_vjp
def _attend(ctx: Any, q: Any, k: Any, v: Any, bias: Any, masks: Any, kernel: Kernel) -> Any:
    """The output, which is 0 for a query with no keys, and the log-sum-exp as a constant."""
    arrays = {"q": q, "k": k, "v": v, "bias": bias, "masks": masks}
    out, peak, total = passes.forward(kernel, _operands(**arrays))
    ctx.save(arrays=arrays, kernel=kernel, results={"out": out, "peak": peak, "total": total})
    return out, peak + jnp.log(total)


@_attend.jvp
def _(ctx: Any, tangents: Any) -> Any:
    def out(**arrays: Any) -> jax.Array:
        return passes.forward(ctx.saved.kernel, _operands(**arrays))[0]

    return by_autodiff(out, ctx, tangents, **ctx.saved.arrays), None


@_attend.backward
def _(ctx: Any, grads: Any) -> Any:
    # A bias can be as large as the scores, so its gradient is made only on demand.
    kernel = ctx.saved.kernel._replace(trained=(0,) if ctx.needs_grad["bias"] else ())
    x = _operands(**ctx.saved.arrays)._replace(**ctx.saved.results, cotangent=grads[0])
    dq, dk, dv, *dbias = passes.backward(kernel, x)
    return dq, dk, dv, dbias[0] if dbias else None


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
