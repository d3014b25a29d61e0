"""Our own layers and loops, and rules written with our `custom_vjp`."""

import jax
from jax import numpy as jnp

import jaxckpt
from jaxckpt import layers


@jaxckpt.custom_vjp
def _projected(ctx, x, a):
    y = jnp.tanh(x @ a)
    ctx.save(x=x, a=a, y=y)
    return y


@_projected.backward
def _(ctx, g):
    # Half of the true gradient, so that autodiff in its place would show.
    s = ctx.saved
    g = g * (1 - s.y**2) / 2
    return g @ s.a.T, jnp.einsum("bli,blo->io", s.x, g)


@_projected.jvp
def _(ctx, tangents):
    s = ctx.saved
    return (tangents["x"] @ s.a + s.x @ tangents["a"]) * (1 - s.y**2) / 2


def our_rule_in_both_modes(x, other, w, key):
    return sum(jax.jvp(lambda x: _projected(x, w["a"]), (x,), (other,)))


def tiled_attention(x, other, w, key):
    q, k, v = (y.reshape(*x.shape[:2], 2, -1) for y in (x @ w["a"], x, other))
    return x + layers.attention(q, k, v, is_causal=True, chunk_size=8).reshape(x.shape)


def our_while_loop(x, other, w, key):
    def step(state):
        return state[0] + 1, jnp.tanh(state[1] @ w["a"]) + other

    return jaxckpt.while_loop(lambda s: s[0] < 5, step, (0, x), max_steps=9)[1]


def fused_cross_entropy(x, w, tokens):
    labels = jnp.where(tokens > 5, tokens, -100)
    return layers.linear_cross_entropy(x, w["embed"].T, labels, chunk_size=24)


LAYERS = [our_rule_in_both_modes, tiled_attention, our_while_loop]
HEADS = [fused_cross_entropy]
