"""Loops with no gradient through them are sliced, and their weights can wait on the host."""

import re

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.checks import normal
from tests.step import steps


def layers(w, x):
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w) @ w.T, None), x, w)[0]


def evaluation(w, x):
    return jnp.mean(layers(w, x) ** 2)


def sampler(w, x):
    return lax.fori_loop(0, 3, lambda _, x: layers(w, x) / 2, x)


def solver(w, x):
    """It takes three trips, which its test of the whole batch decides."""
    limit = jnp.abs(x).max() / 20
    return lax.while_loop(lambda x: jnp.abs(x).max() > limit, lambda x: layers(w, x) / 4, x)


def teacher(w, x):
    target = jax.jit(layers)(w, x)
    return jax.grad(lambda student: jnp.mean((x @ student - target) ** 2))(jnp.eye(x.shape[1]))


def particles(w, x):
    """It has no matmul."""

    def move(_, x):
        nearest = jnp.sort(jnp.abs(x[:, None, 0] - x[:256, 1]), axis=1)
        return x + nearest[:, :8]

    return lax.fori_loop(0, 3, move, x)


@pytest.mark.parametrize("function", [evaluation, sampler, solver, teacher, particles])
def test_it_is_sliced(function):
    args = normal(0, 3, 8, 256) / 60, normal(1, 1024, 8)
    step = jaxckpt.jit(function, memory="30%")
    compiled = step.lower(*args).compile()
    assert steps.total(compiled) <= 0.3 * step.plan(*args).baseline_memory
    steps.assert_same(compiled(*args), jax.jit(function)(*args))


@pytest.mark.parametrize("function", [sampler, solver])
def test_its_weights_are_fetched_a_layer_at_a_time(function):
    args = normal(0, 6, 8, 256) / 90, normal(1, 4, 8)
    step = jaxckpt.jit(function, memory="1GiB", offload=True)
    steps.assert_same(step(*args), jax.jit(function)(*args))
    assert steps.kinds(step.plan(*args).in_shardings[0]) == {"pinned_host"}
    fetched = re.findall(r"f32\[(\d+),8,256\] = device_put", str(step.trace(*args).jaxpr))
    assert set(fetched) == {"1"}


def test_a_model_whose_values_all_have_the_shapes_of_its_arguments_is_sliced():
    def model(w, x):
        gate, up = (jnp.sort(x @ each) for each in w[:2])
        return jnp.sum(jnp.sort((gate * up) @ w[2]) * gate * up)

    args = [normal(i, 8, 8) / 3 for i in range(3)], normal(3, 8192, 8)
    step = jaxckpt.jit(model, memory="50%")
    steps.assert_same(step(*args), jax.jit(model)(*args))
