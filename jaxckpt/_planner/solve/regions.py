"""Proving that a stretch of nodes is independent along an axis.

The axis is followed from one value through each node's splits, and through loops. The proof fails
if a node has no such split, if a value is needed along two axes, or if a slice needs a sum over
all slices. That is what keeps batch statistics, contrastive losses and routing capacities whole.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.linearity import dependents, is_linear, relations
from jaxckpt._planner.ir.ops import SUM
from jaxckpt._planner.ir.schedule import Chunk, nodes_of
from jaxckpt._planner.ir.slicing import DEFERRED_ROUNDING, mapped_shards


@dataclasses.dataclass(frozen=True)
class Region:
    """A list of nodes, parted into a chunk of one unit a slice and what runs around it."""

    before: tuple[int, ...]
    inside: tuple[int, ...]
    after: tuple[int, ...]
    chunk: Chunk

    @property
    def body(self) -> tuple[int, ...]:
        """The nodes that a slice runs: those inside, less the additions that the chunk makes."""
        return tuple(nodes_of(self.chunk.steps))


class _Axes:
    """The axis of each sliced value, kept free of contradictions."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.of: dict[int, int] = {}
        self.whole: set[int] = set()
        self.sums: set[int] = set()

    def adopt(self, node: Node) -> list[int] | None:
        """Splits a node as its sliced values demand. Returns the newly sliced ones, or None."""
        touched = (*node.ins, *node.outs)
        for split in ops.splits(node, self.graph.values):
            wanted: dict[int, int | None] = {}
            pairs = list(zip(touched, (*split.ins, *split.outs), strict=True))
            if all(wanted.setdefault(v, a) == a and self._allows(v, a) for v, a in pairs):
                new = [v for v, a in wanted.items() if a not in (None, SUM) and v not in self.of]
                self.of.update((v, a) for v, a in pairs if a is not None and a != SUM)
                self.whole.update(v for v, a in pairs if a in (None, SUM))
                self.sums.update(v for v, a in pairs if a == SUM)
                return new
        return None

    def _allows(self, v: int, axis: int | None) -> bool:
        if v in self.of:
            return self.of[v] == axis
        if axis is None or axis == SUM:
            return True
        return v not in self.whole and axis not in self.graph.values[v].sharded

    def spread(self, links: list[Node], value: int, axis: int) -> bool:
        """Follows an axis through `links`."""
        touching = collections.defaultdict(list)
        for i, node in enumerate(links):
            for v in (*node.ins, *node.outs):
                touching[v].append(i)
        if not self._allows(value, axis):
            return False
        self.of[value] = axis
        queue, seen = [value], set()
        for v in queue:
            for i in touching[v]:
                if i not in seen:
                    seen.add(i)
                    if (new := self.adopt(links[i])) is None:
                        return False
                    queue += new
        return True

    def touches(self, node: Node) -> bool:
        return any(v in self.of for v in (*node.ins, *node.outs))


def between(graph: Graph, nodes: Sequence[int], core: Collection[int]) -> list[int]:
    """`core`, and the `nodes` on a path from one of its nodes to another."""
    below: set[int] = set()
    reached = []
    for n in nodes:
        if n in core or not below.isdisjoint(graph.nodes[n].ins):
            below.update(graph.nodes[n].outs)
            reached.append(n)
    above: set[int] = set()
    found = []
    for n in reversed(reached):
        if n in core or not above.isdisjoint(graph.nodes[n].outs):
            above.update(graph.nodes[n].ins)
            found.append(n)
    return found[::-1]


def prove(
    graph: Graph,
    nodes: Sequence[int],
    core: Sequence[int],
    start: tuple[int, int],
    *,
    keep: Collection[int],
    devices: int,
    floor: float,
    towers: bool = False,
) -> Region | None:
    """Tries to run `core` in slices.

    Args:
        graph: The graph.
        nodes: Nodes in order, each once.
        core: Those that must be inside, with no path out of them and back.
        start: A value of theirs, and its axis.
        keep: The values that are read after `nodes`.
        devices: The devices that the axis might be spread over.
        floor: A neighbour joins if it can, and shares a value of this many elements.
        towers: Whether parts of `core` that the axis doesn't reach are sliced too, along an axis
            of the same extent.
    """
    axes, links = _Axes(graph), list(relations(graph, core))
    if not axes.spread(links, *start):
        return None
    extent = graph.values[start[0]].shape[start[1]]
    for node in links if towers else ():
        if node.flops and not axes.touches(node) and node.outs[0] not in axes.whole:
            shape = graph.values[node.outs[0]].shape
            if shape[:1] == (extent,) and not axes.spread(links, node.outs[0], 0):
                return None
    for n in core:
        # What a loop's body reads whole stays whole, whichever neighbours join.
        for link in relations(graph, [n]) if graph.nodes[n].loop else ():
            axes.whole.update(v for v in (*link.ins, *link.outs) if v not in axes.of)
    parts = _part(graph, nodes, set(core), axes, floor)
    if parts is None:
        return None
    before, inside, after = parts
    read_outside = {*keep, *(v for n in after for v in graph.nodes[n].ins)}
    for n in reversed(before):
        node = graph.nodes[n]
        if read_outside.isdisjoint(node.outs) and _joins_above(graph, node, axes, floor):
            inside.add(n)
        else:
            read_outside.update(node.ins)
    before = [n for n in before if n not in inside]
    effects = [[n for n in order if graph.nodes[n].effectful] for order in (nodes, before + after)]
    stacks = [
        {x.residuals for n in side if (x := graph.nodes[n].loop)}
        for side in (inside, before + after)
    ]
    if effects[0] != effects[1] or stacks[0] & stacks[1]:
        return None
    steps = [n for n in nodes if n in inside]
    chunk = _chunk(graph, steps, axes, read_outside, devices)
    return Region(tuple(before), tuple(steps), tuple(after), chunk) if chunk.units > 1 else None


