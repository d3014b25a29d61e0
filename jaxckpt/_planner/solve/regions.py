"""Proving that some nodes are independent along an axis.

    u = cast(w)             before: every slice reads all of it
    h = tanh(x @ u)         inside, on a slice of the rows of `x`
    s = h.sum(0)            inside: each slice adds its part
    y = sqrt(s)             after: it needs the total

The axis is followed from one value through each node's splits, and through loops. The proof fails
if a node has no such split, if a value is needed along two axes, or if a slice needs a sum over
all slices. That is what keeps batch statistics, contrastive losses and routing capacities whole.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.linearity import dependents, is_linear, relations
from jaxckpt._planner.ir.ops import unsliced
from jaxckpt._planner.ir.schedule import Chunk, nodes_of
from jaxckpt._planner.ir.slicing import DEFERRED_ROUNDING, disagreement, mapped_shards
from jaxckpt._planner.solve import windows
from jaxckpt._planner.solve.axes import Axes, Refusal, made_outside

# The nodes before the slices, inside them and after them.
_Sides = tuple[list[int], set[int], list[int]]


def slice_size(units: int, count: float) -> int:
    """The units per slice for about `count` slices, or more."""
    return size_up_to(units, max(1, int(units / count)))


def size_up_to(units: int, most: int) -> int:
    """`most` units per slice or, as a shorter last slice is compiled apart, a divisor near it."""
    return next((size for size in range(most, most // 2, -1) if units % size == 0), most)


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

    def in_slices(self, count: float) -> Chunk:
        """Its chunk, in about `count` slices."""
        return dataclasses.replace(self.chunk, size=slice_size(self.chunk.units, count))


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
    graph: Graph, nodes: Sequence[int], core: Sequence[int], start: tuple[int, int], **options: Any
) -> Region | None:
    """`attempt`, for whoever has no use for the reason."""
    found = attempt(graph, nodes, core, start, **options)
    return found if isinstance(found, Region) else None


def attempt(
    graph: Graph,
    nodes: Sequence[int],
    core: Sequence[int],
    start: tuple[int, int],
    *,
    keep: Collection[int],
    devices: int,
    floor: float,
    towers: bool = False,
    tiled: bool = False,
) -> Region | Refusal:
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
        tiled: Whether the slices are tiles, which may overlap but can't hold a loop.
    """
    if not core:
        return Refusal(graph.nodes[graph.producers[start[0]]], "is not among the nodes", "")
    axes = _axes_of_core(graph, core, start, towers=towers, tiled=tiled)
    if isinstance(axes, Refusal):
        return axes
    parts = _part(graph, nodes, set(core), axes, floor)
    if isinstance(parts, Refusal):
        return parts
    before, inside, after = parts
    read_outside = {*keep, *(v for n in after for v in graph.nodes[n].ins)}
    for n in reversed(before):
        node = graph.nodes[n]
        if read_outside.isdisjoint(node.outs) and _joins_above(graph, node, axes, floor):
            inside.add(n)
        else:
            read_outside.update(node.ins)
    before = [n for n in before if n not in inside]
    if refusal := _misplaced(graph, nodes, inside, before + after):
        return refusal
    steps = [n for n in nodes if n in inside]
    chunk = _chunk(graph, steps, axes, read_outside, devices)
    if tiled:
        chunk = windows.tiled(graph, chunk)
    if chunk is None or chunk.units < 2:
        return _too_coarse(graph, steps or core, axes)
    if node := disagreement(graph, chunk):
        return Refusal(
            node, "keeps the examples in step, for a result that they share", unsliced.LOOP
        )
    return Region(tuple(before), tuple(steps), tuple(after), chunk)


