"""Proving that an update works on one slice of its state at a time, whatever the optimizer.

An *update group* starts from an axis of a large argument, and takes in every node that the split
rules can follow from there. Its values are then computed slice by slice, and only these exist
whole: the step's results, sums over the axis, and what a node outside the group reads.

A sum that comes back into a group divides it into stages. Each stage is one `UpdatePass`, which
computes again what it needs of the stages before it. Along axis 0 of `w`:

    scaled = g / batch                      in both stages, and never whole
    norm = sqrt((scaled * scaled).sum())    stage 0 gives the sum, and `sqrt` runs between them
    new = w - scaled / norm                 stage 1

So does a running total, such as `(g1 + g2) + g3`. Computing its first sum again would keep all the
gradients until the last is known, so that sum is kept instead, in the buffer of `g1`.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence

from jaxckpt._planner.ir.following import follow
from jaxckpt._planner.ir.graph import Node, by_value
from jaxckpt._planner.ir.ops import Split
from jaxckpt._step.flow.control import CONTROL
from jaxckpt._step.flow.cuts import cuts_of
from jaxckpt._step.flow.ir import (
    Flow,
    RowScan,
    Unit,
    UpdatePass,
    is_barrier,
    is_heavy,
    nodes_in,
    operands,
)


@dataclasses.dataclass(eq=False)
class _UpdateGroup:
    """Nodes that share slices. Each sliced axis divides into `units` equal parts."""

    units: int


@dataclasses.dataclass(frozen=True)
class _GroupMember:
    node: Node
    cut: Split
    group: _UpdateGroup
    position: int

    @property
    def operands(self) -> list[tuple[int, int | None]]:
        return list(zip(self.node.ins, self.cut.ins, strict=True))

    def hands_on(self, v: int, axis: int | None, reader: "_GroupMember | None") -> bool:
        """Whether a reader needs just the slice of a result that is computed at that moment."""
        own = self.cut.outs[self.node.outs.index(v)]
        return reader is not None and reader.group is self.group and own == axis


def find_passes(
    flow: Flow, seeds: Sequence[int], reuses: Mapping[int, int], tables: Collection[int] = ()
) -> tuple[list[Unit], list[Unit]]:
    """Divides a flow into the units that keep their order, and those that may run at any time.

    Args:
        flow: The flow.
        seeds: The values from which update groups start.
        reuses: For some results, the donated argument whose buffer it takes.
        tables: The inputs that even the gradient's own nodes use in slices.
    """
    later = _after_gradients(flow)
    movable = _movable(flow, later) | _on_tables(flow, tables)
    stages = _Stages(flow, _members(flow, movable, seeds, later), reuses)
    fixed: list[Unit] = []
    free: list[Unit] = []
    floor = 0
    for i, unit in enumerate(flow.units):
        stage = stages.earliest(i)
        if i not in stages.members:
            # Large work on the arguments alone would be free to run, and hold memory, at once.
            small = not any(map(flow.is_large, (*operands(unit), *unit.outs)))
            # A loop that fills stacks keeps its place, so that passes can be moved into it.
            fills = isinstance(unit, RowScan) and bool(unit.writes)
            if i in movable and (small or i in later) and not fills:
                free.append(unit)
            else:
                # What keeps its order can't be needed by a stage that an earlier unit waits for.
                stage = floor = max(stage, floor)
                fixed.append(unit)
        stages.of.update(dict.fromkeys(unit.outs, stage))
    return fixed, free + stages.passes()


def holds_gradient(flow: Flow, unit: Unit) -> bool:
    """Whether a unit is part of a gradient, or is a loop around one."""
    results = (*unit.outs, *(v for node in nodes_in(unit) for v in node.outs))
    return not flow.planned.isdisjoint(results)


def _after_gradients(flow: Flow) -> set[int]:
    """The positions of the units that are outside all gradients, and follow from one."""
    found, follows = set[int](), set[int]()
    for i, unit in enumerate(flow.units):
        if holds_gradient(flow, unit):
            follows.update(unit.outs)
        elif not follows.isdisjoint(operands(unit)):
            follows.update(unit.outs)
            found.add(i)
    return found


def _as_node(unit: Unit) -> Node | None:
    """The primitive that a unit is, if it may run at another time."""
    node = unit.source if isinstance(unit, RowScan) else unit
    return node if isinstance(node, Node) and not node.effectful and not is_barrier(node) else None


def _movable(flow: Flow, later: Collection[int]) -> set[int]:
    """The positions of the units that are not bound by a gradient's schedule."""
    found, feeds = set[int](), set[int]()
    for i, unit in reversed(list(enumerate(flow.units))):
        planned = not flow.planned.isdisjoint(unit.outs)
        upstream = not feeds.isdisjoint(unit.outs)
        heavy = is_heavy(unit) and not _is_sum(flow, unit)
        if upstream or (planned and heavy):
            feeds.update(operands(unit))
        # A schedule orders its products and loops, and all of its own work that leads up to them.
        # Outside it, light work may move, and so may heavy work that no gradient waits for.
        bound = (upstream or heavy) if planned else (upstream and heavy)
        if not bound and _as_node(unit) and (isinstance(unit, Node) or i in later):
            found.add(i)
    return found


