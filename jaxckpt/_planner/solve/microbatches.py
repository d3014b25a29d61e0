"""Running the whole step on one slice of the examples at a time.

    for rows in slices:
        loss += f(w, x[rows]);  gradient += grad(f)(w, x[rows])

The axis of the examples is not given. Each axis of the largest product is followed through the
step, and the one that takes in most of its work wins. A slice is then solved as a step of its own.
Its backward half runs before the loss is returned, on a cotangent of 1.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import slice_peak, usage
from jaxckpt._planner.ir.graph import Body, Graph
from jaxckpt._planner.ir.linearity import can_run_early
from jaxckpt._planner.ir.schedule import Chunk, Schedule, with_residuals
from jaxckpt._planner.ir.slicing import sliced
from jaxckpt._planner.solve.bodies import solved
from jaxckpt._planner.solve.chunking import slice_size
from jaxckpt._planner.solve.regions import Region, between, prove
from jaxckpt._planner.solve.settings import Candidate, Settings


def separable(graph: Graph, settings: Settings) -> Region | None:
    """The whole step as a region, if it is one."""
    nodes = graph.step.nodes
    heavy = [n for n in nodes if graph.nodes[n].flops or graph.nodes[n].paired]
    region = widest_region(graph, nodes, heavy, graph.step.results, settings)
    return region if region and can_run_early(graph, (*region.before, *region.inside)) else None


def widest_region(
    graph: Graph,
    nodes: Sequence[int],
    heavy: Sequence[int],
    keep: Iterable[int],
    settings: Settings,
) -> Region | None:
    """The region of `nodes` that takes in most `heavy` ones, and then is the best to slice."""
    forward = set(graph.step.forward)
    # A `shard_map` or a `cond` may give nothing but the loss, so its products count too.
    ahead = [n for n in heavy if n in forward]
    inner = (n for n in graph.descend(ahead) if graph.nodes[n].flops)
    starts = [v for n in (*ahead, *inner) for v in graph.nodes[n].outs]
    if not starts:
        return None
    start, core = max(starts, key=graph.sizes.__getitem__), between(graph, nodes, set(heavy))
    options = {"keep": set(keep), "devices": settings.devices, "floor": 0, "towers": True}
    regions = (
        prove(graph, nodes, core, (start, axis), **options)
        for axis in range(len(graph.values[start].shape))
    )

    def merit(region: Region) -> tuple[float, bool, int]:
        share = len(set(heavy).intersection(region.inside)) / len(heavy)
        # Slices of a last layer's features are many, but leave all that it computes whole.
        whole = max((graph.working_size([v]) for v in region.chunk.assembled), default=0)
        return round(share, 1), whole < graph.sizes[start], region.chunk.units

    return max(filter(None, regions), key=merit, default=None)


def one_pass(graph: Graph, region: Region, chunk: Chunk) -> Schedule:
    """The step around a chunk of a `separable` region."""
    # The loss may need the last sums, but the rest of the backward pass waits for the cotangent.
    backward = set(graph.step.backward)
    early = [n for n in region.after if n not in backward]
    late = [n for n in region.after if n in backward]
    steps = functools.partial(with_residuals, graph)
    return Schedule((*steps(region.before), chunk, *steps(early)), steps(late))


class Microbatches:
    """The candidates that slice `region`, in the schedule that `around` gives for its chunk.

    Attributes:
        sizes: The sizes of slice that are tried, from the largest to the smallest.
    """

    def __init__(
        self, graph: Graph, region: Region, around: Callable[[Chunk], Schedule], scheme: str
    ) -> None:
        self._graph, self.region, self._around, self._scheme = graph, region, around, scheme
        sizes = {slice_size(region.chunk.units, count) for count in tuning.MICROBATCHES}
        self.sizes = sorted(sizes, reverse=True)

    def candidates(self, size: int, settings: Settings) -> list[Candidate]:
        """Those with slices of `size` units, from the cheapest to the smallest."""
        graph, costs = self._graph, settings.costs
        bare = dataclasses.replace(self.region.chunk, size=size)
        one = sliced(graph, bare, size)
        inner = solved(one, self._body, settings, cotangent_known=True)

        def chunk_of(candidate: Candidate) -> Chunk:
            return dataclasses.replace(bare, steps=candidate.build().steps)

        # One whole schedule tells what is around the slices.
        chunk = chunk_of(inner[0])
        steps = self._around(chunk).steps
        whole, alone = usage(graph, steps, costs), slice_peak(graph, chunk, costs)
        during = whole.timeline.pop([step is chunk for step in steps].index(True)) - alone
        return [
            Candidate(
                max(whole.peak, during + candidate.memory),
                whole.cost + (candidate.cost - inner[0].cost) * chunk.units / size,
                lambda candidate=candidate: self._around(chunk_of(candidate)),
                f"{chunk.count} {self._scheme}",
            )
            for candidate in inner
        ]

    @functools.cached_property
    def _body(self) -> Body:
        """One slice, as a step of its own."""
        graph, nodes, results = self._graph, self.region.body, self.region.chunk.results
        forward = set(graph.step.forward)
        made = {v for n in nodes if n in forward for v in graph.nodes[n].outs}
        return Body(
            tuple(n for n in nodes if n in forward),
            tuple(n for n in nodes if n not in forward),
            tuple(v for v in results if v in made),
            tuple(v for v in results if v not in made),
        )
