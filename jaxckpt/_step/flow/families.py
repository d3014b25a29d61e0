"""Proving that an update works on one slice of its state at a time, whatever the optimizer.

A family starts from an axis of a large argument, and takes in every node that the planner's split
rules can follow from there. Its values are then computed slice by slice, and only these exist
whole: the step's results, sums over the axis, and what a node outside the family reads.

A sum that comes back into a family, as a global norm does, divides it into stages. Each stage is
one `Pass`, which computes again what it needs of the stages before it.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.ir.ops import SUM, Split
from jaxckpt._step.flow.ir import Flow, Pass, Unit, is_barrier, is_heavy, operands
from jaxckpt._step.flow.slicing import cuts_of


@dataclasses.dataclass(eq=False)
class _Family:
    units: int


@dataclasses.dataclass(frozen=True)
class _Member:
    node: Node
    cut: Split
    family: _Family
    position: int

    def axis(self, v: int) -> int | None:
        return self.cut.outs[self.node.outs.index(v)]


def find_passes(
    flow: Flow, seeds: Sequence[int], reuses: Mapping[int, int], tables: Collection[int]
) -> tuple[list[Unit], list[Unit]]:
    """Divides a flow into the units that keep their order, and those that may run at any time.

    Args:
        flow: The flow.
        seeds: The values from which families start.
        reuses: For some results, the donated argument whose buffer it takes.
        tables: The inputs that even the gradient's own nodes use in slices.
    """
    movable = _movable(flow) | _on_tables(flow, tables)
    members = _grow(flow, movable, seeds)
    makers = {v: member for member in members.values() for v in member.node.outs}
    fixed: list[Unit] = []
    free: list[Unit] = []
    level: dict[int, int] = collections.defaultdict(int)
    needed: dict[int, None] = {}
    floor = 0
    for i, unit in enumerate(flow.units):
        member, ins, stage = members.get(i), operands(unit), 0
        for v, axis in zip(ins, member.cut.ins if member else [None] * len(ins), strict=True):
            crosses = v in makers and not _is_linked(makers[v], v, axis, member)
            stage = max(stage, level[v] + crosses)
            needed.update([(v, None)] if crosses else [])
        if not member and i in movable and not any(map(flow.is_large, (*ins, *unit.outs))):
            free.append(unit)
        elif not member:
            # What keeps its order can't be needed by a stage that an earlier unit waits for.
            stage = floor = max(stage, floor)
            fixed.append(unit)
        level.update(dict.fromkeys(unit.outs, stage))
    for member in members.values():
        # A product is too dear to compute again in a later stage.
        later = (v for v in member.node.ins if v in makers and makers[v].node.flops)
        needed.update((v, None) for v in later if level[v] < level[member.node.outs[0]])

    families = collections.defaultdict(dict)
    for v in (*needed, *(v for v in flow.outputs if v in makers)):
        families[makers[v].family][v] = level[v]
    for family, stages in families.items():
        free += _stages(family, stages, makers, reuses, needed)
    return fixed, free


def _is_linked(maker: _Member, v: int, axis: int | None, reader: _Member | None) -> bool:
    """Whether a reader needs just the slice of a value that its maker computes at that moment."""
    return reader is not None and reader.family is maker.family and maker.axis(v) == axis


def _movable(flow: Flow) -> set[int]:
    """The positions of the nodes that are not bound by a gradient's schedule."""
    found, feeds = set(), set()
    for i, unit in reversed(list(enumerate(flow.units))):
        planned = not flow.planned.isdisjoint(unit.outs)
        upstream = not feeds.isdisjoint(unit.outs)
        if upstream or (planned and is_heavy(unit) and not _is_sum(flow, unit)):
            feeds.update(operands(unit))
        if isinstance(unit, Node) and not unit.effectful and not is_barrier(unit):
            heavy = is_heavy(unit) and not _is_sum(flow, unit)
            if planned + upstream + heavy < 2:
                found.add(i)
    return found