def _on_tables(flow: Flow, tables: Collection[int]) -> set[int]:
    """The positions of the nodes that read or make a table, its gradient or its transpose."""
    shapes = {shape for v in tables for shape in (flow.values[v].shape, flow.values[v].shape[::-1])}
    return {
        i
        for i, unit in enumerate(flow.units)
        if isinstance(unit, Node) and _as_node(unit)
        if any(flow.values[v].shape in shapes for v in (*unit.ins, *unit.outs))
    }


def _is_sum(flow: Flow, unit: Unit) -> bool:
    """Whether a unit is a product of two vectors, as in a norm."""
    is_dot = isinstance(unit, Node) and unit.op == "dot_general"
    return is_dot and not flow.values[unit.outs[0]].shape


def _members(
    flow: Flow, movable: Collection[int], seeds: Iterable[int], later: Collection[int]
) -> dict[int, _GroupMember]:
    """The nodes of all update groups, by position."""
    nodes = {i: node for i in sorted(movable) if (node := _as_node(flow.units[i]))}
    # Looking inside control flow takes a trace, so only an optimizer's own is tried.
    nodes = {i: node for i, node in nodes.items() if node.op not in CONTROL or i in later}
    makers = {v: i for i, node in nodes.items() for v in node.outs}
    readers = by_value((i, node.ins) for i, node in nodes.items())
    members: dict[int, _GroupMember] = {}

    def neighbours(v: int) -> list[int]:
        behind = [makers[v]] if v in makers and flow.is_large(v) else []
        return [i for i in (*behind, *readers[v]) if i not in members]

    def goes_on(node: Node, v: int) -> bool:
        """Small values are followed forwards only: they are cheap to have whole beforehand."""
        return v in node.outs or flow.is_large(v)

    for seed in seeds:
        value = flow.values[seed]
        axes = [d for d, extent in enumerate(value.shape) if extent > 1 and d not in value.sharded]
        if axes:
            group = _UpdateGroup(value.shape[axes[0]])
            cuts = functools.partial(cuts_of, flow, units=group.units)
            found = follow(nodes, (seed, axes[0]), neighbours, cuts, goes_on)
            members |= {i: _GroupMember(nodes[i], cut, group, i) for i, cut in found.splits.items()}
    return members


