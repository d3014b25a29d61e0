"""Seeded random losses, with every rewrite forced on, and through the public API."""

import os
import random

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.ir.schedule import reads
from tests.planner.checks import (
    assert_close,
    compiled_step,
    forced_front,
    memory,
    normal,
    run_schedule,
)

SEEDS = int(os.environ.get("JAXCKPT_TEST_SEEDS", "12"))
WIDTH = 8


@jax.custom_vjp
def soft_gradient(x):
    return jnp.sin(x)


soft_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.tanh(x),))


@jax.custom_jvp
def straight_through(x):
    return jnp.tanh(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def attention(x, other, w, key):
    scores = jnp.einsum("bqd,bkd->bqk", x @ w["a"], other)
    return x + jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)) @ other


def wide(x, other, w, key):
    return other + jax.nn.gelu(x @ w["up"]) @ w["up"].T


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
    return (
        lax.scan(lambda x, a: (over_time(x, other, {"a": a}, key) + x, None), x, w["stack"])[0] / 2
    )


def keyed_scan(x, other, w, key):
    def layer(state, a):
        key, draw = jax.random.split(state[1])
        return (jnp.tanh(state[0] @ a) * jax.random.uniform(draw, x.shape) + other, key), None

    return lax.scan(jax.checkpoint(layer), (x, key), w["stack"])[0][0]


LAYERS = [
    attention,
    wide,
    jax.jit(wide),
    jax.checkpoint(attention),
    jaxckpt.checkpoint(wide),
    over_layers,
    over_time,
    nested_scans,
    keyed_scan,
    lambda x, other, w, key: jnp.tanh(x @ w["a"]) * other,
    lambda x, other, w, key: jnp.concatenate([x, other, x * x, -x], -1) @ w["up"].T / 2,
    lambda x, other, w, key: (
        (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.1)
    ),
    lambda x, other, w, key: (x - x.mean((0, 1))) @ w["a"],
    lambda x, other, w, key: x * jax.random.bernoulli(key, 0.8, x.shape),
    lambda x, other, w, key: soft_gradient(x @ w["a"]) + straight_through(other),
    lambda x, other, w, key: (
        (x.reshape(-1, WIDTH) @ w["a"]).reshape(x.shape) + lax.stop_gradient(other)
    ),
    lambda x, other, w, key: lax.cond(other.sum() > 0, lambda: x @ w["a"], lambda: jnp.cos(x)),
    lambda x, other, w, key: x @ (w["a"] @ w["stack"][0]),
]


def random_loss(seed, batch, length):
    rng = random.Random(seed)
    # Each layer reads the last value and any earlier one, and one of two sets of weights.
    layers = [
        (rng.choice(LAYERS), rng.randint(0, i), rng.randint(0, 1)) for i in range(rng.randint(2, 5))
    ]
    decay = rng.choice([0, 0.01])
    # A loss that is not linear in its mean needs two passes.
    finish = rng.choice([lambda mean: mean, jnp.sqrt, jnp.square])

    def loss(params, tokens, key):
        values = [params["embed"][tokens]]
        for i, (layer, skip, which) in enumerate(layers):
            values.append(
                layer(values[-1], values[skip], params["sets"][which], jax.random.fold_in(key, i))
            )
        odds = jax.nn.log_softmax(values[-1] @ params["embed"].T)
        value = finish(-jnp.take_along_axis(odds, tokens[:, ::-1, None], -1).mean())
        return value + decay * jnp.sum(params["embed"] ** 2) if decay else value

    sets = [
        {
            "a": normal(i, WIDTH, WIDTH),
            "up": normal(i + 2, WIDTH, 4 * WIDTH) / 2,
            "stack": normal(i + 4, 3, WIDTH, WIDTH) / 3,
        }
        for i in range(2)
    ]
    tokens = jnp.asarray([[rng.randrange(40) for _ in range(length)] for _ in range(batch)])
    return loss, ({"embed": 4 * normal(6, 40, WIDTH), "sets": sets}, tokens, jax.random.key(seed))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_forced_rewrites_keep_the_gradients(seed):
    loss, args = random_loss(seed, batch=(1, 4, 5)[seed % 3], length=(24, 17)[seed % 2])
    expected = compiled_step(loss, *args)(*args)
    graph, candidates = forced_front(loss, *args)
    given = {*graph.inputs, *graph.literals, graph.cotangent}
    for candidate in candidates:
        assert given.issuperset(reads(graph, sum(candidate.build(), ()), graph.step.gradients))
    candidate = candidates[-1] if seed % 4 == 0 else random.Random(seed).choice(candidates)
    assert_close(run_schedule(graph, candidate.build(), *args), expected)


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 4))
def test_a_budget_is_kept_with_the_same_gradients(seed):
    loss, args = random_loss(seed, batch=(4, 1)[seed % 2], length=192)
    plain = compiled_step(loss, *args)
    try:
        budget = memory(plain) * random.Random(seed).randint(35, 90) // 100
        plan = jaxckpt.plan(loss, *args, budget=budget)
    except jaxckpt.BudgetError as error:
        budget = error.minimum
        plan = jaxckpt.plan(loss, *args, budget=budget)
    planned = compiled_step(plan.apply(loss), *args)
    assert plan.baseline_memory == memory(plain)
    assert plan.memory == memory(planned) <= budget
    assert_close(planned(*args), plain(*args))
