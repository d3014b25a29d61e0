"""An error in the planner's own code costs a plan or a description, and never reaches the user."""

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.analysis import explain
from jaxckpt._planner.driver import gradient as gradient_region
from jaxckpt._planner.driver.planning import forget
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.program import Program
from tests.planner.checks import assert_close, normal

ARGS = normal(0, 8, 128), normal(1, 512, 8)


def loss(w, x):
    return jnp.mean((jnp.tanh(x @ w) @ w.T) ** 2)


def of_a_gradient(limit):
    plan = jaxckpt.plan(loss, *ARGS, budget=limit)
    return plan, jax.jit(jax.grad(plan.apply(loss)))


def of_a_step(limit):
    step = jaxckpt.jit(jax.grad(loss), memory=limit)
    return step.plan(*ARGS), step


def broken(*args, **kwargs):
    return {}["a key"]


@pytest.fixture(params=[of_a_gradient, of_a_step])
def planned(request):
    forget()
    yield request.param
    forget()


def logged(caplog):
    """The warnings so far. They are taken out, as any that is left fails the test."""
    messages = caplog.messages
    caplog.clear()
    return " ".join(messages)


def test_a_plan_that_fails_is_dropped_for_the_next(planned, monkeypatch, caplog):
    real, first = PlannedStep._whole, []

    def whole(self, *inputs):
        first.append(self)
        return broken() if self is first[0] else real(self, *inputs)

    monkeypatch.setattr(PlannedStep, "_whole", whole)
    plan, gradient = planned("60%")
    assert "A plan was dropped: KeyError: 'a key'" in logged(caplog)
    assert plan.memory <= plan.budget < plan.baseline_memory
    assert_close(gradient(*ARGS), jax.grad(loss)(*ARGS))


@pytest.mark.parametrize("limit", ["60%", "min"])
@pytest.mark.parametrize(
    "stage",
    [
        [(Program, "graph", property(broken))],
        [(gradient_region, "all_candidates", broken)],
        [(PlannedStep, "_whole", broken)],
    ],
    ids=["front end", "solver", "emitter"],
)
def test_if_none_is_left_the_error_says_whose_fault_it_is(
    planned, stage, limit, monkeypatch, caplog
):
    for patch in stage:
        monkeypatch.setattr(*patch)
    with pytest.raises(RuntimeError, match=r"fault in jaxckpt.*report.*KeyError") as raised:
        planned(limit)
    assert isinstance(raised.value.__cause__, KeyError) and "dropped" in logged(caplog)
    plan, gradient = planned("100%")
    logged(caplog)
    assert plan.actions == ("runs the plain step",)
    assert_close(gradient(*ARGS), jax.grad(loss)(*ARGS))


def test_describing_stops_neither_a_plan_nor_a_refusal(planned, monkeypatch, caplog):
    for name in ("actions", "largest_values"):
        monkeypatch.setattr(explain, name, broken)
    plan, gradient = planned("60%")
    assert "can't be described" in logged(caplog) and "planned step" in str(plan)
    assert_close(gradient(*ARGS), jax.grad(loss)(*ARGS))
    with pytest.raises(jaxckpt.BudgetError, match="the least possible is"):
        planned(1)
    logged(caplog)
