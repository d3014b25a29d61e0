"""A linear layer and its softmax cross-entropy, a chunk of tokens at a time.

The loss is a scalar, so its gradients are known up to one factor as soon as a chunk's logits
are. The forward pass computes them then, and the backward pass only scales them: no logit is
kept or computed twice.
"""

import functools
import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jax.typing import ArrayLike

from jaxckpt._custom_vjp import custom_vjp
from jaxckpt.layers._arrays import (
    accumulator,
    as_array,
    as_float,
    broadcastable,
    check_count,
    check_shape,
)
from jaxckpt.layers._chunks import AxisRange, fold_chunks
from jaxckpt.layers._forward_mode import by_autodiff
from jaxckpt.layers._sharding import on_mesh

# The kernel's gradient is updated this many classes at a time, as a matmul can't add in place.
_CLASS_TILE = 2048
# Lifts small probabilities out of float16's subnormal range.
_LIFT = 2.0**14


class _Head(NamedTuple):
    """The differentiable arguments, or one value for each of them."""

    hidden: Any  # (groups, tokens, features). Chunks are taken from every group at once.
    kernel: Any
    bias: Any


class _LossOptions(NamedTuple):
    smoothing: float
    chunk: int


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk_size: int | None = None,
) -> jax.Array:
    """The softmax cross-entropy of `hidden @ kernel + bias`, without ever holding those logits.

    Args:
        hidden: `(..., features)`.
        kernel: `(features, classes)`.
        labels: Integers, `(...)`. One outside `range(classes)` that is not `ignore_index` makes
            the loss and its gradients NaN.
        bias: `(classes,)`.
        weights: A weight for each token, which broadcasts to `labels`. To weight classes, pass
            `class_weights[labels]`.
        ignore_index: Tokens with this label have weight 0.
        label_smoothing: The share of each target that is spread evenly over all classes.
        reduction: "mean" divides the weighted sum by the total weight, and is 0 if that is 0.
            "none" gives each token's weighted loss, and computes the logits again for gradients.
        chunk_size: The most tokens whose logits exist at once. The default is a power of two
            near a sixteenth of them, from 32 to 512.

    Returns:
        The loss, in at least float32.

    Examples:
        >>> labels = jnp.array([0, 1, -100])
        >>> loss = linear_cross_entropy(jnp.ones((3, 4)), jnp.zeros((4, 2)), labels)
        >>> round(float(loss), 4)
        0.6931
    """
    hidden, kernel = as_float(hidden, "hidden"), as_float(kernel, "kernel")
    labels = as_array(labels, "labels")
    if kernel.ndim != 2 or hidden.shape[-1:] != kernel.shape[:1] or not kernel.shape[1]:
        raise ValueError(
            f"hidden has shape {hidden.shape} and kernel has shape {kernel.shape}, but they must "
            "be (..., features) and (features, classes), with at least one class."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels has dtype {labels.dtype}, but must hold integer class indices.")
    check_shape(labels, hidden.shape[:-1], "labels", "hidden.shape[:-1]")
    if bias is not None:
        bias = as_float(bias, "bias")
        check_shape(bias, kernel.shape[1:], "bias", "(classes,)")
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"label_smoothing={label_smoothing!r} must be a number from 0 to 1.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction={reduction!r} must be "mean", "sum" or "none".')
    if chunk_size is None:
        chunk_size = min(512, 2 ** max(5, labels.size.bit_length() - 5))
    options = _LossOptions(float(label_smoothing), check_count(chunk_size, "chunk_size"))

    dtype = accumulator(hidden, kernel)
    labels = labels if labels.dtype.itemsize == 8 else labels.astype(jnp.int32)
    weights = as_array(1 if weights is None else weights, "weights")
    weights = broadcastable(weights, labels.shape, "weights", "labels.shape").astype(dtype)
    weights = jnp.ones_like(labels, dtype) * weights
    ignored = False if ignore_index is None else labels == ignore_index
    weights, labels = jnp.where(ignored, 0, weights), jnp.where(ignored, 0, labels)
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    weights *= jnp.where((labels >= 0) & (labels < kernel.shape[1]), 1, jnp.nan)
    if not labels.size:
        return weights if reduction == "none" else weights.sum()
    loss = functools.partial(_loss, options=options, reduce=reduction != "none")
    like = (labels, labels.ndim if reduction == "none" else 0)
    return on_mesh(loss, _Head(hidden, kernel, bias), labels, weights, like=like)


@functools.partial(jax.jit, static_argnames=("options", "reduce"))
def _loss(
    head: _Head, labels: jax.Array, weights: jax.Array, *, options: _LossOptions, reduce: bool
) -> jax.Array:
    # Every chunk takes tokens from all along the leading axis, so that it can be sharded or sliced.
    batch = next((size for size in labels.shape if size > 1), 1)
    groups = batch if batch <= options.chunk else math.gcd(batch, options.chunk)
    shape = (groups, labels.size // groups)
    head = head._replace(hidden=head.hidden.reshape(*shape, len(head.kernel)))
    options = options._replace(chunk=options.chunk // groups)
    if reduce:
        return _total(*head, labels.reshape(shape), weights.reshape(shape), options)
    return _each(*head, labels.reshape(shape), options).reshape(labels.shape) * weights


def _run(
    head: _Head, labels: jax.Array, weights: jax.Array | None, needs: _Head, options: _LossOptions
) -> tuple[jax.Array, _Head]:
    """Each token's loss, and those gradients of their weighted sum that `needs` asks for."""
    dtype, wide = jnp.result_type(head.hidden, head.kernel), accumulator(head.hidden, head.kernel)
    # JAX would hoist a transpose out of the loops, and so store it.
    dot = functools.partial(jnp.einsum, preferred_element_type=wide)
    kernel, classes = head.kernel.astype(dtype), head.kernel.shape[1]
    unit = 1.0
    if weights is not None and dtype == jnp.float16:
        largest = lax.stop_gradient(jnp.abs(weights).max())
        unit = jnp.where(largest > 0, largest, 1) / _LIFT

    def step(carry: tuple[jax.Array, _Head], chunk: AxisRange) -> tuple[jax.Array, _Head]:
        losses, (dhidden, dkernel, dbias) = carry
        shape = (len(labels), chunk.size)
        rows = math.prod(shape)
        hidden = chunk.of(head.hidden, 1).reshape(rows, len(kernel)).astype(dtype)
        label = chunk.of(labels, 1).reshape(rows, 1)
        logits = dot("tf,fc->tc", hidden, kernel)
        if head.bias is not None:
            logits += head.bias.astype(wide)[None]
        peak = lax.stop_gradient(logits.max(1, keepdims=True))
        target = jnp.take_along_axis(logits, label, 1, mode="clip")
        if options.smoothing:
            target += options.smoothing * (logits.mean(1, keepdims=True) - target)
        exp = jnp.exp(logits - peak)
        total = exp.sum(1, keepdims=True)
        losses = chunk.put(losses, (jnp.log(total) + (peak - target)).reshape(shape), 1)
        if weights is None:
            return losses, carry[1]

        weight = chunk.of(weights, 1).reshape(rows, 1) / unit
        # A `where` of scalars would broadcast them, and JAX would hoist that out of the loop.
        wanted = (label == jnp.arange(classes)[None]).astype(wide) * (1 - options.smoothing)
        dlogits = exp * (weight / total) - (wanted + options.smoothing / classes) * weight
        if needs.bias:
            dbias += dlogits.sum(0)
        dlogits = dlogits.astype(dtype)
        if needs.hidden:
            part = dot("tc,fc->tf", dlogits, kernel)
            dhidden = chunk.put(dhidden, part.reshape(*shape, len(kernel)), 1)
        if needs.kernel:
            dkernel = fold_chunks(
                lambda dk, tile: tile.add(dk, dot("tf,tc->fc", hidden, tile.of(dlogits, 1)), 1),
                dkernel,
                classes,
                _CLASS_TILE,
            )
        return losses, _Head(dhidden, dkernel, dbias)

    zeros = (jnp.zeros_like(x, wide) if need else None for x, need in zip(head, needs, strict=True))
    start = (jnp.zeros_like(labels, wide), _Head(*zeros))
    losses, grads = fold_chunks(step, start, labels.shape[1], options.chunk)
    return losses, jax.tree.map(lambda g: g * unit, grads)


def _losses(head: _Head, labels: jax.Array, options: _LossOptions) -> jax.Array:
    return _run(head, labels, None, _Head(False, False, False), options)[0]


def _needs(ctx: Any) -> _Head:
    return _Head(*(ctx.needs_grad[name] for name in _Head._fields))


# Deferred, so that a frozen kernel is spared its gradient, and a plain call all of them.
@custom_vjp.deferred
def _total(
    ctx: Any, hidden: Any, kernel: Any, bias: Any, labels: Any, weights: Any, options: _LossOptions
) -> jax.Array:
    head, needs = _Head(hidden, kernel, bias), _needs(ctx)
    losses, grads = _run(head, labels, weights if any(needs) else None, needs, options)
    ctx.save(**grads._asdict(), weights=losses if ctx.needs_grad["weights"] else None)
    return (losses * weights).sum()


@_total.backward
def _(ctx: Any, g: jax.Array) -> Any:
    return jax.tree.map(lambda grad: grad * g, vars(ctx.saved))


@_total.jvp
def _(ctx: Any, tangents: Any) -> Any:
    moving = [(grad, name) for name, grad in vars(ctx.saved).items() if ctx.needs_grad[name]]
    return sum((grad * tangents[name].astype(grad.dtype)).sum() for grad, name in moving)


@custom_vjp
def _each(ctx: Any, hidden: Any, kernel: Any, bias: Any, labels: Any, options: _LossOptions) -> Any:
    ctx.save(head=_Head(hidden, kernel, bias), labels=labels, options=options)
    return _losses(ctx.saved.head, labels, options)


@_each.backward
def _(ctx: Any, g: jax.Array) -> Any:
    s = ctx.saved
    return _run(s.head, s.labels, g, _needs(ctx), s.options)[1]._asdict()


@_each.jvp
def _(ctx: Any, tangents: Any) -> Any:
    def losses(**head: Any) -> jax.Array:
        return _losses(_Head(**head), ctx.saved.labels, ctx.saved.options)

    return by_autodiff(losses, ctx, tangents, **ctx.saved.head._asdict())
