"""Running the parts of a node list that hold its largest values in slices.

    h = gelu(x @ up);  y = h @ down       the region around `h` runs on slices of its rows, so
                                          only `x` and `y` are whole

The largest value that needn't be whole is the center of a region, which takes in the large values
next to it. Each of its axes is tried, and the one that needs the least memory wins. If none has
slices enough, tiles are tried. If large values are still whole, so are several passes. What is left
before and after is divided in the same way. Only passes repeat a node, and the order is one that
the operands allow. A region costs a proof for each axis, linear in the list's length.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Chunk, Step, Steps, reads, writes
from jaxckpt._planner.ir.slicing import sliced
from jaxckpt._planner.solve.regions import Region, between, prove, slice_size
from jaxckpt._planner.solve.settings import Settings
from jaxckpt._planner.solve.streams import PassOrNodes, passes, steps_of, worth_streaming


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
        self._nodes, self._found, self._streamed = tuple(nodes), 0, frozenset[int]()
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
            if center in tried or self._found >= tuning.MOST_REGIONS:
                continue
            if parts := self._around(nodes, keep, center, tried):
                self._found += 1
                for i, part in enumerate(parts):
                    if isinstance(part, Region):
                        self._parts.append((part, graph.sizes[center]))
                    else:
                        later = (p if isinstance(p, list) else p.inside for p in parts[i + 1 :])
                        needed = reads(graph, itertools.chain(*later), keep)
                        self._divide(part, set(needed), tried)
                return
        self._parts.append(nodes)

    def _around(
        self, nodes: list[int], keep: set[int], center: int, tried: set[int]
    ) -> list[PassOrNodes] | None:
        """`nodes` with the region around a value that needs the least memory, or with passes."""
        graph, region, values = self._graph, None, {center}
        for share in tuning.REGION_SHARES:
            floor = share * graph.values[center].elements
            values, core = connected(graph, nodes, center, floor)
            found = self._along_each_axis(nodes, between(graph, nodes, core), center, keep, floor)
            if found:
                region = (
                    min(found, key=lambda r: self._score(r, nodes, keep)) if found[1:] else found[0]
                )
                break
        tried |= values
        single = region and [list(region.before), region, list(region.after)]
        ends = (*region.chunk.outputs, *region.chunk.reads(graph)) if region else ()
        own = writes(graph, nodes).difference(keep, graph.external)
        stored = max((graph.sizes[v] for v in ends if v in own), default=0)
        if region and stored < max(self._least, graph.sizes[center] / tuning.SLICE_LEVELS[0]):
            return single
        floor = tuning.STREAMED_SHARES[1] * graph.values[center].elements
        large = (v for v in connected(graph, nodes, center, floor)[0] if v in own)
        streamed = worth_streaming(
            graph, nodes, (v for v in large if graph.sizes[v] >= self._least), center
        )
        if streamed <= self._streamed:
            return single
        self._streamed |= streamed
        several = passes(graph, nodes, keep, streamed, self._settings.devices)
        if several and self._peak(several, keep) < tuning.WORTH_PASSES * self._peak(
            single or [nodes], keep
        ):
            tried |= streamed
            return several
        return single

    def _peak(self, parts: list[PassOrNodes], keep: set[int]) -> int:
        graph, steps = self._graph, steps_of(parts, tuning.TRIAL_SLICES)
        return usage(graph, steps, self._settings.costs, keep=keep).peak

    def _score(self, region: Region, nodes: list[int], keep: set[int]) -> tuple[float, float]:
        graph, chunk = self._graph, region.in_slices(tuning.TRIAL_SLICES)
        steps = (*region.before, chunk, *region.after)
        used = usage(graph, steps, self._settings.costs, held=reads(graph, nodes), keep=keep)
        # An axis that is used up at this count loses a tie, as it can be cut no finer.
        return used.timeline[len(region.before)] * (tuning.TIE if chunk.size == 1 else 1), used.cost

    def _along_each_axis(
        self, nodes: list[int], core: list[int], center: int, keep: set[int], floor: float
    ) -> list[Region]:
        graph, found = self._graph, dict[int, Region]()
        if any(graph.nodes[n].paired for n in core):
            return []
        proof = functools.partial(
            prove, graph, nodes, core, keep=keep, devices=self._settings.devices
        )
        for tiled in (False, True):
            for axis, extent in enumerate(graph.values[center].shape):
                if extent > 1 and axis not in found:
                    along = functools.partial(proof, (center, axis), tiled=tiled)
                    region = along(floor=floor)
                    if region and center not in region.chunk.outputs:
                        found[axis] = self._extended(region, along)
            if any(self._divides_well(region, center) for region in found.values()):
                break
        return list(found.values())

    def _extended(self, region: Region, along: Callable[..., Region | None]) -> Region:
        """A region, with its smaller neighbours too if they leave much less to be put together.

        The messages on a graph's edges are narrower than the hidden layer that makes them, but
        they need never be whole either, as all that follows is their sum at each node.
        """
        graph = self._graph

        def assembled(region: Region) -> int:
            return graph.working_size(region.chunk.assembled)

        read_later = {v for n in region.after for v in graph.nodes[n].ins}
        large = [
            graph.values[v].elements
            for v in read_later.intersection(region.chunk.assembled)
            if graph.sizes[v] >= self._least
        ]
        wider = along(floor=tuning.REGION_SHARES[0] * min(large)) if large else None
        return wider if wider and 2 * assembled(wider) < assembled(region) else region

    def _divides_well(self, region: Region, center: int) -> bool:
        """Whether a region has slices enough, and leaves nothing whole that tiles might not."""
        graph, chunk = self._graph, region.chunk
        ends = (v for v in (*chunk.outputs, *chunk.reads(graph)) if v in graph.producers)
        whole = max((graph.sizes[v] for v in ends if v not in graph.external), default=0)
        return min(chunk.units, graph.sizes[center] / max(whole, 1)) >= tuning.ENOUGH_UNITS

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


def connected(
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
            new = {v for v in graph.nodes[n].ends if v in touching} - values
            values |= new
            queue += new
    return values, core
