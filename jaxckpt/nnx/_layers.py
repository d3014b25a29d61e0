"""NNX modules for the layers that have parameters."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jaxckpt import layers
from jaxckpt.layers._arrays import accumulator
from jaxckpt.layers._concat_linear import check_pieces
from jaxckpt.layers._dense_block import kernel_shapes

__all__ = ["ConcatLinear", "DenseBlock", "LinearCrossEntropy"]

_HE_NORMAL = nnx.initializers.he_normal()


def _promoted(linear: nnx.Linear, *inputs: Any) -> tuple[Any, ...]:
    bias = linear.bias[...] if linear.use_bias and linear.bias is not None else None
    return linear.promote_dtype((linear.kernel[...], bias, *inputs), dtype=linear.dtype)


class ConcatLinear(nnx.Linear):
    """`nnx.Linear`, with its constructor and parameters, on a list of pieces of its input."""

    def __call__(self, pieces: Sequence[ArrayLike]) -> jax.Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        """See `jaxckpt.layers.concat_linear`."""
        kernel, bias, *arrays = _promoted(self, *check_pieces(pieces))
        return layers.concat_linear(arrays, kernel, bias)


class LinearCrossEntropy(nnx.Linear):
    """`nnx.Linear`, with its constructor and parameters, followed by a softmax cross-entropy."""

    def __call__(self, hidden: jax.Array, labels: ArrayLike, **options: Any) -> jax.Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The loss. See `jaxckpt.layers.linear_cross_entropy` for the options."""
        kernel, bias, hidden = _promoted(self, hidden)
        return layers.linear_cross_entropy(hidden, kernel, labels, bias=bias, **options)


class DenseBlock(nnx.Module):
    """A DenseNet block, in memory linear in `num_layers`. See `jaxckpt.layers.dense_block`.

    Like `nnx.BatchNorm`, it starts in training mode, and follows `train()` and `eval()`.

    Args:
        in_features: The channels of the input.
        num_layers: The number of layers.
        growth_rate: The channels that each layer adds.
        bottleneck: The width of each layer's 1x1 convolution, in growth rates. None has none.
        use_running_average: Whether to normalize with the running statistics, not the batch's.
        momentum: The decay of the running statistics.
        epsilon: Added to each variance.
        dtype: The dtype of the convolutions. The default is that of the input and parameters.
        param_dtype: The dtype of the parameters.
        kernel_init: The initializer of the kernels.
        rngs: The source of the kernels' keys.
    """

    def __init__(
        self,
        in_features: int,
        num_layers: int,
        growth_rate: int,
        *,
        bottleneck: int | None = 4,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _HE_NORMAL,
        rngs: nnx.Rngs,
    ) -> None:
        self.use_running_average, self.momentum, self.epsilon = (
            use_running_average,
            momentum,
            epsilon,
        )
        self.dtype, self.param_dtype = dtype, param_dtype
        self.layers = nnx.List(
            nnx.List(_DenseLayer(kernel_init(rngs.params(), shape, param_dtype)) for shape in layer)
            for layer in kernel_shapes(in_features, num_layers, growth_rate, bottleneck)
        )

    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:
        """Appends each layer's output to NHWC images."""
        frozen = self.use_running_average if use_running_average is None else use_running_average
        steps = [
            [layers.NormConv(s.scale[...], s.bias[...], s.kernel[...]) for s in layer]
            for layer in self.layers
        ]
        running = [[(s.mean[...], s.var[...]) for s in layer] for layer in self.layers]
        dtype = jnp.result_type(x, self.param_dtype) if self.dtype is None else self.dtype
        y, used = layers.dense_block(
            x.astype(dtype), steps, statistics=running if frozen else None, epsilon=self.epsilon
        )
        if x.size and not frozen:
            variables = [v for layer in self.layers for s in layer for v in (s.mean, s.var)]
            for old, new in zip(variables, jax.tree.leaves(used), strict=True):
                change = (1 - self.momentum) * (jax.lax.stop_gradient(new) - old[...])
                old[...] += change.astype(old.dtype)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


class _DenseLayer(nnx.Module):
    """Holds the variables of a batch norm and a convolution."""

    def __init__(self, kernel: jax.Array) -> None:
        size = kernel.shape[2]
        self.scale = nnx.Param(jnp.ones(size, kernel.dtype))
        self.bias = nnx.Param(jnp.zeros(size, kernel.dtype))
        self.kernel = nnx.Param(kernel)
        self.mean = nnx.BatchStat(jnp.zeros(size, accumulator(kernel)))
        self.var = nnx.BatchStat(jnp.ones(size, accumulator(kernel)))
