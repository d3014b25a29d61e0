"""Loops whose rows travel as they would on a card, run on a CPU against the plain step."""

import functools
import random

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._step.emit import iterations, step
from jaxckpt._step.flow import pipeline
from jaxckpt._step.flow.flatten import flatten
from jaxckpt._step.flow.ir import RowScan
from jaxckpt._step.flow.timetable import FETCH, STORE, Job, Timetable
from tests.step.fuzz.compare import check


def test_a_fetch_is_hidden_by_the_work_before_its_use():
    fetches = [Job(FETCH, 3, 0, 2), Job(FETCH, 3, 0, 1)]
    found = Timetable(fetches, [0, 4, 8], ())
    assert (found.seconds, list(found.starts)) == (8, [1, 0])
    assert Timetable([Job(FETCH, 3, 0, 0)], [0, 4, 8], ()).seconds == 11


def test_a_store_starts_only_at_a_point_and_no_fetch_spans_one():
    jobs = [Job(FETCH, 3, 0, 1), Job(FETCH, 3, 0, 2), Job(STORE, 2, 1, 2)]
    assert Timetable(jobs, [0, 4, 8], ()).seconds == 10
    found = Timetable(jobs, [0, 4, 8], {1})
    assert (found.seconds, list(found.starts.items())) == (8, [(0, 0), (2, 1), (1, 1)])


def test_a_stack_is_not_read_while_it_is_written():
    jobs = [Job(STORE, 5, 0, 3), Job(FETCH, 3, 0, 3, after=(0,))]
    found = Timetable(jobs, [0, 4, 8, 12], ())
    assert (found.seconds, found.starts) == (12, {0: 0, 1: 2})


def segments(weights, moments, x, cuts, reverse):
    """Loops that each update some rows of two stacks in place, and stack their inputs."""
    kept = jnp.zeros((len(weights), *x.shape))

    def layer(state, _):
        i, weights, moments, kept, x = state
        w, m = (lax.dynamic_slice_in_dim(stack, i, 1) for stack in (weights, moments))
        y = jnp.tanh(jnp.tanh(x @ w[0]) @ w[0].T)
        m = 0.5 * m + (x.T @ y)[None]
        rows = zip((weights, moments, kept), (w - 0.01 * m, m, x[None]), strict=True)
        stacks = (lax.dynamic_update_slice_in_dim(stack, row, i, 0) for stack, row in rows)
        return (i - 1 if reverse else i + 1, *stacks, y), None

    for first, length in cuts:
        state = first, weights, moments, kept, x
        (_, weights, moments, kept, x), _ = lax.scan(layer, state, length=length)
    return weights, moments, kept, x


@pytest.mark.parametrize("seed", range(6))
def test_any_way_for_rows_to_travel_gives_the_same_result(seed, monkeypatch):
    """Rows before and after a loop's own must come through its shifted transfers unharmed."""
    rng, reverse, light = random.Random(seed), seed % 2 == 1, seed >= 4
    cuts = [(10, 3), (7, 2), (4, 5)] if reverse else [(0, 2), (2, 5), (8, 3)]
    function = functools.partial(segments, cuts=cuts, reverse=reverse)
    shapes = (11, 4, 4), (11, 4, 4), (3, 4)
    args = [np.random.default_rng(seed).normal(size=shape).astype("float32") for shape in shapes]

    def any_plan(self, rows):
        ways = {row: rng.choice([pipeline.OWN, pipeline.SHIFTED, pipeline.DOUBLED]) for row in rows}
        return pipeline._Ways(ways, frozenset(rng.sample(range(1, self._end), 2)))

    monkeypatch.setattr(pipeline._Iteration, "_improved", any_plan)
    monkeypatch.setattr(pipeline, "is_light", lambda *_: light)
    flow = flatten(jax.make_jaxpr(function)(*args), shapes, 1)
    loops = [unit for unit in flow.units if isinstance(unit, RowScan)]
    assert [(len(loop.reads), len(loop.writes)) for loop in loops] == [(2, 3)] * 3
    hosted = {v for loop in loops for write in loop.writes for v in (write.base, write.out)}

    def streamed(*inputs):
        env = flow.graph.literals | dict(zip(flow.inputs, inputs, strict=True))
        for unit in flow.units:
            streams = hosted if unit in loops else ()
            env.update((v, iterations.offload(env[v])) for v in unit.ins if v in streams)
            step.run_unit(flow, unit, env, iterations.Streaming(streams, REFERENCE["h100"], True))
        return [iterations.fetch(env[v]) for v in flow.outputs]

    for ours, theirs in zip(jax.jit(streamed)(*args), jax.jit(function)(*args), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 102))
def test_random_steps_as_a_card_runs_them(seed):
    check(seed, on_a_card=True)
