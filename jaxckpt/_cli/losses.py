"""The built-in models' losses, and the shapes of their arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxckpt._cli.learners import GPT2Learner, LlamaLearner, loss_of
from jaxckpt.models import FCN, GPT2, Bart, BartConfig, DenseNet, GPT2Config

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class LossAndShapes(NamedTuple):
    """A loss that returns a pair, and the shapes of its parameters and, by batch size, data."""

    loss: Callable[..., Any]
    params: Any
    data: Callable[[int], tuple[Any, ...]]


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def _key() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(jax.random.key, 0)


def gpt2(config: GPT2Config, dtype: Any, length: int | None) -> LossAndShapes:
    """The step of `jaxckpt train`, whose positions grow to `length` if need be."""
    tokens = length or config.n_positions
    model = GPT2(dataclasses.replace(config, n_positions=max(tokens, config.n_positions)), dtype)
    params = jax.eval_shape(model.init, _key(), _ints(1, 1))["params"]
    return LossAndShapes(
        loss_of(GPT2Learner(model)),
        params,
        lambda batch: (_ints(batch, tokens + 1), _key(), _floats()),
    )


def llama(learner: LlamaLearner, length: int) -> LossAndShapes:
    """The step of `jaxckpt train`. Frozen weights, if there are any, follow the data."""

    def data(batch: int) -> tuple[Any, ...]:
        return (_ints(batch, length + 1), _floats(batch, length)), _key(), _floats()

    return LossAndShapes(loss_of(learner), learner.shapes()[0], data)


def bart(config: BartConfig, dtype: Any, length: int | None) -> LossAndShapes:
    """Text to text, with `length` tokens on each side."""
    tokens = length or config.max_position_embeddings
    positions = max(tokens, config.max_position_embeddings)
    model = Bart(dataclasses.replace(config, max_position_embeddings=positions), dtype, train=True)

    def loss(params: Any, source: jax.Array, target: jax.Array, key: jax.Array) -> tuple[Any, Any]:
        logits: Any = model.apply({"params": params}, source, target[:, :-1], rngs=key)
        return _cross_entropy(logits, target[:, 1:]).mean(), None

    params = jax.eval_shape(model.init, _key(), _ints(1, 1), _ints(1, 1))["params"]
    return LossAndShapes(
        loss, params, lambda batch: (_ints(batch, tokens), _ints(batch, tokens + 1), _key())
    )


def images(model: DenseNet | FCN, side: int) -> LossAndShapes:
    """A label for each image, or from an FCN for each pixel. Batch statistics are updated."""
    dense = isinstance(model, FCN)
    variables = jax.eval_shape(model.init, _key(), _floats(1, side, side, 3))
    statistics = jax.tree.map(lambda s: np.ones(s.shape, s.dtype), variables["batch_stats"])

    def loss(params: Any, pixels: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        state = {"params": params, "batch_stats": statistics}
        logits, updates = model.apply(state, pixels, train=True, mutable="batch_stats")
        if not dense:
            return _cross_entropy(logits, labels).mean(), updates
        text = optax.sigmoid_binary_cross_entropy(logits[0][..., 0], labels > 0)
        return (text + _cross_entropy(logits[1], labels)).mean(), updates

    def data(batch: int) -> tuple[Any, ...]:
        return _floats(batch, side, side, 3), _ints(batch, side, side) if dense else _ints(batch)

    return LossAndShapes(loss, variables["params"], data)


def _gpt2(layers: int, width: int) -> Callable[[Any, int | None], LossAndShapes]:
    config = GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64)
    return lambda dtype, length: gpt2(config, dtype, length)


# From a name, to a function of the dtype and of the sequence's length or the image's side.
BUILT_IN: dict[str, Callable[[Any, int | None], LossAndShapes]] = {
    "distilgpt2": _gpt2(6, 768),
    "gpt2": _gpt2(12, 768),
    "gpt2-medium": _gpt2(24, 1024),
    "gpt2-large": _gpt2(36, 1280),
    "gpt2-xl": _gpt2(48, 1600),
    "bart-base": lambda dtype, length: bart(BartConfig(), dtype, length),
    "densenet121": lambda dtype, side: images(DenseNet(dtype=dtype), side or 224),
    "fcn": lambda dtype, side: images(FCN(8, refine=True, dtype=dtype), side or 512),
}
