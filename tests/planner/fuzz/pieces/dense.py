"""Matmuls with shared weights, norms, random masks and custom rules."""

import jax
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.fuzz.programs import WIDTH


@jax.custom_vjp
def _soft_gradient(x):
    return jnp.sin(x)


_soft_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.tanh(x),))


@jax.custom_vjp
def _clip_gradient(x):
    return x


_clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))


@jax.custom_jvp
def _straight_through(x):
    return jnp.tanh(x)


_straight_through.defjvp(lambda primals, tangents: (_straight_through(*primals), tangents[0]))


def attention(x, other, w, key):
    scores = jnp.einsum("bqd,bkd->bqk", x @ w["a"], other)
    return x + jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)) @ other


def tied_mlp(x, other, w, key):
    return other + jax.nn.gelu(x @ w["up"]) @ w["up"].T


def gated(x, other, w, key):
    return jnp.tanh(x @ w["a"]) * other


def concatenated(x, other, w, key):
    return jnp.concatenate([x, other, x * x, -x], -1) @ w["up"].T / 2


def layer_norm(x, other, w, key):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.1)


def batch_norm(x, other, w, key):
    return (x - x.mean((0, 1))) @ w["a"]


def dropout(x, other, w, key):
    return x * jax.random.bernoulli(key, 0.8, x.shape)


def custom_rules(x, other, w, key):
    return _soft_gradient(x @ w["a"]) + _straight_through(other)


def clipped_gradient(x, other, w, key):
    return jnp.tanh(_clip_gradient(x) @ _clip_gradient(w["a"]))


def flattened(x, other, w, key):
    return (x.reshape(-1, WIDTH) @ w["a"]).reshape(x.shape) + lax.stop_gradient(other)


def product_of_weights(x, other, w, key):
    return x @ (w["a"] @ w["stack"][0])


def barrier(x, other, w, key):
    x, other = lax.optimization_barrier((x @ w["a"], other))
    return jnp.tanh(x) + other


def cross_entropy(x, w, tokens):
    odds = jax.nn.log_softmax(x @ w["embed"].T)
    return -jnp.take_along_axis(odds, tokens[:, ::-1, None], -1).mean()


def squares(x, w, tokens):
    return jnp.mean((jnp.tanh(x @ w["up"]) @ w["up"].T - x) ** 2)


def masked_mean(x, w, tokens):
    terms = jnp.square(x @ w["up"]).mean(-1)
    return jnp.where(tokens > 5, terms, 0).sum() / (tokens > 5).sum()


LAYERS = [
    attention,
    tied_mlp,
    jax.jit(tied_mlp),
    jax.checkpoint(attention),
    jaxckpt.checkpoint(tied_mlp),
    gated,
    concatenated,
    layer_norm,
    batch_norm,
    dropout,
    custom_rules,
    clipped_gradient,
    flattened,
    product_of_weights,
    barrier,
]
HEADS = [cross_entropy, squares, masked_mean]