def _axes_of_core(
    graph: Graph, core: Sequence[int], start: tuple[int, int], *, towers: bool, tiled: bool
) -> Axes | Refusal:
    """The axis of each sliced value of the `core`. `attempt` describes the arguments."""
    axes, links = Axes(graph, tiled=tiled), list(relations(graph, core))
    loops = [n for n in core if graph.nodes[n].loop]
    if tiled and loops:
        return Refusal(graph.nodes[loops[0]], "can't run on tiles that overlap", unsliced.LOOP)

    def blamed(refusal: Refusal) -> Refusal:
        """The link of a port is no operation of the user's, so a loop takes the blame."""
        return refusal if refusal.node.origin else refusal._replace(node=graph.nodes[loops[0]])

    axes.free = made_outside(links) - {start[0]} if tiled else set()
    if refusal := axes.spread(links, *start):
        return blamed(refusal)
    axes.settle()
    extent = graph.values[start[0]].shape[start[1]]
    for node in links:
        if towers and node.flops and not axes.touches(node) and node.outs[0] not in axes.whole:
            shape = graph.values[node.outs[0]].shape
            if shape[:1] == (extent,) and (refusal := axes.spread(links, node.outs[0], 0)):
                return blamed(refusal)
    # What a loop's body reads whole stays whole, whichever neighbours join.
    for link in relations(graph, loops):
        axes.whole.update(v for v in link.ends if v not in axes.of)
    return axes


def _misplaced(
    graph: Graph, nodes: Sequence[int], inside: Iterable[int], outside: Sequence[int]
) -> Refusal | None:
    """Refuses a division of `nodes` that reorders effects, or parts a loop from its transpose."""
    written, moved = ([n for n in order if graph.nodes[n].effectful] for order in (nodes, outside))
    if written != moved:
        return Refusal(graph.nodes[written[0]], *unsliced.EFFECT)
    sliced, whole = (
        {loop.residuals for n in side if (loop := graph.nodes[n].loop)}
        for side in (inside, outside)
    )
    if parted := sliced & whole:
        node = graph.nodes[graph.producers[min(parted)]]
        return Refusal(node, "has a derivative that can't run in the same slices", unsliced.LOOP)
    return None


def _too_coarse(graph: Graph, steps: Sequence[int], axes: Axes) -> Refusal:
    """Blames the node that reads farthest, or that leaves the axis with no common divisor."""
    touching = [node for node in relations(graph, steps) if node.origin and axes.touches(node)]
    touching = touching or [graph.nodes[steps[0]]]
    if axes.tiled:
        node = max(touching, key=lambda node: windows.distance(graph, node, axes.of))
        return Refusal(
            node, "reads so far that each tile would hold most of its array", unsliced.OVERLAP
        )

    def parts(node: Node) -> int:
        cut = (v for v in node.ends if v in axes.of)
        return math.gcd(*(graph.values[v].shape[axes.of[v]] for v in cut))

    return Refusal(min(touching, key=parts), "leaves the axis with no equal parts", unsliced.MIXES)


