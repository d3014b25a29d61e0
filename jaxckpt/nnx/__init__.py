"""Checkpoints, memory budgets and layers for Flax NNX."""

from jaxckpt.nnx._checkpoint import checkpoint
from jaxckpt.nnx._gradients import value_and_grad
from jaxckpt.nnx._jit import jit
from jaxckpt.nnx._layers import ConcatLinear, DenseBlock, LinearCrossEntropy

__all__ = [
    "ConcatLinear",
    "DenseBlock",
    "LinearCrossEntropy",
    "checkpoint",
    "jit",
    "value_and_grad",
]
