"""Convolutions, maxima and masks: decisions that a recomputed value must not take differently."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.programs import WIDTH


def _convolve(x, kernel, **options):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout, **options)


def convolution(x, other, w, key):
    return jax.nn.relu(_convolve(x, w["stack"])) + other


def grouped_convolution(x, other, w, key):
    return jnp.tanh(_convolve(x, w["stack"][:, :2], rhs_dilation=(2,), feature_group_count=4))


def max_pool(x, other, w, key):
    pooled = lax.reduce_window(x @ w["up"], -jnp.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME")
    return pooled @ w["up"].T


def maxout(x, other, w, key):
    return (x @ w["up"]).reshape(*x.shape[:2], WIDTH, 4).max(-1)


def global_maximum(x, other, w, key):
    return other + (x @ w["up"]).max(1, keepdims=True) @ w["up"].T / 2


def above_the_mean(x, other, w, key):
    h = x @ w["up"]
    return jnp.where(h > h.mean(-1, keepdims=True), h, 0.1 * h) @ w["up"].T


def winner_takes_all(x, other, w, key):
    h = x @ w["up"]
    return other + (h * (h == h.max(-1, keepdims=True))) @ w["up"].T


def pooled_variance(x, w, tokens):
    pooled = (x @ w["up"]).min(1) @ w["up"].T
    return jnp.var(pooled, axis=0).mean() + 0.01 * pooled.mean()


def largest_of_all(x, w, tokens):
    return jnp.tanh(x @ w["up"] / 8).max((0, 1)).mean()


def _points(x, w):
    """Enough rows for a maximum over them to be sought in blocks. Each comes twice, so all tie."""
    scales = jnp.tile(jnp.linspace(-1, 1, 16), 2)[:, None, None]
    return (x[:, None] * scales).reshape(len(x), -1, WIDTH) @ w["up"]


def maximum_over_many_points(x, w, tokens):
    return jnp.sin(_points(x, w).max(1)).mean() + jnp.cos(_points(2 * x, w).min(1)).mean()


def maximum_over_segments(x, w, tokens):
    rows = _points(x, w).reshape(-1, 4 * WIDTH)
    ids = jnp.tile(tokens % 5, 32).ravel()
    tops = jax.ops.segment_max(rows, ids, 5)
    return jnp.sin(jnp.where(jnp.isfinite(tops), tops, 0)).mean()


LAYERS = [
    convolution,
    grouped_convolution,
    max_pool,
    maxout,
    global_maximum,
    above_the_mean,
    winner_takes_all,
]
HEADS = [pooled_variance, largest_of_all, maximum_over_many_points, maximum_over_segments]
