"""A few very large layers beside many small ones, which the solver also plans as one block."""

import jax
from jax import numpy as jnp


def an_encoder_of_many_edges(x, other, w, key):
    nodes, count = x.reshape(-1, x.shape[-1]), x.shape[0] * x.shape[1]
    edges = jnp.arange(16 * count)
    h = nodes[7 * edges % count]
    for a in w["stack"]:
        h = jnp.tanh(h @ a)
    nodes = nodes + jax.ops.segment_sum(h, edges % count, count) / 16
    for _ in range(8):
        nodes = jnp.tanh((nodes - nodes.mean(0) / 2) @ w["a"])
    return nodes.reshape(x.shape)


LAYERS = [an_encoder_of_many_edges]
