"""Each rule for tiles, and its transpose, against the whole step on random shapes."""

import dataclasses
import functools
import random

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.check import ScheduleError, check
from jaxckpt._planner.ir.schedule import Chunk, Schedule
from jaxckpt._planner.ir.slicing import sliced
from jaxckpt._planner.solve.chunking import Chunker
from jaxckpt._planner.solve.microbatches import one_pass
from jaxckpt._planner.solve.regions import Region, attempt, between
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._planner.store import planfile
from tests.planner.checks import assert_close, compiled_step, normal, run_schedule

WIDTH = 4


def conv(x, kernel, stride=1, padding="SAME", **options):
    layout = "NWC", "WIO", "NWC"
    return lax.conv_general_dilated(
        x[None], kernel, (stride,), padding, dimension_numbers=layout, **options
    )[0]


def pool(x, start, combine, width, stride, padding):
    return lax.reduce_window(x, start, combine, (width, 1), (stride, 1), padding)


def slices(x, kernel, r):
    a, b = r.randint(1, 3), r.randint(1, 3)
    y = x[a + b :] * x[a:-b] + x[: -a - b]
    return lax.slice_in_dim(y, r.randint(0, 2), None, r.randint(2, 3))


def pads(x, kernel, r):
    y = lax.pad(x, 0.5, [(r.randint(1, 3), -r.randint(1, 3), 0), (0, 0, 0)])
    return lax.pad(jnp.log(2 + y), 0.0, [(-r.randint(1, 3), r.randint(1, 3), 1), (0, 0, 0)])


def pieces(x, kernel, r):
    a, b, c = jnp.split(x, [r.randint(5, 20), 30])
    return jnp.concatenate([kernel[0], 1 / (2 + a), b[1:], 2 * c])


def rolls(x, kernel, r):
    y = jnp.roll(x, r.randint(1, 3), 0) * x - jnp.roll(x, -r.randint(1, 3), 0)
    return jnp.roll(y, r.randint(20, 40), 0)


def rings(x, kernel, r):
    y = conv(jnp.pad(x, ((1, 1), (0, 0)), mode="wrap"), kernel, 1, "VALID")
    return conv(jnp.roll(jnp.tanh(y), r.randint(1, 2), 0) * x, kernel)


