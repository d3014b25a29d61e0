import sys

import jax
import pytest
from jax import numpy as jnp
from matplotlib.figure import Figure

import jaxckpt
from jaxckpt import report
from jaxckpt._base.sizes import format_size

ARGS = jax.ShapeDtypeStruct((4, 32, 32), jnp.float32), jax.ShapeDtypeStruct((256, 32), jnp.float32)


def loss(weights, x, wrap=lambda f: f):
    return jax.lax.scan(wrap(lambda x, w: (jnp.sin(jnp.sin(x @ w)), None)), x, weights)[0].mean()


def by_hand(weights, x):
    return loss(weights, x, jax.checkpoint)


def compiled_memory(loss):
    step = jax.jit(jax.value_and_grad(loss)).lower(*ARGS).compile()
    return step.memory_analysis().temp_size_in_bytes


@pytest.fixture(scope="module")
def frontier():
    return jaxckpt.frontier(loss, *ARGS, points=2)


@pytest.mark.slow
def test_the_stock_policies_are_measured(frontier):
    nothing, dots, _ = frontier.alternatives
    policy = jax.checkpoint_policies.dots_saveable
    assert dots.memory == compiled_memory(jax.checkpoint(loss, policy=policy))
    assert (nothing.extra_flops, dots.extra_flops) == (pytest.approx(1 / 3), 0)


def test_compare():
    (other,) = jaxckpt.frontier(loss, *ARGS, points=2, compare={"mine": by_hand}).alternatives
    assert other == ("mine", compiled_memory(by_hand), pytest.approx(1 / 3))
    with pytest.raises(TypeError, match="dict from labels"):
        jaxckpt.frontier(loss, *ARGS, compare=[by_hand])


def test_tables_hold_the_figures(frontier):
    for shown, points in (
        (frontier, (*frontier, *frontier.alternatives)),
        (frontier[0], frontier[:1]),
    ):
        for text in (str(shown), shown._repr_html_()):
            assert all(format_size(point.memory) in text for point in points)


def test_frontier_plot(frontier):
    ax = frontier.plot(ax=Figure().subplots())
    plans, *others = ax.get_lines()
    assert "KiB" in ax.get_xlabel()
    assert list(plans.get_xdata()) == [plan.memory / 1024 for plan in frontier]
    assert [(line.get_label(), *line.get_xydata()[0]) for line in others] == [
        (other.label, other.memory / 1024, 1000 * seconds)
        for other, seconds in zip(frontier.alternatives, frontier.alternative_seconds, strict=True)
    ]


def test_timeline_plot(frontier):
    before, after = report(loss, *ARGS), report(loss, *ARGS, plan=frontier[0])
    lines = before.plot(after, ax=Figure().subplots()).get_lines()
    assert [line.get_ydata()[0] * 1024 for line in lines[1::2]] == [before.memory, after.memory]
    assert max(lines[2].get_ydata()) < max(lines[0].get_ydata()) / 2
    ends = [line.get_xdata()[-1] for line in lines[::2]]
    assert ends[1] / ends[0] == pytest.approx(after.seconds / before.seconds)
    with pytest.raises(TypeError, match="plan=plan"):
        before.plot(frontier[0])


def test_plots_name_their_extra(frontier, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        frontier.plot()
