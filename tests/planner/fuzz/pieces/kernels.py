"""Attention that a plan may fuse, and a Pallas kernel."""

import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental import pallas as pl

from tests.planner.fuzz.programs import WIDTH


def _heads(x, count):
    return x.reshape(*x.shape[:2], count, -1)


def grouped_window(x, other, w, key):
    q, k, v = _heads(x @ w["up"], 8), _heads(other @ w["a"], 2), _heads(x, 2)
    out = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(5, 0))
    return x + out.reshape(*x.shape[:2], -1) @ w["up"].T


def padded_in_a_scan(x, other, w, key):
    """Keys are dropped at random, so some of the first queries see none."""
    real = jax.random.bernoulli(key, 0.6, x.shape[:2])
    mask = real[:, None, None] & jnp.tri(x.shape[1], dtype=bool)[None, None]

    def layer(x, matrix):
        scores = jnp.einsum("bqhd,bkhd->bhqk", _heads(x @ matrix, 2), _heads(other, 2))
        weights = jax.nn.softmax(jnp.where(mask, scores / 2, -1e30))
        return x + jnp.einsum("bhqk,bkhd->bqhd", weights, _heads(x, 2)).reshape(x.shape), None

    return lax.scan(layer, x, w["stack"])[0]


def added_padding(x, other, w, key):
    real = jax.random.bernoulli(key, 0.05, x.shape[:2])
    scores = jnp.tanh(x @ w["a"]) @ jnp.tanh(other).mT + jnp.where(real, 0.0, -1e30)[:, None]
    return x + jax.nn.softmax(scores) @ other


def _rows_times(x, matrix):
    def kernel(x, matrix, out):
        out[...] = x[...] @ matrix[...]

    rows = pl.BlockSpec((None, *x.shape[1:]), lambda i: (i, 0, 0))
    whole = pl.BlockSpec((WIDTH, WIDTH), lambda i: (0, 0))
    options = {"grid": (len(x),), "in_specs": [rows, whole], "out_specs": rows, "interpret": True}
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x, matrix)


_product = jax.custom_vjp(_rows_times)
_product.defvjp(
    lambda x, matrix: (_rows_times(x, matrix), (x, matrix)),
    lambda saved, g: (_rows_times(g, saved[1].T), jnp.einsum("bti,btj->ij", saved[0], g)),
)


def pallas_kernel(x, other, w, key):
    return other + jnp.tanh(_product(x, w["a"]))


ATTENTION = [grouped_window, padded_in_a_scan, added_padding]
LAYERS = [*ATTENTION, pallas_kernel]