def reshapes(x, kernel, r):
    y = x[1 : 1 + 2 * (len(x) // 2 - 1)].reshape(-1, 2, WIDTH)
    return jnp.repeat((y[1:, 0] * y[:-1, 1]), r.randint(2, 3), 0)[1:]


def strided_convolutions(x, kernel, r):
    y = jnp.tanh(conv(x, kernel, 1, "VALID", rhs_dilation=(r.randint(1, 2),)))
    return conv(y, kernel[: r.randint(1, 3)], r.randint(2, 3))


def transposed_convolutions(x, kernel, r):
    padding = [(r.randint(0, 3), r.randint(0, 3))]
    y = jnp.tanh(conv(x, kernel, 1, padding, lhs_dilation=(r.randint(2, 3),)))
    return conv(y, kernel[:, :1], 1, [(2, 0)], feature_group_count=WIDTH)


def pools(x, kernel, r):
    y = pool(x - 2, -jnp.inf, lax.max, 3, r.randint(1, 2), "SAME")
    y = pool(y + 4, jnp.inf, lax.min, 2, 1, "SAME")
    return pool(y, 0.0, lax.add, r.randint(2, 3), 1, "SAME") / 8


def groups(x, kernel, r):
    first = r.randint(5, 30)
    # One group is empty, and the last rows are in none.
    return lax.ragged_dot(x, kernel, jnp.array([first, 0, len(x) - first - 3]))


def scatters(x, kernel, r):
    rows = jnp.array([*r.sample(range(len(x)), 3), len(x) + 2])
    y = x.at[rows].add(kernel[0]).at[rows[:3]].subtract(kernel[1, :3])
    return y.at[rows[1:]].set(kernel[2, :3], unique_indices=True)


def picks(x, kernel, r):
    """The rows end in a sum. Those out of bounds are filled in, or are the nearest."""
    rows = jnp.array([*r.choices(range(len(x)), k=5), len(x) + 2])
    return x, x.at[rows].get(mode="fill", fill_value=3.0) + x.at[rows[::-1]].get(mode="clip")


def extremes(x, kernel, r):
    """They end in maxima and minima over all the tiles, which are not differentiated."""
    y, owners = lax.stop_gradient(x), jnp.array(r.choices(range(3), k=len(x)))
    segments = jax.ops.segment_max(y - 2, owners, 3) * jax.ops.segment_min(y + 2, owners, 3)
    return x[1:], segments + (y - 2).max(0) * (y + 2).min()


def offsets(x, kernel, r):
    y = jnp.zeros_like(x).at[2:].set(x[:-2]).at[:-1].add(x[1:] ** 2).at[1:].set(jnp.sin(x[:-1]))
    y = lax.dynamic_slice_in_dim(y, 1, len(x) - 3)
    return jnp.pad(y, ((1, r.randint(2, 3)), (0, 0)), mode="reflect")


CASES = [
    slices,
    pads,
    pieces,
    rolls,
    rings,
    reshapes,
    strided_convolutions,
    transposed_convolutions,
]
CASES += [pools, groups, scatters, picks, extremes, offsets]


@functools.cache
def tiled_step(case, seed=0):
    def loss(weights, x):
        y = case(jnp.tanh(x @ weights[0]), weights[1], random.Random(seed))
        y, picked = y if isinstance(y, tuple) else (y, jnp.zeros(()))
        return (2 + jnp.sin(y @ weights[0])).sum() + picked.sum()

    rows = random.Random(f"{case.__name__}{seed}").randint(70, 110)
    args = [normal(0, WIDTH, WIDTH), normal(1, 3, WIDTH, WIDTH) / 3], 9 * normal(2, rows, WIDTH)
    planning, target = prepare(loss, args, None, 0, False, None)
    graph = planning.program.graph
    nodes = (*graph.step.forward, *graph.step.backward)
    heavy = [n for n in nodes if graph.nodes[n].flops]
    ends = {picks: ("gather",), extremes: ("reduce_m", "scatter-m")}.get(case, ())
    gathers = [n for n in graph.step.forward if graph.nodes[n].op.startswith(ends)]
    region = attempt(
        graph,
        nodes,
        between(graph, nodes, {*heavy, *gathers}),
        (graph.nodes[heavy[0]].outs[0], 0),
        keep={*graph.step.outputs, *graph.step.gradients},
        devices=1,
        floor=0,
        tiled=True,
    )
    assert isinstance(region, Region), region
    assert set(heavy) <= set(region.inside)
    return loss, (*args, *target.constants.values()), graph, region


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_tiles_give_the_whole_steps_result(case, seed=0):
    loss, args, graph, region = tiled_step(case, seed)
    size = random.Random(f"{seed}{case.__name__}").choice([1, 3, 7])
    schedule = one_pass(graph, region, dataclasses.replace(region.chunk, size=size))
    assert region.chunk.cyclic == (case in (rolls, rings))
    expected = compiled_step(loss, *args[:2])(*args[:2])
    assert_close(run_schedule(graph, schedule, *args), expected)


def test_every_rule_for_tiles_is_tried():
    tried = set()
    for case in CASES:
        _, _, graph, region = tiled_step(case)
        for node in sliced(graph, region.chunk, 1).nodes:
            if any(tile.slide.params or tile.slide.placed for tile in node.tiles):
                tried.add(ops.rule(node.op).slides)
    assert tried == {rule.slides for rule in ops.RULES.values()} - {None}


def test_tiles_are_cut_again_along_another_axis():
    def loss(weights, x):
        y = jnp.pad(jnp.tanh(x @ weights[0]), ((1, 0), (0, 2), (0, 0)))
        return jnp.sin((y[1:, 2:] * y[:-1, 1:-1]) @ weights[1]).sum()

    args = [normal(0, 2, 16), normal(1, 16, 2)], normal(2, 37, 41, 2)
    graph = prepare(loss, args, None, 0, False, None)[0].program.graph
    nodes, keep = sum(graph.step[:2], ()), (*graph.step.outputs, *graph.step.gradients)
    chunker = Chunker(graph, nodes, keep, 0, Settings(smallest=0))
    steps = chunker.steps(chunker.largest / 200)
    outer = next(step for step in steps if isinstance(step, Chunk))
    assert outer.windows
    assert any(isinstance(step, Chunk) and step.windows for step in outer.steps)
    expected = compiled_step(loss, *args)(*args)
    assert_close(run_schedule(graph, Schedule(steps, ()), *args), expected)


def test_the_checker_finds_a_window_that_is_too_narrow():
    _, _, graph, region = tiled_step(strided_convolutions)
    chunk = dataclasses.replace(region.chunk, size=2)
    check(graph, one_pass(graph, region, chunk))
    i, (v, rate, low, high) = max(enumerate(chunk.windows), key=lambda w: w[1][3] - w[1][2])
    windows = (*chunk.windows[:i], (v, rate, low + 1, high), *chunk.windows[i + 1 :])
    for wrong in ({"windows": windows}, {"units": chunk.units - 2}):
        with pytest.raises(ScheduleError):
            check(graph, one_pass(graph, region, dataclasses.replace(chunk, **wrong)))


def test_tiles_are_saved_and_loaded(tmp_path):
    chunk = tiled_step(rolls)[3].chunk
    planfile.write(tmp_path / "plan", {"chunk": chunk})
    assert planfile.read(tmp_path / "plan") == {"chunk": chunk}


def test_an_inner_chunk_is_checked_as_its_slice_sees_it():
    """With one example in a slice, the rows of a flattened batch can be cut along the sequence."""

    def loss(w, x):
        return jax.nn.logsumexp((x @ w)[:, :-1].reshape(-1, 64), -1).mean()

    args = normal(0, 4, 64), normal(1, 2, 33, 4)
    graph = prepare(loss, args, None, 0, False, None)[0].program.graph
    nodes, keep = sum(graph.step[:2], ()), (*graph.step.outputs, *graph.step.gradients)
    chunker = Chunker(graph, nodes, keep, 0, Settings(smallest=0))
    steps = chunker.steps(chunker.largest / 16)
    outer = next(step for step in steps if isinstance(step, Chunk))
    assert any(isinstance(step, Chunk) for step in outer.steps)
    value, gradient = run_schedule(graph, Schedule(steps, ()), *args)
    assert_close((value, gradient), compiled_step(loss, *args)(*args))
    assert np.abs(gradient).max() > 0
