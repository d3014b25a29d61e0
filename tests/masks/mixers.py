"""Layers that mix neighbouring tokens, and heads that read one. See `pieces.py`."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.masks.pieces import _attention


def _unit(y):
    """A row of zeros becomes NaN."""
    return y / jnp.linalg.norm(y, axis=-1, keepdims=True)


def _convolution(y, kernel, padding, stride=1, **options):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        y, kernel, (stride,), [padding], dimension_numbers=layout, **options
    )


def short_convolution(x, w, batch):
    kernel, width = w["a"][:3, None], x.shape[-1]
    return x + _convolution(_unit(x @ w["a"]), kernel, (2, 0), feature_group_count=width)


def dilated_convolution(x, w, batch):
    return x + _convolution(_unit(x @ w["a"]), w["stack"], (3, 1), rhs_dilation=(2,))


def down_and_up(x, w, batch):
    coarse = _unit(_convolution(_unit(x @ w["a"]), w["stack"], (1, 1), stride=2))
    fine = _convolution(coarse, w["stack"][:2], (1, 1), lhs_dilation=(2,))
    return x + fine[:, : x.shape[1]]


def linear_recurrence(x, w, batch):
    def joined(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    y = _unit(x @ w["a"])
    return x + lax.associative_scan(joined, (jax.nn.sigmoid(y), y), axis=1)[1]


def pairs(x, w, batch):
    y, real = x @ w["a"], batch["real"].astype(x.dtype)
    both = real[:, :, None, None] * real[:, None, :, None]
    return x + (_unit(jnp.tanh(y[:, :, None] + 2 * y[:, None]) @ w["a"]) * both).mean(2)


@_attention
def subtracted_bias(scores, causal, real):
    return scores - 1e30 * (1 - real.astype(scores.dtype))


@_attention
def subtracted_fill(scores, causal, real):
    """The padding gets all of the weight."""
    return scores - jnp.where(real, 0, -1e30)


def first_token(x, w, batch):
    return jnp.mean(jnp.tanh(jnp.tanh(x @ w["a"])[:, 0] @ w["a"]) ** 2)


def final_token(x, w, batch):
    return jnp.mean(jnp.tanh(jnp.tanh(x @ w["a"])[:, -1] @ w["a"]) ** 2)


LAYERS = [
    *(short_convolution, dilated_convolution, down_and_up, linear_recurrence, pairs),
    *(subtracted_bias, subtracted_fill),
]
HEADS = [first_token, final_token]