class _Stages:
    """The stage in which each value is computed, and the passes that follow from that.

    Attributes:
        of: The stage of each value so far.
    """

    def __init__(
        self, flow: Flow, members: dict[int, _GroupMember], reuses: Mapping[int, int]
    ) -> None:
        self._flow, self.members, self._reuses = flow, members, dict(reuses)
        self.of = collections.defaultdict[int, int](int)
        self._makers = {v: member for member in members.values() for v in member.node.outs}
        self._born = {v: i for i, unit in enumerate(flow.units) for v in unit.outs}
        # The values of members that something waits for, and so can't be put off.
        self._needed: dict[int, None] = {}
        # For a member's value: the large results of gradients that it is computed from, and if
        # there are several, the value in which the last of them meets the others.
        self._terms: dict[int, set[int]] = {}
        self._totals: dict[int, int] = {}
        # The totals that are kept.
        self._running: set[int] = set()

    def earliest(self, position: int) -> int:
        """The first stage in which a unit can run. Those before it have been given theirs."""
        member = self.members.get(position)
        ins = (
            member.operands if member else [(v, None) for v in operands(self._flow.units[position])]
        )
        ended = self._ended_totals(member) if member else ()
        stage = 0
        for v, axis in ins:
            if v in ended or (v in self._makers and not self._makers[v].hands_on(v, axis, member)):
                self._needed[v] = None
                stage = max(stage, self.of[v] + 1)
            else:
                stage = max(stage, self.of[v])
        return stage

    def _terms_of(self, v: int) -> set[int]:
        if v in self._running:
            return {v}
        if v in self._makers:
            return self._terms[v]
        return {v} if v in self._flow.planned and self._flow.is_large(v) else set()

    def _ended_totals(self, member: _GroupMember) -> list[int]:
        """The operands that combine several gradients, if a member brings in a later one."""
        sliced = [v for v, axis in member.operands if axis is not None]
        latest = max((self._born[u] for v in sliced for u in self._terms_of(v)), default=0)
        for v in filter(self._flow.is_large, sliced):
            terms = self._terms_of(v)
            if len(terms) > 1 and max(self._born[u] for u in terms) < latest:
                self._running.add(v)
        terms = set[int]().union(*map(self._terms_of, sliced))
        for result in member.node.outs:
            self._terms[result] = terms
            if len(terms) > 1:
                complete = (self._totals[v] for v in sliced if self._terms_of(v) == terms)
                self._totals[result] = next(complete, result)
        return [v for v in sliced if v in self._running]

    def _keep_for_later_stages(self, v: int) -> None:
        """Keeps what a later stage had better not compute again on its way to `v`."""
        node = self._makers[v].node
        if node.flops or node.op in CONTROL:
            self._needed[v] = None
        elif v in self._totals and self._flow.is_large(total := self._totals[v]):
            self._running.add(total)
            self._needed[total] = None

    def passes(self) -> list[Unit]:
        """The passes of all groups, once each unit has its stage."""
        makers = self._makers
        for member in self.members.values():
            for v in member.node.ins:
                if (
                    v in makers
                    and v not in self._needed
                    and self.of[v] < self.of[member.node.outs[0]]
                ):
                    self._keep_for_later_stages(v)
        kept = collections.defaultdict[_UpdateGroup, dict[int, int]](dict)
        for v in (*self._needed, *(v for v in self._flow.outputs if v in makers)):
            kept[makers[v].group][v] = self.of[v]
        return [work for group, stages in kept.items() for work in self._of_group(group, stages)]

    def _of_group(self, group: _UpdateGroup, stages: dict[int, int]) -> list[UpdatePass]:
        """The passes of a group, given the stage of each value that it keeps."""
        while True:
            passes = {s: self._pass(group, stages, s) for s in sorted(set(stages.values()))}
            last = {v: stage for stage, work in passes.items() for v in work.ins}
            # A result can't take the place of an argument that a later stage still reads.
            delayed = {
                v: last[old]
                for v, old in self._reuses.items()
                if v in stages and v not in self._needed and last.get(old, 0) > stages[v]
            }
            if not delayed:
                break
            stages.update(delayed)
        for stage, work in passes.items():
            for v in (v for v in work.outs if v in self._running and v not in work.reuses):
                self._add_in_place(work, v, [u for u in self._terms[v] if last.get(u) == stage])
        return list(passes.values())

    def _add_in_place(self, work: UpdatePass, total: int, spent: Collection[int]) -> None:
        """Gives a running total the buffer of the first term that no later stage reads."""
        flow = self._flow
        alike = [u for u in spent if flow.avals[u] == flow.avals[total] and u not in flow.outputs]
        first = min(alike, key=self._born.__getitem__, default=None)
        # The last term may never be whole, if the pass is moved into the loop that makes it.
        newest = max(self._terms[total], key=self._born.__getitem__)
        if first is not None and first != newest and first not in work.reuses.values():
            work.reuses[total] = first

    def _pass(self, group: _UpdateGroup, stages: Mapping[int, int], stage: int) -> UpdatePass:
        """The nodes behind the values of one stage, as far as those that earlier stages keep."""
        outs = [v for v, when in stages.items() if when == stage]
        steps, queue = dict[int, tuple[Node, Split]](), list(outs)
        for v in queue:
            member = self._makers[v]
            if member.position in steps:
                continue
            steps[member.position] = member.node, member.cut
            for u, axis in member.operands:
                handed = u in self._makers and self._makers[u].hands_on(u, axis, member)
                if handed and stages.get(u, stage) >= stage:
                    queue.append(u)
        reuses = {v: self._reuses[v] for v in outs if v in self._reuses}
        return UpdatePass([steps[i] for i in sorted(steps)], group.units, tuple(outs), reuses)
