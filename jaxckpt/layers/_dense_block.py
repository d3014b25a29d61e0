"""A DenseNet block whose memory is linear in its depth (Pleiss et al., 2017).

Every layer's input is a prefix of the block's output. So the backward pass keeps that output and
the bottlenecks, and normalizes a prefix again where it needs one. No convolution is repeated, and
a channel's batch statistics are computed once, however many layers read it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp
from jax.typing import ArrayLike

from jaxckpt._custom_vjp import custom_vjp
from jaxckpt.layers._arrays import accumulator, as_float, check_count, check_shape
from jaxckpt.layers._chunks import AxisRange
from jaxckpt.layers._forward_mode import by_autodiff
from jaxckpt.layers._sharding import on_mesh

_PIXELS = (0, 1, 2)


class NormConv(NamedTuple):
    """The parameters of a batch norm, a ReLU and a convolution, applied in that order.

    Attributes:
        scale: The norm's scale, `(inputs,)`.
        bias: The norm's bias, `(inputs,)`.
        kernel: `(height, width, inputs, outputs)`, applied with stride 1 and "SAME" padding.
    """

    scale: jax.Array
    bias: jax.Array
    kernel: jax.Array


Moments = tuple[jax.Array, jax.Array]
_Layers = Sequence[Sequence[NormConv]]


def dense_block(
    x: ArrayLike,
    layers: _Layers,
    *,
    statistics: Sequence[Sequence[Moments]] | None = None,
    epsilon: float = 1e-5,
) -> tuple[jax.Array, list[list[Moments]]]:
    """Computes `x = concatenate([x, layer(x)], -1)` for each layer, keeping no concatenation.

    Args:
        x: Images, `(batch, height, width, channels)`. The convolutions run in their dtype, and
            the norms in at least float32.
        layers: For each layer, the steps that it applies in order: one `NormConv`, or two with
            a bottleneck.
        statistics: A (mean, variance) to normalize with for each step, nested like `layers`.
            By default the batch's own are used, as in training.
        epsilon: Added to each variance.

    Returns:
        The input followed by every layer's output along the channels, and the statistics used.

    Examples:
        >>> step = NormConv(jnp.ones(3), jnp.zeros(3), jnp.ones((3, 3, 3, 4)))
        >>> features, statistics = dense_block(jnp.ones((2, 8, 8, 3)), [[step]])
        >>> features.shape
        (2, 8, 8, 7)
    """
    x = as_float(x, "x")
    if x.ndim != 4:
        raise ValueError(f"x has shape {x.shape}, but must be (batch, height, width, channels).")
    layers = _check_layers(layers, x.shape[3])
    if statistics is not None:
        statistics = _check_statistics(statistics, layers)
    if not layers:
        return x, []
    block = functools.partial(_jitted, epsilon=float(epsilon))
    features, used = on_mesh(block, x, layers, statistics, like=((x, 3), (x, 0)))
    return features, used


def kernel_shapes(
    channels: int, num_layers: int, growth_rate: int, bottleneck: int | None
) -> list[list[tuple[int, int, int, int]]]:
    """The kernels of a standard block: 3x3 each, after a 1x1 if there is a bottleneck."""
    growth = check_count(growth_rate, "growth_rate")
    inputs = [channels + i * growth for i in range(check_count(num_layers, "num_layers", least=0))]
    if bottleneck is None:
        return [[(3, 3, width, growth)] for width in inputs]
    middle = check_count(bottleneck, "bottleneck") * growth
    return [[(1, 1, width, middle), (3, 3, middle, growth)] for width in inputs]


def _check_layers(layers: Any, channels: int) -> list[list[NormConv]]:
    checked = []
    for i, layer in enumerate(layers):
        steps = layer if isinstance(layer, Sequence) else ()
        if not steps or not all(isinstance(step, NormConv) for step in steps):
            raise TypeError(f"layers[{i}] must be a list of one or more jaxckpt.layers.NormConv.")
        checked.append([])
        inputs = channels
        for j, step in enumerate(steps):
            path = f"layers[{i}][{j}]"
            step = NormConv(*(as_float(v, f"{path}.{k}") for k, v in step._asdict().items()))
            check_shape(step.scale, (inputs,), f"{path}.scale", "(inputs,)")
            check_shape(step.bias, (inputs,), f"{path}.bias", "(inputs,)")
            if step.kernel.ndim != 4 or step.kernel.shape[2] != inputs:
                raise ValueError(
                    f"{path}.kernel has shape {step.kernel.shape}, but must be "
                    f"(height, width, {inputs}, outputs)."
                )
            checked[-1].append(step)
            inputs = step.kernel.shape[3]
        channels += inputs
    return checked


def _check_statistics(statistics: Any, layers: _Layers) -> list[list[Any]]:
    if [[len(pair) for pair in layer] for layer in statistics] != [[2] * len(x) for x in layers]:
        raise ValueError("statistics must hold a (mean, variance) for each step of each layer.")

    def check(i: int, j: int, k: int) -> jax.Array:
        path = f"statistics[{i}][{j}][{k}]"
        array = as_float(statistics[i][j][k], path)
        check_shape(array, layers[i][j].scale.shape, path, "(inputs,)")
        return array

    return [
        [(check(i, j, 0), check(i, j, 1)) for j in range(len(layer))]
        for i, layer in enumerate(layers)
    ]


def _moments(x: jax.Array) -> Moments:
    x, count = x.astype(accumulator(x)), max(x[..., :1].size, 1)
    mean = x.sum(_PIXELS) / count
    return mean, jnp.square(x - _channels(mean)).sum(_PIXELS) / count


def _channels(vector: jax.Array) -> jax.Array:
    """A value for each channel, or for each example and channel, in the shape of images."""
    return jnp.expand_dims(vector, range(vector.ndim - 1, 3))


def _normalize(x: jax.Array, step: NormConv, moments: Moments, epsilon: float) -> tuple[Any, ...]:
    """The centred input, the inverse deviation, and the norm's output."""
    mean, variance, scale, bias = (v.astype(accumulator(x)) for v in (*moments, *step[:2]))
    centred, inverse = x - _channels(mean), lax.rsqrt(variance + epsilon)
    return centred, inverse, centred * _channels(scale * inverse) + _channels(bias)


