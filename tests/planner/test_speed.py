"""What planning compiles: few programs, small ones, and none twice."""

import logging

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.driver.planning import forget
from tests.planner.checks import assert_close, normal


def deep(weights, x):
    for w in weights:
        h = jnp.tanh(x @ w)
        x = x + (h - h.mean(0)) @ w.T
    return jnp.square(x).mean()


def shapes(layers, batch):
    weights = [jax.ShapeDtypeStruct((16, 128), jnp.float32)] * layers
    return weights, jax.ShapeDtypeStruct((batch, 16), jnp.float32)


@pytest.fixture
def stages(caplog):
    """The planner's stages that compile, since the last call."""
    forget()
    caplog.set_level(logging.INFO, "jaxckpt.planner")

    def since():
        found = [m.removeprefix("compiling ") for m in caplog.messages if m.startswith("compiling")]
        caplog.clear()
        return found

    return since


def test_a_deep_model_is_searched_on_a_few_layers(stages):
    first = jaxckpt.plan(deep, *shapes(16, 512), budget="40%")
    plain, *few, last = stages()
    assert (plain, set(few), last) == (
        "the plain step",
        {"a plan for a few of the layers"},
        "plan 1",
    )
    assert 0.25 < first.memory / first.baseline_memory <= 0.4


def test_an_eager_call_runs_the_program_that_was_verified(stages, caplog):
    args = [normal(i, 16, 128) for i in range(3)], normal(3, 512, 16)
    with jax.log_compiles():
        actual = jaxckpt.value_and_grad(deep, budget="80%")(*args)
    built = [m for m in caplog.messages if m.startswith("Finished XLA compilation of jit(_whole)")]
    assert len(built) == sum(stage.startswith("plan ") for stage in stages()) > 0
    assert_close(actual, jax.jit(jax.value_and_grad(deep))(*args))
