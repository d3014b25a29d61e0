"""Running the parts of a node list that hold its largest values in slices.

The largest value that needn't be whole is the center of a region, which takes in the large values
next to it. Each of its axes is tried, and the one that needs the least memory wins. What is left
before and after the region is divided in the same way. Each node stays in the list once, in an
order that its operands allow. A region costs a proof for each axis, linear in the list's length.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Chunk, Step, Steps, reads
from jaxckpt._planner.ir.slicing import sliced
from jaxckpt._planner.solve.regions import Region, between, prove
from jaxckpt._planner.solve.settings import Settings


def slice_size(units: int, count: float) -> int:
    """The units per slice for about `count` slices, or more.

    A size that divides the axis is preferred, as a shorter last slice is compiled separately.
    """
    most = max(1, int(units / count))
    return next((size for size in range(most, most // 2, -1) if units % size == 0), most)


class Chunker:
    """The regions of a loop-free node list, which `steps` slices as finely as it is asked to.

    Args:
        graph: The graph.
        nodes: Nodes in order, each once.
        keep: The values that are read after them.
        least: No region is sought around a value of fewer bytes.

    Attributes:
        largest: The bytes of the largest value that a region keeps from being whole, or 0.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[int],
        keep: Collection[int],
        least: int,
        settings: Settings,
        depth: int = 0,
    ) -> None:
        self._graph, self._settings, self._depth = graph, settings, depth
        self._least = max(least, settings.smallest) if settings.thorough else math.inf
        self._parts: list[list[int] | tuple[Region, int]] = []
        self._inner: dict[int, Chunker] = {}
        self._nodes = tuple(nodes)
        self._divide(list(nodes), set(keep), set())
        self.largest = max((p[1] for p in self._parts if isinstance(p, tuple)), default=0)

    def _is_stored(self, v: int) -> bool:
        """Whether a value takes memory. Only an accelerator's fusion is sure enough to say no."""
        return not self._settings.costs.fuses_reductions or v in self._stored

    @functools.cached_property
    def _stored(self) -> set[int]:
        return {b.value for b in usage(self._graph, self._nodes, self._settings.costs).buffers}

    def _divide(self, nodes: list[int], keep: set[int], tried: set[int]) -> None:
        graph = self._graph
        whole = keep | graph.external
        for n in reversed(nodes):
            if graph.nodes[n].op in ops.VIEWS and graph.nodes[n].outs[0] in whole:
                whole.add(graph.nodes[n].ins[0])
        centers = [
            v
            for n in nodes
            if graph.nodes[n].op not in ops.VIEWS and not graph.nodes[n].loop
            for v in graph.nodes[n].outs
            if v not in whole and graph.sizes[v] >= self._least and self._is_stored(v)
        ]
        for center in sorted(centers, key=lambda v: -graph.sizes[v]):
            if (
                center in tried
                or sum(isinstance(p, tuple) for p in self._parts) >= tuning.MOST_REGIONS
            ):
                continue
            if region := self._around(nodes, keep, center, tried):
                needed = reads(graph, (*region.inside, *region.after), keep)
                self._divide(list(region.before), set(needed), tried)
                self._parts.append((region, graph.sizes[center]))
                self._divide(list(region.after), keep, tried)
                return
        self._parts.append(nodes)

    def _around(
        self, nodes: list[int], keep: set[int], center: int, tried: set[int]
    ) -> Region | None:
        """The region around a value that needs the least memory, if it beats having none."""
        graph = self._graph
        held = reads(graph, nodes)

        def score(region: Region) -> tuple[float, float]:
            size = slice_size(region.chunk.units, tuning.TRIAL_SLICES)
            steps = (*region.before, dataclasses.replace(region.chunk, size=size), *region.after)
            used = usage(graph, steps, self._settings.costs, held=held, keep=keep)
            # An axis that is used up at this count loses a tie, as it can be cut no finer.
            return used.timeline[len(region.before)] * (tuning.TIE if size == 1 else 1), used.cost

        for share in tuning.REGION_SHARES:
            floor = share * graph.values[center].elements
            values, core = _connected(graph, nodes, center, floor)
            found = list(
                self._along_each_axis(nodes, between(graph, nodes, core), center, keep, floor)
            )
            if found:
                tried |= values
                return min(found, key=score) if len(found) > 1 else found[0]
        tried |= values
        return None

    def _along_each_axis(
        self, nodes: list[int], core: list[int], center: int, keep: set[int], floor: float
    ) -> Iterator[Region]:
        graph, devices = self._graph, self._settings.devices
        if not any(graph.nodes[n].paired for n in core):
            for axis, extent in enumerate(graph.values[center].shape):
                if extent > 1:
                    start = center, axis
                    region = prove(
                        graph, nodes, core, start, keep=keep, devices=devices, floor=floor
                    )
                    if region and center not in region.chunk.outputs:
                        yield region

    def steps(self, limit: float) -> Steps:
        """The nodes, sliced so that each region's largest value has at most `limit` bytes."""
        steps: list[Step] = []
        limit = max(limit, self._settings.smallest / tuning.SLICE_LEVELS[0])
        small = tuning.NEARLY_SMALL * limit
        if self.largest <= small:
            return self._nodes
        for i, part in enumerate(self._parts):
            if isinstance(part, list):
                steps += part
            elif part[1] <= small:
                steps += part[0].inside
            else:
                steps.append(self._chunk(i, *part, limit))
        return tuple(steps)

    def _chunk(self, index: int, region: Region, largest: int, limit: float) -> Chunk:
        chunk, count = region.chunk, largest / limit
        if count < 2 * chunk.units or self._depth:
            return dataclasses.replace(chunk, size=slice_size(chunk.units, count))
        # This axis is used up, so each slice is divided along another.
        if index not in self._inner:
            one = sliced(self._graph, chunk, 1)
            least = largest // chunk.units // 2
            self._inner[index] = Chunker(one, region.body, chunk.results, least, self._settings, 1)
        return dataclasses.replace(chunk, steps=self._inner[index].steps(limit))


def _connected(
    graph: Graph, nodes: Sequence[int], center: int, floor: float
) -> tuple[set[int], set[int]]:
    """The values of `floor` elements that `nodes` compute next to `center`, and their nodes."""
    touching: dict[int, list[int]] = {}
    for n in nodes:
        node = graph.nodes[n]
        for v in node.ins:
            if v in touching:
                touching[v].append(n)
        touching.update((v, [n]) for v in node.outs if graph.values[v].elements >= floor)
    queue, values, core = [center], {center}, set()
    for value in queue:
        for n in touching[value]:
            core.add(n)
            new = {v for v in (*graph.nodes[n].ins, *graph.nodes[n].outs) if v in touching} - values
            values |= new
            queue += new
    return values, core
