"""Running the whole step on one slice of the examples at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir.graph import Body, Graph
from jaxckpt._planner.ir.linearity import can_run_early
from jaxckpt._planner.ir.schedule import Chunk, Schedule, sliced
from jaxckpt._planner.solve.bodies import Candidate, SolvedBody
from jaxckpt._planner.solve.chunking import Settings, slice_size
from jaxckpt._planner.solve.regions import Region, between, prove

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def separable(graph: Graph, settings: Settings) -> Region | None:
    """The whole step as a region, if it is one."""
    nodes = (*graph.step.forward, *graph.step.backward)
    heavy = [n for n in nodes if graph.nodes[n].flops or graph.nodes[n].loop]
    region = widest_region(
        graph, nodes, heavy, (*graph.step.outputs, *graph.step.gradients), settings
    )
    return region if region and can_run_early(graph, (*region.before, *region.inside)) else None


def widest_region(
    graph: Graph,
    nodes: Sequence[int],
    heavy: Sequence[int],
    keep: Iterable[int],
    settings: Settings,
) -> Region | None:
    """The region of `nodes` that takes in most `heavy` ones, and then has the most slices."""
    forward = set(graph.step.forward)
    starts = [v for n in heavy if n in forward for v in graph.nodes[n].outs]
    if not starts:
        return None
    start, core = max(starts, key=graph.sizes.__getitem__), between(graph, nodes, set(heavy))
    options = {"keep": set(keep), "devices": settings.devices, "floor": 0, "towers": True}
    regions = (
        prove(graph, nodes, core, (start, axis), **options)
        for axis in range(len(graph.values[start].shape))
    )

    def merit(region: Region) -> tuple[float, int]:
        return round(
            len(set(heavy).intersection(region.inside)) / len(heavy), 1
        ), region.chunk.units

    return max(filter(None, regions), key=merit, default=None)


def one_pass(graph: Graph, region: Region, chunk: Chunk) -> Schedule:
    """The step around a chunk of a `separable` region."""
    # The loss may need the last sums, but the rest of the backward pass waits for the cotangent.
    backward = set(graph.step.backward)
    early, late = (tuple(n for n in region.after if (n in backward) == side) for side in (0, 1))
    return Schedule((*region.before, chunk, *early), late)


def microbatch_candidates(
    graph: Graph, region: Region, settings: Settings, around: Callable[[Chunk], Schedule]
) -> Iterator[Candidate]:
    """The candidates that slice `region`, in the schedule that `around` gives for its chunk."""

    def chunk_of(size: int, candidate: Candidate) -> Chunk:
        return dataclasses.replace(region.chunk, size=size, steps=sum(candidate.build(), ()))

    def build(size: int, candidate: Candidate) -> Schedule:
        return around(chunk_of(size, candidate))

    units = region.chunk.units
    sizes = sorted({slice_size(units, count) for count in _COUNTS}, reverse=True)
    for size in sizes:
        candidates = _within_slice(graph, region, size, settings, finest=size == sizes[-1])
        # One whole schedule tells what is around the slices.
        chunk = chunk_of(size, candidates[0])
        steps = sum(around(chunk), ())
        whole, alone = usage(graph, steps), usage(sliced(graph, chunk, size), chunk.steps)
        during = whole.timeline.pop([step is chunk for step in steps].index(True)) - alone.peak
        for candidate in candidates:
            cost = whole.cost + (candidate.cost - candidates[0].cost) * units / size
            memory = max(whole.peak, during + candidate.memory)
            yield Candidate(memory, cost, functools.partial(build, size, candidate))


def _within_slice(
    graph: Graph, region: Region, size: int, settings: Settings, *, finest: bool
) -> list[Candidate]:
    """The candidates of one slice. Finer slices cost no FLOPs, so only the finest recomputes."""
    one, forward = sliced(graph, region.chunk, size), set(graph.step.forward)
    if not finest and not any(graph.nodes[n].loop for n in region.body):
        used = usage(one, region.body)
        return [Candidate(used.peak, used.cost, lambda: Schedule(region.body, ()))]
    made = {v for n in region.body if n in forward for v in graph.nodes[n].outs}
    body = Body(
        tuple(n for n in region.body if n in forward),
        tuple(n for n in region.body if n not in forward),
        tuple(v for v in region.chunk.results if v in made),
        tuple(v for v in region.chunk.results if v not in made),
    )
    return SolvedBody(
        one, body, settings._replace(thorough=finest), cotangent_known=True
    ).candidates()
