"""Familiar primitives with a parameter that makes them compute something else."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import WIDTH, rounds_to


def applied_to_a_window(x, other, w, key):
    return jnp.tanh(x @ w["a"]) * lax.stop_gradient(other).at[:, 1:].apply(jnp.cos)


def transposed_reshape(x, other, w, key):
    h = jnp.tanh(x @ w["a"])
    return other + lax.reshape(h, h.shape, dimensions=(0, 2, 1))


def one_row_replaced(x, other, w, key):
    h = jnp.tanh(x @ w["a"])
    return jnp.roll(h.at[:, 3].set(other[:, 0]), 1, 1) * h


@rounds_to(jnp.float16)
def float16_precision(x, other, w, key):
    return other + jnp.dot(jnp.tanh(x @ w["up"]), w["up"].T, precision="F16_F16_F16")


def applied_to_a_total(x, w, tokens):
    h = jnp.tanh(x @ w["up"])
    squares = lax.stop_gradient(h**2).sum((0, 1))
    return jnp.mean(h**2) + squares.at[jnp.array([0, 5])].apply(jnp.sqrt).mean() / h.shape[1]


def segment_maxima_with_padding(x, w, tokens):
    """The last id is out of bounds. Many rows are clipped to the same maximum."""
    scales = jnp.linspace(-4, 4, 32)[:, None, None]
    rows = (x[:, None] * scales).reshape(-1, WIDTH) @ w["up"]
    h, ids = lax.stop_gradient(jnp.clip(rows, -0.01, 0.01)), jnp.tile(tokens % 5, 32).ravel()
    top = jax.ops.segment_max(h, ids, 4)
    return jnp.mean((h == top.at[ids].get(mode="fill")) * rows**2)


LAYERS = [applied_to_a_window, transposed_reshape, one_row_replaced, float16_precision]
HEADS = [applied_to_a_total, segment_maxima_with_padding]