def _chunk(graph: Graph, steps: list[int], axes: _Axes, wanted: set[int], devices: int) -> Chunk:
    own = {v for node in relations(graph, steps) for v in (*node.ins, *node.outs)}
    sliced = tuple((v, axis) for v, axis in axes.of.items() if v in own)
    units = math.gcd(*(graph.values[v].shape[axis] for v, axis in sliced))
    units = math.gcd(units, *ops.pieces(relations(graph, steps), graph.values, axes.of))
    shards = math.lcm(math.gcd(units, devices), mapped_shards(graph, steps, axes.of))
    if not shards or units % shards:
        shards = units  # That leaves one unit, and so no region.
    producers = {v: graph.nodes[n] for n in steps for v in graph.nodes[n].outs}
    outputs = [v for v in producers if v in wanted]
    terms, queue = [], [(v, v) for v in outputs if v in axes.sums]
    for term, total in queue:
        # Each use of a tied weight adds its own part, so that none waits for the others.
        if producers[term].op == "add_any" and len(queue) < 4 * len(producers):
            queue += [(v, total) for v in producers[term].ins if v in axes.sums]
        else:
            terms.append((term, total))
    assembled = tuple(v for v in outputs if v not in axes.sums)
    needed = graph.needed(steps, (*assembled, *(term for term, _ in terms)))
    return Chunk(tuple(needed), sliced, shards, units // shards, 1, assembled, tuple(terms))


def _part(
    graph: Graph, nodes: Sequence[int], core: set[int], axes: _Axes, floor: float
) -> tuple[list[int], set[int], list[int]] | None:
    """Places each node before, inside or after the slices."""
    before, inside, after = [], set(), []
    made_inside: set[int] = set()
    made_after: set[int] = set()
    for n in nodes:
        node = graph.nodes[n]
        late = not made_after.isdisjoint(node.ins)
        summed = not axes.sums.isdisjoint(node.ins)
        if n in core and axes.touches(node):
            splits_well = (
                _loop_adds_up(graph, n, axes)
                if node.loop
                else not summed and axes.adopt(node) is not None
            )
            if late or node.effectful or not splits_well:
                return None
            joins = True
        elif made_inside.isdisjoint(node.ins) and not late:
            before.append(n)
            continue
        elif late or node.loop:
            joins = False
        elif summed:
            # Done to each term, it leaves a total that can be the step's own result.
            shrinks = graph.values[node.outs[0]].elements if node.outs else math.inf
            small = shrinks <= max(graph.values[v].elements for v in node.ins) and not node.flops
            joins = small and not axes.touches(node) and is_linear(graph, node, axes.sums)
            if joins:
                axes.sums.update(node.outs)
                axes.whole.update((*node.ins, *node.outs))
        else:
            shared = [v for v in node.ins if v in made_inside and v in axes.of]
            large = any(graph.values[v].elements >= floor for v in shared)
            joins = large and axes.adopt(node) is not None
        (made_inside if joins else made_after).update(node.outs)
        inside.add(n) if joins else after.append(n)
    # What comes after the core stays there if it can. Run early, it would be held all along.
    last = max((i for i, n in enumerate(nodes) if n in core), default=0)
    fixed = {*nodes[:last], *inside, *(n for n in before if graph.nodes[n].paired)}
    wanted = (v for n in fixed for v in graph.nodes[n].ins)
    early = fixed.union(graph.needed(before, wanted))
    late = {*after, *(n for n in before if n not in early)}
    return [n for n in before if n in early], inside, [n for n in nodes if n in late]


def _loop_adds_up(graph: Graph, n: int, axes: _Axes) -> bool:
    """Whether the terms of sums in a loop only ever meet linear nodes, such as an accumulator."""
    links = list(relations(graph, [n]))
    axes.sums |= dependents(links, axes.sums)
    return all(
        axes.sums.isdisjoint(node.ins)
        or (
            not axes.touches(node) and is_linear(graph, node, axes.sums, rounding=DEFERRED_ROUNDING)
        )
        for node in links
    )


def _joins_above(graph: Graph, node: Node, axes: _Axes, floor: float) -> bool:
    """Takes in a node that only the slices read, so that its result is never whole."""
    if node.loop or node.effectful or not any(v in axes.of or v in axes.whole for v in node.outs):
        return False
    if not any(v in axes.of for v in node.outs):
        cheap = node.op in ops.VIEWS or node.op == "convert_element_type"
        if cheap and not axes.touches(node):
            axes.whole.update(node.ins)
            return True
        return False
    large = any(graph.values[v].elements >= floor / 64 for v in node.outs)
    return large and axes.adopt(node) is not None
