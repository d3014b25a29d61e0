"""Whole steps whose large values can be cut, but not into independent examples.

    conv(conv(image)).sum()         tiles: each reads a margin of its neighbours' rows
    softmax(a @ b.T, axis=0)        passes: one for each column's sum, and one that divides by it

One large image runs in tiles, each a step of its own like a micro-batch. Pairs, edges and
statistics run in passes, with every value streamed that is over some share of the largest. Neither
depends on where the chain would cut the step, which may be in the middle of those values.
"""

import functools
from collections.abc import Iterator

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir import decisions, ops
from jaxckpt._planner.ir.check import keeps_ties
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.linearity import can_run_early
from jaxckpt._planner.ir.schedule import Schedule, reads, writes
from jaxckpt._planner.solve import streams
from jaxckpt._planner.solve.microbatches import Microbatches, one_pass
from jaxckpt._planner.solve.regions import between, prove
from jaxckpt._planner.solve.settings import Candidate, Settings


def in_tiles(graph: Graph, settings: Settings) -> Microbatches | None:
    """The whole step in tiles, if it reads only near what it writes."""
    step, nodes = graph.step, graph.step.nodes
    heavy = {n for n in nodes if graph.nodes[n].flops}
    starts = [v for n in step.forward if n in heavy for v in graph.nodes[n].outs]
    if not starts or any(graph.nodes[n].paired for n in nodes):
        return None
    start, core = max(starts, key=graph.sizes.__getitem__), between(graph, nodes, heavy)
    keep = set(step.results)
    options = {"keep": keep, "devices": settings.devices, "floor": 0, "tiled": True}
    regions = (
        prove(graph, nodes, core, (start, axis), **options)
        for axis, extent in enumerate(graph.values[start].shape)
        if extent >= tuning.ENOUGH_UNITS
    )
    whole = (r for r in regions if r and 2 * len(heavy.intersection(r.inside)) > len(heavy))
    region = max(
        whole, key=lambda r: (len(heavy.intersection(r.inside)), r.chunk.units), default=None
    )
    if region is None or not can_run_early(graph, (*region.before, *region.inside)):
        return None
    return Microbatches(graph, region, functools.partial(one_pass, graph, region), "tiles")


def in_passes(graph: Graph, settings: Settings) -> Iterator[Candidate]:
    """The whole step in passes, for each choice of what is streamed and how finely."""
    nodes = graph.step.nodes
    if len(nodes) > tuning.MOST_STREAM_NODES or any(graph.nodes[n].paired for n in nodes):
        return
    stored = {*graph.step.outputs, *graph.step.gradients, *graph.external}
    made = [v for n in nodes for v in graph.nodes[n].outs if v not in stored]
    computed = [v for v in made if graph.nodes[graph.producers[v]].op not in ops.VIEWS]
    center = max(computed, key=graph.sizes.__getitem__, default=None)
    if center is None or graph.sizes[center] < settings.smallest:
        return
    floors = (share * graph.values[center].elements for share in tuning.STREAMED_SHARES)
    choices = ([v for v in made if graph.values[v].elements >= floor] for floor in floors)
    for streamed in dict.fromkeys(
        streams.worth_streaming(graph, nodes, c, center) for c in choices
    ):
        backward, saved = _recomputing(graph, streamed)
        kept = (v for v in saved if graph.nodes[graph.producers[v]].op not in ops.VIEWS)
        if graph.working_size(kept) > graph.sizes[center]:
            continue  # That is for the chain, which can also drop what is saved.
        halves = _halves(graph, backward, saved, streamed, settings)
        if halves is None:
            return  # Streaming more would take more passes still.
        for count in tuning.STREAM_SLICES:
            schedule = Schedule(*(streams.steps_of(half, count) for half in halves))
            used = usage(graph, schedule.steps, settings.costs, keep=stored)
            yield Candidate(used.peak, used.cost, lambda schedule=schedule: schedule, "passes")


def _recomputing(graph: Graph, streamed: frozenset[int]) -> tuple[list[int], set[int]]:
    """The backward nodes, after those that make streamed values again, and what they need saved."""
    step, routing = graph.step, decisions.routing(graph)
    makers = (n for n in step.forward if not streamed.isdisjoint(graph.nodes[n].outs))
    again = [n for n in makers if not graph.nodes[n].effectful and n not in routing]
    backward = graph.needed((*again, *step.backward), step.gradients)
    return backward, writes(graph, step.forward) & set(reads(graph, backward, step.gradients))


def _halves(
    graph: Graph, backward: list[int], saved: set[int], streamed: frozenset[int], settings: Settings
) -> tuple[list[streams.PassOrNodes], list[streams.PassOrNodes]] | None:
    """The passes of each half. The backward one has more, and so is the first to fail."""
    step, keep = graph.step, saved.union(graph.step.outputs)
    back = streams.passes(graph, backward, step.gradients, streamed, settings.devices)
    forward = graph.needed(step.forward, keep)
    there = back and streams.passes(graph, forward, keep, streamed, settings.devices)
    if not there or not back or not keeps_ties(graph, streams.steps_of((*there, *back))):
        return None
    return there, back
