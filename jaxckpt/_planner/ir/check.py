"""Checking that a schedule computes its graph.

The solver's schedules pass by construction, and tests check each one. The driver also checks any
that it compiles or loads, so that a fault in a solver or a file costs a plan and not a gradient.
"""

import collections
from collections.abc import Iterable, Sequence

from jaxckpt._planner.ir import decisions, ops, replicas, slicing
from jaxckpt._planner.ir.decisions import Copy
from jaxckpt._planner.ir.graph import LOOP_FORWARD, SCAN, Body, Graph, Node
from jaxckpt._planner.ir.linearity import is_linear
from jaxckpt._planner.ir.schedule import (
    Chunk,
    ScanPass,
    Schedule,
    Segment,
    Step,
    directives,
    ends,
    nodes_of,
    opened,
    reads,
    stacked,
)
from jaxckpt._planner.ir.tiles import Tiling

# For each value that exists: how it was computed, or None if it was given.
_Copies = dict[int, Copy | None]


class ScheduleError(Exception):
    """A schedule would not compute its graph."""


def check(graph: Graph, schedule: Schedule) -> None:
    """Raises a `ScheduleError` unless all of these hold.

    - Each value exists before it is read, and the results exist at the end.
    - Each effect runs once, in the order that one of the step's forms has.
    - A loop's segments cover its steps.
    - A slice cuts each node as its rule allows, and applies only linear nodes to its part of a sum.
    - A tile holds all that its nodes touch, and the tiles hold each term of a sum once.
    - No comparison sees two copies of one value, and none meets the count of another copy.
    """
    step, checker = graph.step, _Checker(graph, graph.nodes_of_all_forms)
    copies: _Copies = dict.fromkeys((*graph.inputs, *graph.literals, graph.cotangent))
    checker.run(schedule.forward, copies, step.outputs)
    checker.run(schedule.backward, copies, step.gradients)
    # A form that is built anew has its own copies of the effects.
    orders = [[n for n in form.nodes if graph.nodes[n].effectful] for form in graph.steps]
    outermost = set[int]().union(*orders)
    if [n for n in checker.effects if n in outermost] not in orders:
        raise ScheduleError("its effects don't run once each, in their order")


def keeps_ties(graph: Graph, steps: Sequence[Step]) -> bool:
    """Whether no comparison in `steps` sees two copies of a value that they compute."""
    try:
        _Checker(graph, nodes_of(steps)).run(steps, dict.fromkeys(reads(graph, steps)), ())
    except ScheduleError:
        return False
    return True


def _is_split(graph: Graph, node: Node, axes: dict[int, int]) -> bool:
    """Whether a node's rule allows its values to be cut along `axes`."""
    whole = None if ops.rule(node.op).steers else ops.SUM
    ins, outs = tuple(map(axes.get, node.ins)), tuple(axes.get(v, whole) for v in node.outs)
    return (ins, outs) in ops.splits(node, graph.values)