def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    if kernel.shape[:2] == (1, 1):
        return (x.reshape(-1, x.shape[3]) @ kernel[0, 0]).reshape(*x.shape[:3], kernel.shape[3])
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _forward(x: jax.Array, layers: _Layers, given: Any, epsilon: float) -> Any:
    """The features and the statistics, and the inputs of every step but each layer's first."""
    used, hidden = [], []
    shared = None if given else _moments(x)
    for i, layer in enumerate(layers):
        h, inputs, moments = x, [], []
        for j, step in enumerate(layer):
            inputs.append(h)
            moments.append(given[i][j] if given else _moments(h) if j else shared)
            active = jax.nn.relu(_normalize(h, step, moments[-1], epsilon)[2])
            h = _convolve(active.astype(x.dtype), step.kernel.astype(x.dtype))
        x = jnp.concatenate([x, h], 3)
        if shared:
            shared = jax.tree.map(jnp.append, shared, _moments(h))
        used.append(moments)
        hidden.append(inputs[1:])
    return (x, used), hidden


def _step_vjp(
    x: jax.Array, step: NormConv, moments: Moments, g: jax.Array, epsilon: float
) -> tuple[jax.Array, NormConv, Moments]:
    """The gradients of a step's input, parameters and statistics, each with the others fixed."""
    centred, inverse, normed = _normalize(x, step, moments, epsilon)
    active, kernel = jax.nn.relu(normed).astype(x.dtype), step.kernel.astype(x.dtype)
    g = g.astype(x.dtype)
    (dkernel,) = jax.linear_transpose(lambda k: _convolve(active, k), kernel)(g)
    (dactive,) = jax.linear_transpose(lambda a: _convolve(a, kernel), active)(g)
    dnormed = jnp.where(normed > 0, dactive.astype(normed.dtype), 0)
    dbias, dscale = dnormed.sum(_PIXELS), (dnormed * centred).sum(_PIXELS) * inverse
    gain = step.scale.astype(inverse.dtype) * inverse
    dmoments = -gain * dbias, -0.5 * gain * inverse * dscale
    return dnormed * _channels(gain), NormConv(dscale, dbias, dkernel), dmoments


