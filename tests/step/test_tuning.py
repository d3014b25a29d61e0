"""`tune=N`: the best plans take turns on the first steps, and the fastest stays."""

import types

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner import tuning
from jaxckpt._planner.devices import running
from jaxckpt._planner.driver.planning import forget
from jaxckpt._step.driver import planned
from tests.step.steps import assert_same, total


def descend(weights, x):
    def loss(weights):
        h = x
        for w in weights:
            h = jnp.tanh(h @ w)
        return jnp.mean(h**2)

    return [w - 0.5 * g for w, g in zip(weights, jax.grad(loss)(weights), strict=True)]


def arguments():
    rng = np.random.default_rng(0)
    weights = [jnp.asarray(rng.standard_normal((32, 32), np.float32) / 5) for _ in range(4)]
    return weights, jnp.asarray(rng.standard_normal((1024, 32), np.float32))


@pytest.fixture
def ran(monkeypatch):
    """Each executable that is called, on a clock by which the second of them is the fastest."""
    calls, clock, call = [], [0.0], running.Executable.__call__

    def timed(self, *args):
        calls.append(self)
        clock[0] += 1.0 if list(dict.fromkeys(calls)).index(self) == 1 else 2.0
        return call(self, *args)

    monkeypatch.setattr(running.Executable, "__call__", timed)
    monkeypatch.setattr(planned, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    forget()
    return calls


@pytest.mark.slow
def test_no_step_is_wasted_and_the_fastest_plan_is_kept_and_cached(ran, tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path))
    (weights, x), (expected, _), plain = arguments(), arguments(), jax.jit(descend)
    step = jaxckpt.jit(descend, memory="60%", donate_argnums=0, tune=3)
    first = step.plan(weights, x)
    for _ in range(3 * tuning.TIMED_STEPS + 2):
        weights, expected = step(weights, x), plain(expected, x)
        assert_same(weights, expected)
    tried = list(dict.fromkeys(ran))
    assert len(tried) == 3 and all(each.memory <= first.budget for each in tried)
    assert set(ran[3 * tuning.TIMED_STEPS :]) <= {tried[1]}
    kept = step.plan(weights, x)
    assert kept != first
    assert kept.memory == tried[1].memory == total(step.lower(weights, x).compile())

    forget()
    ran.clear()
    restarted = jaxckpt.jit(descend, memory="60%", donate_argnums=0, tune=3)
    assert restarted.plan(weights, x) == kept
    for _ in range(tuning.TIMED_STEPS + 1):
        weights = restarted(weights, x)
    assert len(set(ran)) == 1
    assert jaxckpt.jit(descend, memory="60%", donate_argnums=0).plan(weights, x) == first


def test_a_step_that_fits_is_left_as_it_is(ran):
    step, args = jaxckpt.jit(descend, memory="1GiB", tune=3), arguments()
    for _ in range(tuning.TIMED_STEPS + 1):
        step(*args)
    assert len(set(ran)) == 1 and step.plan(*args).actions == ("runs the plain step",)


@pytest.mark.parametrize("tune", [-1, 2.5, True, "3"])
def test_a_bad_count_is_refused_at_once(tune):
    with pytest.raises(ValueError, match=r"tune=.*number of plans"):
        jaxckpt.jit(descend, tune=tune)