class _Checker:
    def __init__(self, graph: Graph, nodes: Iterable[int]) -> None:
        self.graph = graph
        self.effects: list[int] = []
        self._ties = collections.defaultdict(list)
        for tie in decisions.ties(graph, graph.descend(dict.fromkeys(nodes))):
            self._ties[tie.decision].append(tie)

    def _fail(self, n: int, problem: str) -> ScheduleError:
        node = self.graph.nodes[n]
        return ScheduleError(f"{node.op} at {self.graph.locate(node)} {problem}")

    def _require(self, values: Iterable[int], copies: _Copies) -> None:
        if missing := [v for v in values if v not in copies]:
            raise ScheduleError(f"it reads v{missing[0]}, which doesn't exist yet")

    def run(self, steps: Sequence[Step], copies: _Copies, results: Iterable[int]) -> None:
        for step in steps:
            self._require(ends(self.graph, step)[0], copies)
            match step := opened(self.graph, step):
                case int() if self.graph.nodes[step].paired:
                    raise self._fail(step, "is a loop with no segments")
                case int():
                    self._node(step, copies)
                case Chunk():
                    self._chunk(slicing.fitted(self.graph, step), copies)
                case ScanPass():
                    self._loop(step, copies)
                    self._node(step.node, copies)
        self._require(results, copies)

    def _node(self, n: int, copies: _Copies) -> None:
        node = self.graph.nodes[n]
        copy = Copy(n, {v: source for v in node.ins if (source := copies[v])})
        if any(decisions.is_mixed(self.graph, tie, copy) for tie in self._ties.get(n, ())):
            raise self._fail(n, "compares a saved value with a recomputed one")
        if node.effectful:
            self.effects.append(n)
        copies.update(dict.fromkeys(node.outs, copy))

    def _chunk(self, chunk: Chunk, copies: _Copies) -> None:
        graph, inner = self.graph, dict(copies)
        if chunk.replicas and not replicas.is_sound(graph, chunk):
            raise ScheduleError("its devices can't each add up their own slices")
        # One slice of one unit is the whole, as an inner chunk may be in a short last slice.
        if chunk.shards * chunk.units > 1:
            self._cuts(chunk)
        # Inner chunks cut what a slice has, which is less in a shorter last one.
        nested = any(isinstance(step, Chunk) for step in directives(chunk.steps))
        for size in {chunk.size, chunk.rest or chunk.size} if nested else [0]:
            self.graph = slicing.sliced(graph, chunk, size) if nested else graph
            self.run(chunk.steps, inner := dict(copies), chunk.results)
        self.graph = graph
        copies.update((v, inner[v]) for v in chunk.assembled)
        copies.update((total, inner[part]) for part, total in chunk.partial_sums)

    def _cuts(self, chunk: Chunk) -> None:
        graph, count = self.graph, chunk.shards * chunk.units
        parts, nodes, axes = slicing.parts(graph, chunk), set(chunk.nodes()), dict(chunk.axes)
        mapped = slicing.mapped_shards(graph, nodes, axes)
        if not mapped or chunk.shards % mapped:
            raise ScheduleError("its slices would move rows between the devices of a shard_map")
        if slicing.disagreement(graph, chunk):
            raise ScheduleError("its slices would each give their own count of a loop's steps")
        values, tiling = graph.values, Tiling(graph, chunk, 1) if chunk.windows else None
        divides = True
        if tiling:
            known = axes.keys() <= {v for v, *_ in chunk.windows} and chunk.shards == 1
            divides = known and all(tiling.covers(v) for v in chunk.assembled if v in axes)
        if not divides or any(values[a].shape != values[b].shape for a, b in chunk.partial_sums):
            raise ScheduleError("its slices don't make up the values that they are cut from")
        extremes = slicing.extremes(graph, chunk).keys()
        if parts.intersection(chunk.assembled) != extremes:
            raise ScheduleError("it takes one slice's part for the total")
        if tiling:
            self._overlaps(chunk)
        for n in graph.descend(nodes):
            node = graph.nodes[n]
            if not extremes.isdisjoint(node.ins):
                raise self._fail(n, "needs a maximum over all the tiles, and gets one tile's")
            rounding = () if n in nodes else slicing.DEFERRED_ROUNDING
            touched = not axes.keys().isdisjoint(node.ends)
            if node.effectful:
                raise self._fail(n, "has an effect, and would run once for each slice")
            if node.loop and not (tiling and touched):
                continue
            if not is_linear(graph, node, parts, rounding=rounding):
                raise self._fail(n, "is not linear, and is applied to each slice's part of a sum")
            if not touched:
                continue
            if not parts.isdisjoint(node.ins):
                raise self._fail(n, "needs a sum over all the slices, and gets one slice's part")
            if not (tiling.tile(n) if tiling else _is_split(graph, node, axes)):
                raise self._fail(n, "can't be sliced along this axis")
            if any(k % count for k in ops.pieces([node], values, axes)):
                raise self._fail(n, "would be sliced inside one of its blocks")

    def _overlaps(self, chunk: Chunk) -> None:
        """Where tiles overlap, the last one's copy is kept. It must be the same for both sides."""
        nodes, windows = set(chunk.nodes()), {v: tuple(window) for v, *window in chunk.windows}
        for tie in (tie for ties in self._ties.values() for tie in ties):
            if tie.decision not in nodes and not nodes.isdisjoint(tie.between):
                sides = tie.forks.union(*(self.graph.nodes[n].outs for n in tie.between))
                if len({windows[v] for v in sides.intersection(chunk.outputs, windows)}) > 1:
                    raise self._fail(tie.decision, "compares values from two tiles")

    def _loop(self, scan: ScanPass, copies: _Copies) -> None:
        node = self.graph.nodes[scan.node]
        assert node.loop is not None
        bodies = node.loop.bodies
        if node.loop.kind == SCAN:
            covers = sum(each.count * each.stride for each in scan.segments) == node.loop.length
            bodies *= len(scan.segments)
        else:
            covers = [each.inner for each in scan.segments] == [()] * len(bodies)
        if not covers:
            raise self._fail(scan.node, "has segments that don't cover its steps")
        for segment, body in zip(scan.segments, bodies, strict=True):
            if segment.inner and node.effectful and node.op == LOOP_FORWARD:
                raise self._fail(scan.node, "has an effect, and would run its steps again")
            self._segment(scan.node, body, segment, copies, again=False)

    def _segment(
        self, n: int, body: Body, segment: Segment, outer: _Copies, *, again: bool
    ) -> None:
        node, loop = self.graph.nodes[n], self.graph.loop(n)
        if node.op != LOOP_FORWARD and segment.inner:
            for inner in segment.inner:
                self._segment(n, body, inner, outer, again=True)
            return
        ports = node.half()[0]
        given = outer | dict.fromkeys(one for _, one in ports.xs)
        ahead = given | dict.fromkeys(carry.enter for carry in loop.forward.carries)
        leaving = [carry.leave for carry in loop.forward.carries]
        self.run(segment.forward, ahead, leaving if again else body.outputs)
        if node.op != LOOP_FORWARD:
            back = given | {v: ahead[v] for v in stacked(self.graph, n, segment)}
            back |= dict.fromkeys(carry.enter for carry in ports.carries)
            self.run(segment.backward or (), back, body.gradients)