def _zero_after(done: Any) -> jax.Array:
    """A zero that is not known before the gradients in `done` are.

    XLA on CPU runs each operation as early as it can, and jax 0.10 ignores optimization barriers
    there, so every layer's normalized input would exist at once. It can't fold `0 * x`, which is
    NaN only if a gradient has already overflowed.
    """
    corners = [x[(slice(1),) * x.ndim].sum().astype(jnp.float32) for x in jax.tree.leaves(done)]
    return lax.stop_gradient(0 * jnp.stack(corners)).sum()


def _moments_vjp(x: jax.Array, moments: Moments, dmoments: Moments) -> jax.Array:
    count = max(x[..., :1].size, 1)
    dmean, dvariance = (_channels(d / count) for d in dmoments)
    return dmean + 2 * dvariance * (x - _channels(moments[0]))


@custom_vjp
def _block(ctx: Any, x: jax.Array, layers: _Layers, given: Any, epsilon: float) -> Any:
    out, hidden = _forward(x, layers, given, epsilon)
    out = lax.optimization_barrier(out)
    ctx.save(out=out, hidden=hidden, layers=layers, given=given, epsilon=epsilon)
    return out


@_block.jvp
def _(ctx: Any, tangents: Any) -> Any:
    s = ctx.saved
    x = s.out[0][..., : len(s.layers[0][0].scale)]
    return by_autodiff(
        _forward, ctx, tangents, x=x, layers=s.layers, given=s.given, epsilon=s.epsilon
    )[0]


@_block.backward
def _(ctx: Any, grads: Any) -> Any:
    s = ctx.saved
    (features, used), hidden, layers, given, epsilon = s.out, s.hidden, s.layers, s.given, s.epsilon
    dx, dused = grads[0].astype(accumulator(features)), grads[1]
    dlayers, dgiven = [list(layer) for layer in layers], [list(layer) for layer in used]
    done = dx
    for i, layer in reversed(list(enumerate(layers))):
        channels = len(layer[0].scale)
        g = dx[..., channels : channels + layer[-1].kernel.shape[3]]
        inputs = [features[..., :channels], *hidden[i]]
        for j, step in reversed(list(enumerate(layer))):
            mean, variance = used[i][j]
            if given:
                # Each example waits for its own gradient, so that a budget can slice the batch.
                mean = mean[None] + lax.stop_gradient(0 * g[:, :1, :1, :1].sum((1, 2)))
            else:
                mean += _zero_after(done)
            moments = mean, variance
            g, done, dmoments = _step_vjp(inputs[j], step, moments, g, epsilon)
            dlayers[i][j] = done
            dgiven[i][j] = jax.tree.map(jnp.add, dmoments, dused[i][j])
            if not given:
                g += _moments_vjp(inputs[j], moments, dgiven[i][j])
        # At a start that it can't know, XLA adds in place.
        start = (_zero_after(layer[0].scale if given else done) > 1).astype(jnp.int32)
        dx = AxisRange(start, channels).add(dx, g, 3)
    return dx[..., : len(layers[0][0].scale)], dlayers, given and dgiven


@functools.partial(jax.jit, static_argnames="epsilon")
def _jitted(x: jax.Array, layers: _Layers, given: Any, *, epsilon: float) -> Any:
    return _block(x, layers, given, epsilon)
