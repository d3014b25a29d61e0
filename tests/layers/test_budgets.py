"""A budget slices a model through each layer, and through a rule of the user's."""

import functools

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt import layers
from jaxckpt._base.memory import working_memory
from tests.layers.checks import assert_close, dense_layers, normal, uniform


@jaxckpt.custom_vjp
def ours(ctx, x):
    ctx.save(x=x)
    return x * jax.nn.sigmoid(x)


def slope(x):
    """Not that of swish, so that only the rule gives these gradients."""
    return jax.nn.sigmoid(2 * x)


ours.backward(lambda ctx, g: g * slope(ctx.saved.x))
ours.jvp(lambda ctx, t: t["x"] * slope(ctx.saved.x))
theirs = jax.custom_vjp(lambda x: x * jax.nn.sigmoid(x))
theirs.defvjp(lambda x: (theirs(x), x), lambda x, g: (g * slope(x),))

BLOCK = dense_layers(4, 2)
STATISTICS = [[(normal(*s.bias.shape), 1 + uniform(*s.bias.shape)) for s in x] for x in BLOCK]


def images(h):
    return h.reshape(len(h), 8, 8, 4)


def cross_entropy(h, kernel, reduction):
    tokens = h.reshape(len(h), 16, 16)
    labels = jnp.broadcast_to(jnp.arange(16), tokens.shape[:2])
    return layers.linear_cross_entropy(tokens, kernel, labels, reduction=reduction)


def settle(h, w):
    def body(carry):
        return carry[0] + 1, jnp.tanh(carry[1] * w)

    return jaxckpt.while_loop(lambda carry: carry[0] < 3, body, (0, h), max_steps=4)[1]


# For each: a function of a batch of 256 features and of its parameters, and those parameters.
LAYERS = {
    "our rule": (lambda h, w: ours(h * w), uniform(256)),
    "our rule in forward mode": (lambda h, w: jax.jvp(ours, (h,), (h * w,))[1], uniform(256)),
    "jax's rule": (lambda h, w: theirs(h * w), uniform(256)),
    "while_loop": (settle, uniform(256)),
    "attention": (
        lambda h, bias: layers.attention(*[images(h)] * 3, bias, is_causal=True, chunk_size=4),
        normal(8, 8),
    ),
    "concat_linear": (lambda h, w: layers.concat_linear([h, h**2], w), normal(512, 4) / 9),
    "cross_entropy": (lambda h, w: cross_entropy(h, w, "mean"), normal(16, 20)),
    "cross_entropy of each": (lambda h, w: cross_entropy(h, w, "none"), normal(16, 20)),
    "dense_block": (lambda h, w: layers.dense_block(images(h), w, statistics=STATISTICS)[0], BLOCK),
    "domain_transform": (
        lambda h, w: layers.domain_transform(images(h), w, directions=("up", "right")),
        uniform(8, 4),
    ),
}


def assert_reaches(loss, reference, *args):
    by_hand = jax.jit(jax.value_and_grad(reference)).lower(*args).compile()
    budget = int(1.25 * working_memory(by_hand))
    planned = jax.jit(jaxckpt.value_and_grad(loss, budget=budget)).lower(*args).compile()
    assert working_memory(planned) <= budget
    assert_close(planned(*args), by_hand(*args), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_budget_reaches_gradient_accumulation(name):
    layer, own = LAYERS[name]
    args = (normal(4, 256) / 2, own), normal(1024, 4)

    def loss(params, x):
        y = layer(jnp.tanh(x @ params[0]), params[1])
        return jnp.sin(y).mean() if y.ndim else y

    def accumulated(params, x):
        return lax.map(jax.checkpoint(lambda x: loss(params, x)), x.reshape(16, -1, 4)).mean()

    assert_reaches(loss, accumulated, *args)


@pytest.mark.slow
def test_a_budget_slices_what_makes_the_points_of_a_diagram():
    def embed(weights, x):
        return jnp.tanh(x @ weights[0]) @ weights[1]

    def sliced(weights, x):
        return lax.map(jax.checkpoint(lambda x: embed(weights, x)), x.reshape(8, -1, 4))

    def loss(weights, x, embed=embed):
        (diagram,) = layers.rips_persistence(embed(weights, x).reshape(-1, 2), max_dim=0)
        return diagram.bars.sum()

    weights = normal(4, 1024), normal(1024, 2) / 32
    assert_reaches(loss, functools.partial(loss, embed=sliced), weights, normal(128, 4))
