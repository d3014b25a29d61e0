"""Budgets as people type them, and what is said when a call can't work."""

import pickle

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.driver.budget import parse_budget
from tests.planner.checks import compiled_step, memory, normal


def loss(w, x):
    wide = jnp.tanh(x @ w)
    return jnp.square(wide).sum(1).std()


ARGS = normal(0, 8, 256), normal(1, 256, 8)


@pytest.mark.parametrize(
    "budget, limit",
    [
        ("2GB", 2 * 10**9),
        ("2 GiB", 2 * 2**30),
        ("1.5g", 15 * 10**8),
        ("500 mb", 5 * 10**8),
        (" .5 Ki ", 512),
        ("3\N{NO-BREAK SPACE}kB", 3000),
        ("1,000,000 bytes", 10**6),
        ("2e9", 2 * 10**9),
        (2e9, 2 * 10**9),
        (np.int64(4096), 4096),
        (2**60 + 1, 2**60 + 1),
        ("25 %", 250),
        ("12.5%", 125),
        ("150%", 1500),
        pytest.param("9" * 400 + "%", 2**63 - 1, id="a share of 400 digits"),
        (" MIN", None),
    ],
)
def test_budgets_are_read_as_typed(budget, limit):
    assert parse_budget(budget).limit(1000) == limit


@pytest.mark.parametrize(
    "budget, cause",
    [
        (-1, "negative"),
        ("-2GB", "negative"),
        (float("nan"), "not a finite size"),
        (float("inf"), "not a finite size"),
        ("1e999", "8 EiB or more"),
        pytest.param(10**400, "8 EiB or more", id="400 digits"),
        (0.25, "less than one byte"),
        ("-5%", "not a percentage"),
        ("nan%", "not a percentage"),
        ("lots", "can't be read"),
        ("", "can't be read"),
        ("1,5 GB", "can't be read"),
        ("2 GB 3", "can't be read"),
        (True, "is a bool"),
        ([1], "is a list"),
    ],
)
def test_a_bad_budget_is_refused_at_once(budget, cause):
    with pytest.raises((TypeError, ValueError), match=f'budget=.*{cause}.*"25%"'):
        jaxckpt.value_and_grad(loss, budget=budget)


def test_a_slice_that_holds_only_a_loop_is_described():
    def scanned(w, x):
        return jax.lax.scan(lambda total, w: (total + jnp.tanh(x @ w).sum(), None), 0.0, w)[0]

    plan = jaxckpt.plan(scanned, normal(0, 4, 8, 128), normal(1, 512, 8), budget="5%")
    assert "from test_errors.py" in plan.actions[0] and "slices of axis 0" in plan.actions[0]


def test_a_plan_needs_a_budget():
    with pytest.raises(TypeError, match="budget=None is a NoneType"):
        jaxckpt.plan(loss, *ARGS, budget=None)


@pytest.mark.slow
def test_a_budget_that_cant_be_kept_gives_a_minimum_that_can():
    with pytest.raises(
        jaxckpt.BudgetError, match=r'"1KiB".*f32\[.*test_errors.py:1[67].*Raise'
    ) as info:
        jaxckpt.plan(loss, *ARGS, budget="1KiB")
    minimum = pickle.loads(pickle.dumps(info.value)).minimum
    plan = jaxckpt.plan(loss, *ARGS, budget=minimum)
    assert memory(compiled_step(plan.apply(loss), *ARGS)) == plan.memory == minimum
    assert jaxckpt.plan(loss, *ARGS, budget="min").memory == minimum < plan.baseline_memory
    with pytest.raises(jaxckpt.BudgetError):
        jaxckpt.grad(loss, budget=minimum - 1)(*ARGS)


@pytest.mark.parametrize(
    "function, options, message",
    [
        (lambda w, x: x @ w, {}, r"scalar, not float32\[256, 256\].*mean"),
        (lambda w, x: (w.sum(), x), {}, "has_aux=True"),
        (lambda w, x: w.argmax(), {}, "floating-point scalar"),
        (lambda w, x: None, {}, "scalar, not None"),
        (loss, {"has_aux": True}, "must return a pair"),
        (loss, {"argnums": 2}, "argnums=2"),
        (loss, {"argnums": (0, 0)}, "none twice"),
        (loss, {"argnums": "w"}, "argnums='w'"),
        (loss, {"device": 3}, "device=3"),
        (3, {}, "must be a function"),
    ],
)
def test_a_bad_call_names_the_cause(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxckpt.plan(function, *ARGS, budget="50%", **options)


def test_a_parameter_with_no_gradient_is_named():
    with pytest.raises(TypeError, match=r"args\[0\]\['steps'\] is int32"):
        jaxckpt.grad(lambda p: p["w"], budget=100)({"w": 1.0, "steps": jnp.int32(1)})


def test_planning_and_failing_leave_the_arguments_alone():
    def logged(w, x, log):
        log.append(x.sum())
        return loss(w, x)

    log = []
    jaxckpt.plan(logged, *ARGS, log, budget="100%")
    with pytest.raises(jaxckpt.BudgetError):
        jaxckpt.grad(logged, budget=1)(*ARGS, log)
    assert log == []


@pytest.mark.parametrize(
    "function",
    [lambda w, x: 1.0, lambda w, x: x.sum(), lambda w, x: w[:0].sum(), lambda w, x: w.sum()],
)
def test_trivial_losses_have_a_minimum_too(function):
    actual = jaxckpt.value_and_grad(function, budget="min")(*ARGS)
    jax.tree.map(np.testing.assert_allclose, actual, jax.jit(jax.value_and_grad(function))(*ARGS))