def _chunk(graph: Graph, steps: list[int], axes: Axes, wanted: set[int], devices: int) -> Chunk:
    own = {v for node in relations(graph, steps) for v in node.ends}
    sliced = tuple((v, int(axis)) for v, axis in axes.of.items() if v in own)
    units = math.gcd(*(graph.values[v].shape[axis] for v, axis in sliced))
    units = math.gcd(units, *ops.pieces(relations(graph, steps), graph.values, axes.of))
    devices = graph.spread.shards(sliced, devices)
    shards = math.lcm(math.gcd(units, devices), mapped_shards(graph, steps, axes.of))
    if not shards or units % shards:
        shards = units  # That leaves one unit, and so no region.
    producers = {v: graph.nodes[n] for n in steps for v in graph.nodes[n].outs}
    outputs = [v for v in producers if v in wanted]
    added = axes.sums - axes.extremes
    terms, queue = [], [(v, v) for v in outputs if v in added]
    for term, total in queue:
        # Each use of a tied weight adds its own part, so that none waits for the others.
        adds = producers[term].op == "add_any" and not producers[term].tiles
        if adds and len(queue) < 4 * len(producers):
            queue += [(v, total) for v in producers[term].ins if v in axes.sums]
        else:
            terms.append((term, total))
    assembled = tuple(v for v in outputs if v not in added)
    needed = graph.needed(steps, (*assembled, *(term for term, _ in terms)))
    return Chunk(tuple(needed), sliced, shards, units // shards, 1, assembled, tuple(terms))


def _part(
    graph: Graph, nodes: Sequence[int], core: set[int], axes: Axes, floor: float
) -> _Sides | Refusal:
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
                else not summed and axes.adopt(node, sliding=True) is not None
            )
            if late or node.effectful or not splits_well:
                return _refusal(graph, node, axes, made_after)
            joins = True
        elif made_inside.isdisjoint(node.ins) and not late:
            before.append(n)
            continue
        elif n in core and not (late or summed or node.effectful):
            joins = True  # It reads only what each slice has whole, such as a count of steps.
            axes.whole.update(node.ends)
        elif late or node.loop or not axes.extremes.isdisjoint(node.ins):
            joins = False
        elif summed:
            # Done to each term, it leaves a total that can be the step's own result.
            shrinks = graph.values[node.outs[0]].elements if node.outs else math.inf
            small = shrinks <= max(graph.values[v].elements for v in node.ins) and not node.flops
            joins = small and not axes.touches(node) and is_linear(graph, node, axes.sums)
            if joins:
                axes.sums.update(node.outs)
                axes.whole.update(node.ends)
        else:
            shared = [v for v in node.ins if v in made_inside and v in axes.of]
            large = any(graph.values[v].elements >= floor for v in shared)
            joins = large and axes.adopt(node) is not None
        if joins:
            made_inside.update(node.outs)
            inside.add(n)
        else:
            made_after.update(node.outs)
            after.append(n)
    return _as_late_as_can_be(graph, nodes, core, (before, inside, after))


def _as_late_as_can_be(graph: Graph, nodes: Sequence[int], core: set[int], parts: _Sides) -> _Sides:
    """What comes after the core stays there if it can. Run early, it would be held all along."""
    before, inside, after = parts
    last = max((i for i, n in enumerate(nodes) if n in core), default=0)
    fixed = {*nodes[:last], *inside, *(n for n in before if graph.nodes[n].paired)}
    wanted = (v for n in fixed for v in graph.nodes[n].ins)
    early = fixed.union(graph.needed(before, wanted))
    late = {*after, *(n for n in before if n not in early)}
    return [n for n in before if n in early], inside, [n for n in nodes if n in late]


def _refusal(graph: Graph, node: Node, axes: Axes, late: Collection[int]) -> Refusal:
    """Why a node of the core can't join. If it waits for a sum, that is what is blamed."""
    if node.effectful:
        return axes.refusal(node)
    queue = [v for v in node.ins if v in late or v in axes.sums]
    for v in queue:
        maker = graph.nodes[graph.producers[v]]
        if v in axes.sums and axes.touches(maker):
            return axes.waiting(node, maker)
        if axes.touches(maker):
            return axes.refusal(maker)
        queue += (u for u in maker.ins if (u in late or u in axes.sums) and u not in queue)
    if node.loop:
        return Refusal(node, "needs a sum over all the slices in each of its steps", unsliced.SUMS)
    return axes.refusal(node)


def _loop_adds_up(graph: Graph, n: int, axes: Axes) -> bool:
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


def _joins_above(graph: Graph, node: Node, axes: Axes, floor: float) -> bool:
    """Takes in a node that only the slices read, so that its result is never whole."""
    if node.loop or node.effectful or not any(v in axes.of or v in axes.whole for v in node.outs):
        return False
    if not any(v in axes.of for v in node.outs):
        cheap = node.op in ops.VIEWS or node.op == "convert_element_type"
        if cheap and not axes.touches(node):
            axes.whole.update(node.ins)
            return True
        return False
    # An operand that is larger than the thinnest slice of its neighbours would outweigh them.
    large = any(graph.values[v].elements >= floor / 64 for v in node.outs)
    return large and axes.adopt(node) is not None
