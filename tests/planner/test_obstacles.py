"""A refusal, a report and the least plan each name what is in the way, by the user's own line."""

import inspect

import jax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.analysis.obstacles import obstacles
from jaxckpt._planner.api.plans import prepare
from tests.planner.checks import normal

ARGS = [normal(0, 8, 64), normal(1, 64, 8)], normal(2, 512, 8)


def statistics(h):
    return h - h.mean(0)


def spectrum(h):
    return jnp.fft.ifft2(jnp.fft.fft2(h) ** 2).real


def running(h):
    return jnp.cumsum(h, 0)


def foreign(h):
    return h * jax.ffi.ffi_call("unknown", h)(lax.stop_gradient(h))


def far_apart(h):
    return h * jnp.roll(h, 170, 0) * jnp.roll(h, 340, 0)


def in_a_loop(h):
    return lax.scan(lambda h, _: (jnp.tanh(h @ h.T @ h), None), h, length=2)[0]


def with_layers(*layers):
    def loss(weights, x):
        h = jnp.tanh(x @ weights[0])
        for layer in layers:
            h = layer(h)
        return jnp.mean((jax.nn.standardize(h) @ weights[1]) ** 2)

    return loss


def line_of(layer):
    return f"test_obstacles.py:{inspect.getsourcelines(layer)[1] + 1}"


def lines_for(loss, *args):
    graph = prepare(loss, args, None, 0, False, None)[0].program.graph
    return obstacles(graph, None, least=False)


@pytest.mark.parametrize(
    ("layer", "operation", "reason", "fix"),
    [
        (statistics, "reduce_sum", "adds up all the slices", "layer norm"),
        (spectrum, "fft", "mixes the elements along axis 0 of", "jax.vmap"),
        (running, "cumsum", "mixes the elements along axis 0 of f32[512,64]", "jax.vmap"),
        (foreign, "ffi_call", "has no slicing rule", "jaxckpt.sliceable"),
        (far_apart, "", "each tile would hold most", "smaller receptive field or shift"),
        (in_a_loop, "dot_general", "needs all of", "its own group"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_an_obstacle_has_its_operation_line_reason_and_fix(layer, operation, reason, fix):
    (line,) = lines_for(with_layers(layer), *ARGS)
    assert f"{operation} at {line_of(layer)} " in line
    assert reason in line
    assert fix in line


def test_each_of_several_obstacles_has_a_line():
    first, second = lines_for(with_layers(foreign, spectrum), *ARGS)
    assert line_of(foreign) in first
    assert line_of(spectrum) in second


def test_what_can_be_sliced_has_none():
    assert lines_for(with_layers(jnp.sin), *ARGS) == ()
    assert lines_for(with_layers(lambda h: h[1:] * h[:-1]), *ARGS) == ()


@pytest.mark.slow
def test_the_error_the_plan_and_the_report_say_the_same(tmp_path):
    loss, cause = with_layers(spectrum), f"fft at {line_of(spectrum)} mixes the elements"
    with pytest.raises(jaxckpt.BudgetError, match="the least possible is") as refused:
        jaxckpt.plan(loss, *ARGS, budget=1000)
    (line,) = (line for line in str(refused.value).splitlines() if cause in line)
    assert "[512,64] stays whole" in line

    plan = jaxckpt.plan(loss, *ARGS, budget="min")
    assert plan.obstacles[0].startswith("mostly")
    assert cause in plan.obstacles[1]
    assert f"fft at {line_of(spectrum)}" in str(plan)
    plan.save(tmp_path / "plan.json")
    assert jaxckpt.Plan.load(tmp_path / "plan.json").obstacles == plan.obstacles
    assert jaxckpt.plan(loss, *ARGS, budget="100%").obstacles == ()

    report = jaxckpt.report(loss, *ARGS)
    assert cause in report.obstacles[0]
    assert "In the way of slicing" in str(report)