def _on_tables(flow: Flow, tables: Collection[int]) -> set[int]:
    """The positions of the nodes that read or make a table, its gradient or its transpose."""
    shapes = {shape for v in tables for shape in (flow.values[v].shape, flow.values[v].shape[::-1])}
    return {
        i
        for i, unit in enumerate(flow.units)
        if isinstance(unit, Node) and not unit.effectful and not is_barrier(unit)
        if any(flow.values[v].shape in shapes for v in (*unit.ins, *unit.outs))
    }


def _is_sum(flow: Flow, unit: Unit) -> bool:
    """Whether a unit is a product of two vectors, as in a norm."""
    is_dot = isinstance(unit, Node) and unit.op == "dot_general"
    return is_dot and not flow.values[unit.outs[0]].shape


def _grow(flow: Flow, movable: Collection[int], seeds: Iterable[int]) -> dict[int, _Member]:
    """The nodes of all families, by position."""
    nodes = {i: unit for i in sorted(movable) if isinstance(unit := flow.units[i], Node)}
    makers = {v: i for i, node in nodes.items() for v in node.outs}
    readers = collections.defaultdict(list)
    for i, node in nodes.items():
        for v in node.ins:
            readers[v].append(i)
    members: dict[int, _Member] = {}
    for seed in seeds:
        value = flow.values[seed]
        free = (d for d, extent in enumerate(value.shape) if extent > 1 and d not in value.sharded)
        if (first := next(free, None)) is None:
            continue
        axes = {seed: first}
        family, queue = _Family(value.shape[axes[seed]]), [seed]
        for v in queue:
            # Small values are followed forwards only: they are cheap to have whole beforehand.
            behind = [makers[v]] if v in makers and flow.is_large(v) else []
            for i in (i for i in (*behind, *readers[v]) if i not in members):
                if cut := _matching(flow, nodes[i], v, axes, family.units):
                    members[i] = _Member(nodes[i], cut, family, i)
                    ends = zip(nodes[i].ins + nodes[i].outs, cut.ins + cut.outs, strict=True)
                    for u, axis in ends:
                        followed = u in nodes[i].outs or flow.is_large(u)
                        if followed and u not in axes and axis is not None and axis != SUM:
                            axes[u] = axis
                            queue.append(u)
    return members


def _matching(flow: Flow, node: Node, v: int, axes: Mapping[int, int], units: int) -> Split | None:
    """A way to slice a node that agrees with the axes so far."""
    for cut in cuts_of(flow, node):
        ends = list(zip(node.ins + node.outs, cut.ins + cut.outs, strict=True))
        sliced = [(u, d) for u, d in ends if d is not None and d != SUM]
        divides = all(flow.values[u].shape[d] % units == 0 for u, d in sliced)
        if divides and (v, axes[v]) in sliced and all(axes.get(u, d) == d for u, d in ends):
            return cut
    return None


def _stages(
    family: _Family,
    stages: dict[int, int],
    makers: Mapping[int, _Member],
    reuses: Mapping[int, int],
    needed: Collection[int],
) -> list[Pass]:
    """The passes of a family, given the stage of each value that it keeps.

    Those in `needed` are read by other units, and so can't be put off.
    """

    def one(stage: int) -> Pass:
        outs = [v for v, when in stages.items() if when == stage]
        cone, queue = {}, list(outs)
        for v in queue:
            if (member := makers[v]).position not in cone:
                cone[member.position] = member.node, member.cut
                for u, axis in zip(member.node.ins, member.cut.ins, strict=True):
                    linked = u in makers and _is_linked(makers[u], u, axis, member)
                    queue += [u] if linked and stages.get(u, stage) >= stage else []
        taken = {v: reuses[v] for v in outs if v in reuses}
        return Pass([cone[i] for i in sorted(cone)], family.units, tuple(outs), taken)

    while True:
        passes = {stage: one(stage) for stage in sorted(set(stages.values()))}
        last = {v: stage for stage, work in passes.items() for v in work.ins}
        # A result can't take the place of an argument that a later stage still reads.
        early = [
            v for v in stages if v not in needed and last.get(reuses.get(v, -1), 0) > stages[v]
        ]
        if not early:
            return list(passes.values())
        stages.update((v, last[reuses[v]]) for v in early)
