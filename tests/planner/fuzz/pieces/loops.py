"""Scans and branches, one inside another."""

import jax
from jax import lax
from jax import numpy as jnp

from tests.planner.fuzz.pieces.dense import attention


def over_layers(x, other, w, key):
    def layer(x, a):
        return attention(x, other, {"a": a}, key) / 2, x.mean()

    x, means = lax.scan(layer, x, w["stack"])
    return x + means.sum()


def over_time(x, other, w, key):
    def step(state, row):
        h, count = state
        h = jnp.tanh(h @ w["a"] + row + 0.1 * count)
        return (h, count + 1), h * row

    _, rows = lax.scan(step, (other[:, 0], 0), x.swapaxes(0, 1), reverse=True)
    return rows.swapaxes(0, 1)


def nested_scans(x, other, w, key):
    def layer(x, a):
        return over_time(x, other, {"a": a}, key) + x, None

    return lax.scan(layer, x, w["stack"])[0] / 2


def keyed_scan(x, other, w, key):
    def layer(state, a):
        key, draw = jax.random.split(state[1])
        return (jnp.tanh(state[0] @ a) * jax.random.uniform(draw, x.shape) + other, key), None

    return lax.scan(jax.checkpoint(layer), (x, key), w["stack"])[0][0]


def branch_on_data(x, other, w, key):
    return lax.cond(other.sum() > 0, lambda: x @ w["a"], lambda: jnp.cos(x))


def branch_in_a_scan(x, other, w, key):
    def layer(x, row):
        i, a = row
        return lax.cond(i == 1, lambda: x * other, lambda: x + jnp.tanh(x @ a)), None

    return lax.scan(layer, x, (jnp.arange(3), w["stack"]))[0]


LAYERS = [over_layers, over_time, nested_scans, keyed_scan, branch_on_data, branch_in_a_scan]
