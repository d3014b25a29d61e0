"""Slices pass through joins along the batch, and reach the values that a scan's steps share."""

import jax
import pytest

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir.schedule import Chunk, Schedule, with_residuals
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import assert_close, compiled_step, run_schedule
from tests.planner.fuzz.pieces import invariants, joins
from tests.planner.fuzz.programs import WIDTH, program


def drawn(**pieces):
    """A loss with no aux, and its arguments: four examples of 24 tokens."""
    found = program(1, length=24, **pieces)
    params, tokens, key = found.args
    tokens = jax.numpy.resize(tokens, (4, 24))
    return lambda *args: found.loss(*args)[0], (params, tokens, key)


def graph_of(loss, *args):
    return prepare(loss, args, None, 0, False, None)[0].program.graph


def unchanged(x, *_):
    return x


def assert_right(graph, body, loss, args):
    schedule = Schedule(with_residuals(graph, body.forward), with_residuals(graph, body.backward))
    assert_close(run_schedule(graph, schedule, *args), compiled_step(loss, *args)(*args))


@pytest.mark.parametrize("head", joins.HEADS)
def test_the_batch_axis_passes_through_a_join(head):
    loss, args = drawn(layers=[unchanged], head=head)
    graph = graph_of(loss, *args)
    # The first of two passes over micro-batches leaves no logits whole.
    smallest = min(all_candidates(graph, Settings(thorough=False)), key=lambda each: each.memory)
    first = next(step for step in smallest.build().forward if isinstance(step, Chunk))
    assert max(graph.values[v].elements for v in first.outputs) < 4 * 24 * 4 * WIDTH


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "leaves_whole"),
    [
        (invariants.shared_gather, False),
        (invariants.shared_network_under_a_checkpoint, False),
        (invariants.edges_embedded_before_the_loop, False),
        (invariants.edges_shared_by_nested_loops, False),
        (invariants.edges_read_outside_the_loop_too, True),
        (invariants.edges_with_a_clipped_cotangent, True),
    ],
)
def test_edge_arrays_move_into_the_loop_that_shares_them(layer, leaves_whole):
    loss, args = drawn(layers=[layer], head=lambda x, w, _: (x**2).mean())
    graph = graph_of(loss, *args)
    (form,) = (form for form in graph.forms if form.name == "self-contained steps")
    nodes = (graph.nodes[n] for n in graph.descend((*form.step.forward, *form.step.backward)))
    crossing = (v for node in nodes if node.loop for v in (*node.ins, *node.outs))
    largest = max(graph.values[v].elements for v in crossing)
    assert (largest >= invariants.EDGES * 4 * WIDTH) == leaves_whole
    # The fuzzer compares values too, but under any form. A total moves in one of these.
    if layer in (
        invariants.edges_shared_by_nested_loops,
        invariants.edges_with_a_clipped_cotangent,
    ):
        assert_right(graph, form.step, loss, args)
