"""What a step does with a gradient that is made a layer at a time."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.driver.fronts import Fronts
from jaxckpt._planner.ir.check import ScheduleError
from jaxckpt._step.driver.variants import ORDERED, TABLES, Choice
from jaxckpt._step.flow.arrange import arrange
from jaxckpt._step.flow.check import Check
from jaxckpt._step.flow.flatten import flatten
from jaxckpt._step.flow.ir import RowRange, RowScan, nodes_in
from tests.step import steps

W = np.random.default_rng(0).standard_normal((8, 16, 16), np.float32) / 8
X = np.ones((2, 16), np.float32)
gradient = jax.grad(lambda w, x: lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, w)[0].sum())


def planned(function, args, mode=ORDERED):
    """A step's results with its update inside the backward pass, and those of `jax.jit`."""
    variants = steps.variants_of(function, args, donate_argnums=0)
    schedules = Fronts(variants.gradients).whole_batch[0].schedules
    layout = variants.layout(schedules, mode)
    assert layout.early
    hosted = layout.placer(True).everything().hosted if mode == TABLES else ()
    expected = jax.jit(function)(*args)
    return steps.as_step(variants, Choice(schedules, mode, hosted, True))(*args), expected


def flow_of(function, *args):
    return flatten(jax.make_jaxpr(function)(*args), [x.shape for x in args], 1)


def test_rows_are_gathered_from_a_loop_that_runs_backwards():
    def step(w, x):
        g, rows = gradient(w, x), jnp.array([0, 4, 7, 9, -12])
        norms = (g * g).sum((1, 2))
        filled = norms.at[rows].get(mode="fill", fill_value=2.0)
        return w - g, filled, norms.at[rows].get(mode="clip"), g[rows[:3], rows[:3]]

    steps.assert_same(*planned(step, (W, X)))


def test_results_are_weakly_typed_just_where_they_were():
    step = lambda w, x: (w - gradient(w, x).astype(jnp.float32), w * 0.5)  # noqa: E731
    found, expected = planned(step, (jnp.full(W.shape, 0.01), X), TABLES)
    assert [x.weak_type for x in found] == [x.weak_type for x in expected] == [False, True]


@pytest.mark.parametrize(
    ("place", "rows"),
    [
        (lambda i: 3 - i, [RowRange(0, 3, -1, 1)]),
        (lambda i: i + (i < 9).astype(int) - (i < 0).astype(int), [RowRange(0, 1, 1, 1)]),
        (lambda i: (i < 2).astype(int) - (i < 1).astype(int), []),
        (lambda i: i + (i - 9).astype(bool).astype(int), [RowRange(0, 1, 1, 1)]),
        (lambda i: i * 2**30 * 4 + i, [RowRange(0, 0, 1, 1)]),
    ],
    ids=["backwards", "comparisons", "uneven", "a negative number is true", "wrapping"],
)
def test_indices_are_computed_as_xla_computes_them(place, rows):
    walk = lambda w: lax.fori_loop(0, 4, lambda i, total: total + w[place(i)], 0 * w[0])  # noqa: E731
    (loop,) = (unit for unit in flow_of(walk, W).units if isinstance(unit, RowScan))
    assert [read.rows for read in loop.reads] == rows


@pytest.mark.parametrize(("branch", "stays"), [(jnp.sin, False), (jnp.linalg.cholesky, True)])
def test_only_harmless_branches_run_whatever_the_condition(branch, stays):
    flow = flow_of(lambda w: lax.cond(w.sum() > 0, branch, lambda w: w, w), W)
    assert any(node.op == "cond" for unit in flow.units for node in nodes_in(unit)) == stays


def leave_out_a_slice(flow, first, last):
    first.length -= 1


def write_a_slice_twice(flow, first, last):
    last.writes[0] = last.writes[0]._replace(rows=first.writes[0].rows)


def read_a_replaced_slice(flow, first, last):
    last.reads[0] = last.reads[0]._replace(rows=first.writes[0].rows)


def give_out_half(flow, first, last):
    flow.outputs = (first.writes[0].out,)


def swap_the_loops(flow, first, last):
    swapped = {id(first): last, id(last): first}
    flow.units = [swapped.get(id(unit), unit) for unit in flow.units]


def drop_the_effect(flow, first, last):
    flow.units = [unit for unit in flow.units if not any(n.effectful for n in nodes_in(unit))]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (leave_out_a_slice, "before all of its slices are written"),
        (write_a_slice_twice, "twice"),
        (read_a_replaced_slice, "has been replaced"),
        (give_out_half, "before all of its slices are written"),
        (swap_the_loops, "doesn't exist yet"),
        (drop_the_effect, "effects"),
    ],
)
def test_an_update_that_is_arranged_wrongly_is_refused(spoil, cause):
    def update(w):
        jax.debug.print("updating")
        return w * 0.5

    flow = flow_of(update, np.ones((1031, 4), np.float32))
    check = Check(flow)
    arrange(flow, {flow.outputs[0]: flow.inputs[0]}, streamed=True)
    check()
    spoil(flow, *(unit for unit in flow.units if isinstance(unit, RowScan)))
    with pytest.raises(ScheduleError, match=cause):
        check()
