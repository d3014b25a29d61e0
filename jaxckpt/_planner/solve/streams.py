"""Running nodes in several passes over slices, so that their large values are never stored.

One pass is not enough where a slice needs what all the slices give: a softmax down the columns of a
matrix that is cut into rows, or over the edges of each node of a graph. The *streamed* values are
then computed again in each pass that needs them, and only the small values are kept in between.

    e = exp(x @ w)        streamed: both passes make it again, a slice of rows at a time
    total = e.sum(0)      a sink, in the first pass
    y = (e / total) @ v   a sink that needs all of `total`, and so is in the second

A *sink* reads a streamed value and gives a stored one. Each pass starts from the first sink that is
left, tries each axis, and takes in every later sink that can run along it without waiting for a
sum. A comparison is streamed along with the maximum that it looks for, so that it sees one copy.
If no axis will do for a sink, what it reads is stored after all. A pass costs a walk and a proof
for each axis, each linear in the nodes.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import decisions, ops
from jaxckpt._planner.ir.check import keeps_ties
from jaxckpt._planner.ir.following import agreeing, cut_values
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Step, Steps, reads, writes
from jaxckpt._planner.solve.axes import Axes, made_outside
from jaxckpt._planner.solve.regions import Region, between, prove

# Nodes that run whole, or a pass.
PassOrNodes = list[int] | Region


def worth_streaming(
    graph: Graph, nodes: Iterable[int], large: Iterable[int], center: int
) -> frozenset[int]:
    """The `large` values about as long or as large as `center`, as a graph's nodes are not.

    With them go the values on the way from one of them to a comparison with itself.
    """
    least = max(graph.values[center].shape, default=1) / 2
    most = tuning.STREAMED_SHARES[0] * graph.values[center].elements
    types = ((v, graph.values[v]) for v in large)
    found = {v for v, x in types if max(x.shape, default=0) > least or x.elements >= most}
    for tie in decisions.ties(graph, nodes):
        if not found.isdisjoint(tie.forks):
            found.update(v for n in tie.between for v in graph.nodes[n].outs)
    return frozenset(found)


def passes(
    graph: Graph, nodes: Sequence[int], keep: Collection[int], streamed: Iterable[int], devices: int
) -> list[PassOrNodes] | None:
    """`nodes` as passes and what runs between them, or None if that takes too many.

    Args:
        graph: The graph.
        nodes: Nodes in order, each once.
        keep: The values that are read after them.
        streamed: The values that shouldn't be stored.
        devices: The devices that an axis might be spread over.
    """
    streams = _Streams(graph, nodes, set(keep), set(streamed), devices)
    parts: list[PassOrNodes] = []
    most = tuning.MOST_STREAM_REPEATS * len(streams.makers)
    for _ in range(tuning.MOST_STREAM_PASSES):
        if not streams.sinks():
            parts.append([n for n in nodes if n in streams.pending])
            return parts if keeps_ties(graph, steps_of(parts)) else None
        if region := streams.advance():
            parts += [list(region.before), region]
            most -= len(streams.makers.intersection(region.inside))
        if most < 0:
            break
    return None


def steps_of(parts: Iterable[PassOrNodes], count: float = math.inf) -> Steps:
    """The steps of `parts`, with about `count` slices in each pass."""
    steps: list[Step] = []
    for part in parts:
        steps += part if isinstance(part, list) else [part.in_slices(count)]
    return tuple(steps)


class _Streams:
    """What is left to run.

    Attributes:
        makers: The nodes that compute streamed values. Each runs in any pass that needs it.
        pending: The nodes that have yet to give their stored values.
    """

    def __init__(
        self, graph: Graph, nodes: Sequence[int], keep: set[int], streamed: set[int], devices: int
    ) -> None:
        self._graph, self._nodes, self._keep, self._devices = graph, nodes, keep, devices
        once, self._streamed = decisions.routing(graph), set[int]()
        for n in nodes:
            node = graph.nodes[n]
            if not (node.loop or node.effectful or n in once):
                self._streamed.update(v for v in node.outs if v in streamed and v not in keep)
        self.makers = {n for n in nodes if not self._streamed.isdisjoint(graph.nodes[n].outs)}
        self._read = keep.union(*(graph.nodes[n].ins for n in nodes))
        self.pending = {n for n in nodes if n not in self.makers or self._stored(n)}

    def _stored(self, n: int) -> list[int]:
        return [v for v in self._graph.nodes[n].outs if v not in self._streamed and v in self._read]

    def sinks(self) -> list[int]:
        graph, streamed = self._graph, self._streamed
        return [
            n
            for n in self._nodes
            if n in self.pending
            and (n in self.makers or not streamed.isdisjoint(graph.nodes[n].ins))
        ]

    def _cone(self, sinks: Iterable[int]) -> set[int]:
        """`sinks`, and the makers of all the streamed values that they need."""
        graph, queue = self._graph, list(sinks)
        found = set(queue)
        for n in queue:
            new = {graph.producers[v] for v in graph.nodes[n].ins if v in self._streamed} - found
            found |= new
            queue += new
        return found

    def advance(self) -> Region | None:
        """The next pass, or None if a value had to be stored instead."""
        graph, sinks = self._graph, self.sinks()
        first = graph.nodes[sinks[0]]
        own = [v for v in (*first.ins, *first.outs) if v in self._streamed]
        center = max(own, key=lambda v: graph.values[v].elements)
        found = list(self._candidates(sinks, center))
        if not found:
            self._streamed.difference_update(own)
            self.pending.update(graph.producers[v] for v in own)
            self.makers = {n for n in self.makers if self._streamed & set(graph.nodes[n].outs)}
            return None

        def merit(region: Region) -> tuple[bool, int, int]:
            whole = writes(graph, region.inside).difference(dict(region.chunk.axes))
            units = min(region.chunk.units, tuning.SLICE_LEVELS[-1])
            done = len(self.pending.intersection(region.inside))
            return self._streamed.isdisjoint(whole), units, done

        region = max(found, key=merit)
        self.pending.difference_update(region.before, region.inside)
        return region

    def _candidates(self, sinks: list[int], center: int) -> Iterator[Region]:
        for axis, extent in enumerate(self._graph.values[center].shape):
            group = self._group(sinks, (center, axis)) if extent > 1 else []
            if group[:1] == sinks[:1]:
                tries = ((each, tiled) for each in (group, group[:1]) for tiled in (False, True))
                regions = (self._pass(sinks, each, (center, axis), tiled) for each, tiled in tries)
                if region := next(filter(None, regions), None):
                    yield region

    def _group(self, sinks: list[int], start: tuple[int, int]) -> list[int]:
        """The sinks that look as if they can share a pass along an axis. `_pass` proves it."""
        graph, cone = self._graph, self._cone(sinks)
        streamed = self._streamed_axes(cone, start)
        # Only the values that the pass makes have to agree. It can cut the others as it likes.
        cut, late, group = dict[int, int](), set[int](), []
        for n in (n for n in self._nodes if n in cone or n in self.pending):
            node = graph.nodes[n]
            unreached = any(v in self._streamed and v not in streamed for v in node.outs)
            if unreached or not late.isdisjoint(node.ins):
                late.update(node.outs)
            elif n in cone or not cut.keys().isdisjoint(node.ins):
                sliced = self._sliced_results(node, cut, streamed)
                if sliced is not None and n in cone and n in self.pending:
                    group.append(n)
                cut.update(sliced or {})
                # A sum is known only after the pass, and so is all that a node left out gives.
                late.update(v for v in node.outs if v not in cut)
        return group

    def _streamed_axes(self, cone: set[int], start: tuple[int, int]) -> dict[int, int]:
        """The axis of each streamed value that a pass along `start` reaches."""
        links = [self._graph.nodes[n] for n in self._nodes if n in cone and n in self.makers]
        axes = Axes(self._graph, tiled=True)
        axes.free = made_outside(links) - self._streamed
        axes.spread_round_refusals(links, *start)
        return {v: axis for v, axis in axes.of.items() if v in self._streamed}

    def _sliced_results(
        self, node: Node, cut: Mapping[int, int], streamed: Mapping[int, int]
    ) -> dict[int, int] | None:
        """The axes of a node's sliced results, or None if it can't run on the `cut` operands."""
        values = self._graph.values
        wanted = {v: cut[v] for v in node.ins if v in cut}
        wanted |= {v: streamed[v] for v in node.outs if v in streamed}
        split = agreeing(node, (*ops.splits(node, values), *ops.slides(node, values)), wanted)
        if split is None:
            return None
        return {v: axis for v, axis in cut_values(node, split) if v in node.outs}

    def _pass(
        self, sinks: list[int], group: list[int], start: tuple[int, int], tiled: bool
    ) -> Region | None:
        graph, cone = self._graph, self._cone(group)
        waiting, nodes, later = set(sinks) - cone, [], []
        unmade: set[int] = set()
        for n in (n for n in self._nodes if n in cone or n in self.pending):
            node = graph.nodes[n]
            # Effects keep their order, and a streamed value may stand for one that is unmade.
            blocked = n in waiting or not unmade.isdisjoint(node.ins) or (later and node.effectful)
            if blocked and n in cone:
                return None
            if blocked:
                later.append(n)
                unmade.update(node.outs)
            else:
                nodes.append(n)
        needed = self._cone(later)
        keep = self._keep.union(reads(graph, (n for n in self._nodes if n in needed)))
        # A later pass may run such a node again, and must not be left to store its other results.
        keep.update(v for n in cone & self.pending for v in self._stored(n) if n in self.makers)
        keep -= self._streamed
        floor = graph.values[start[0]].elements * tuning.STREAMED_SHARES[-1]
        options = {"keep": keep, "devices": self._devices, "floor": floor, "tiled": tiled}
        region = prove(graph, nodes, between(graph, nodes, cone), start, **options)
        if region is None or not cone.issubset(region.inside):
            return None
        return region if self._streamed.isdisjoint(region.chunk.outputs) else None
