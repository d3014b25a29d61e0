"""What planning a step compiles: few programs, and none twice."""

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner import tuning
from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.driver.planning import forget
from tests.step.steps import total


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


ARGS = [jnp.eye(16)] * 6, jnp.ones((2048, 16))


@pytest.fixture
def compiled(monkeypatch):
    """A function that gives the number of programs that were measured since its last call."""
    calls, measure = [], Target.measure
    monkeypatch.setattr(Target, "measure", lambda *a, **k: calls.append(1) or measure(*a, **k))
    forget()

    def since():
        count = len(calls)
        calls.clear()
        return count

    return since


def test_a_step_that_is_sure_to_fit_is_compiled_once(compiled):
    jaxckpt.jit(jax.grad(loss), memory="1GiB").plan(*ARGS)
    assert compiled() == 1


@pytest.mark.slow
def test_a_plain_step_that_is_far_too_large_is_compiled_only_for_the_report(
    compiled, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "LONG_PROGRAM", 0)
    plain = total(jax.jit(jax.grad(loss)).lower(*ARGS).compile())
    step = jaxckpt.jit(jax.grad(loss), memory=plain // 3)
    step(*ARGS)
    assert compiled() and "compiling the plain step" not in caplog.messages
    assert step.plan(*ARGS).baseline_memory == plain and compiled() == 1

    forget()
    restarted = jaxckpt.jit(jax.grad(loss), memory=plain // 3)
    restarted(*ARGS)
    assert restarted.plan(*ARGS) == step.plan(*ARGS) and compiled() == 1
    fitting = jaxckpt.jit(jax.grad(loss), memory=plain).plan(*ARGS)
    assert fitting.actions == ("runs the plain step",)


def test_a_cached_plan_that_needs_more_as_it_runs_is_replaced(compiled, monkeypatch):
    first = jaxckpt.jit(jax.grad(loss), memory="50%").plan(*ARGS)
    measure = Target.measure

    def larger(*args, **kwargs):
        found = measure(*args, **kwargs)
        return found._replace(total=first.budget + 1) if found.total == first.memory else found

    monkeypatch.setattr(Target, "measure", larger)
    step = jaxckpt.jit(jax.grad(loss), memory="50%")
    plan = step.plan(*ARGS)
    assert first.memory != plan.memory == total(step.lower(*ARGS).compile()) <= first.budget


@pytest.mark.slow
def test_if_each_trial_misses_a_smaller_plan_is_tried_before_the_smallest(compiled, monkeypatch):
    plain = total(jax.jit(jax.grad(loss)).lower(*ARGS).compile())
    least = jaxckpt.jit(jax.grad(loss), memory="min").plan(*ARGS)
    forget()
    measure = Target.measure

    def with_a_large_array(*args, **kwargs):
        found = measure(*args, **kwargs)
        return found._replace(total=found.total + plain // 2)

    monkeypatch.setattr(Target, "measure", with_a_large_array)
    monkeypatch.setattr(tuning, "MOST_TRIALS", 1)
    plan = jaxckpt.jit(jax.grad(loss), memory=plain).plan(*ARGS)
    assert least.memory + plain // 2 < plan.memory <= plain
    assert plan.seconds < least.seconds
