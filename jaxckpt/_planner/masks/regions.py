"""Choosing the loops over live rows, among the steps of a schedule.

A loop starts from a matmul that has dead rows, and takes in the nodes around it that work on each
of those rows by itself. For a transformer's layer, one loop has the output projection, the residual
sum, the norm and the whole MLP. It ends at the next matmul that can't join, so the schedule's
order, and with it the memory, stay as the solver chose them.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Barrier, Step, ends
from jaxckpt._planner.masks.needs import Liveness
from jaxckpt._planner.masks.rows import Cut, Member, RowLoop, Rows, Wanted, operands
from jaxckpt._planner.masks.spaces import is_heavy, is_opaque


def with_row_loops(
    graph: Graph,
    liveness: Liveness,
    steps: Sequence[Step],
    keep: Iterable[int],
    least: int,
    placed: Callable[[RowLoop], Step | None],
) -> list[Step]:
    """`steps`, with a `RowLoop` in the place of some nodes.

    Args:
        graph: What the steps refer to.
        liveness: Its dead elements.
        steps: The steps.
        keep: The values that are read afterwards.
        least: The fewest rows that a matmul must have to be worth a loop.
        placed: Gives the step that runs a loop, or None if its nodes must stay as they are.
    """
    order = _Order(graph, liveness, steps, keep)
    done: list[Step] = []
    waiting: list[int] = []  # The places of light nodes, which a loop may still take in.
    place = 0
    while place < len(steps):
        node, found = order.plain(place), None
        if node is None or order.repeats(place, waiting):
            done += (steps[i] for i in waiting)
            waiting = []
        if node and is_heavy(node):
            found = order.best(place, waiting, least)
        if found and (step := placed(found.loop)):
            done += (*(steps[i] for i in found.before), step)
            waiting, place = found.after, found.end
        elif node and not is_heavy(node):
            waiting.append(place)
        else:
            done += (steps[i] for i in (*waiting, place))
            waiting = []
        place += 1
    return [*done, *(steps[i] for i in waiting)]


def finest_starts(
    graph: Graph, liveness: Liveness, n: int, least: int
) -> list[tuple[Rows, Member]]:
    """The ways to skip the smallest rows of a matmul, if it has at least `least` of its own."""
    starts = [start for start in Rows.starts(graph, liveness, n) if start[0].height >= least]
    finest = max((rows.count for rows, _ in starts), default=0)
    return [start for start in starts if start[0].count == finest]


@dataclasses.dataclass(frozen=True)
class _LoopRegion:
    """A loop, and the places of the nodes up to `end` that run before it and after it.

    Attributes:
        twice: The places of arithmetic that would run both inside the loop and outside it.
    """

    before: list[int]
    loop: RowLoop
    after: list[int]
    end: int
    flops: int
    twice: set[int]


class _Order:
    """A list of steps, and where each result is last read."""

    def __init__(
        self, graph: Graph, liveness: Liveness, steps: Sequence[Step], keep: Iterable[int]
    ) -> None:
        self.graph, self.liveness, self.steps = graph, liveness, steps
        self.last_read: dict[tuple[int, int], int] = {}
        keep = set(keep)
        reading: dict[int, int] = {}
        for place in reversed(range(len(steps))):
            ins, outs = ends(graph, steps[place])
            for v in outs:
                last = reading.pop(v, place)
                self.last_read[place, v] = len(steps) if v in keep else last
            for v in () if isinstance(steps[place], Barrier) else ins:
                reading.setdefault(v, place)

    def number(self, place: int) -> int:
        step = self.steps[place]
        assert isinstance(step, int)
        return step

    def node(self, place: int) -> Node:
        return self.graph.nodes[self.number(place)]

    def plain(self, place: int) -> Node | None:
        """The node at a place, if it may be moved past its neighbours."""
        step = self.steps[place]
        if not isinstance(step, int):
            return None
        node = self.graph.nodes[step]
        return None if is_opaque(node) or node.tiles else node

    def repeats(self, place: int, others: Iterable[int]) -> bool:
        """Whether a node computes a value again that the nodes at `others` read or write."""
        outs = set(self.node(place).outs)
        return any(not outs.isdisjoint(n.ins + n.outs) for n in map(self.node, others))

    def best(self, start: int, waiting: list[int], least: int) -> _LoopRegion | None:
        """The loop that starts from a matmul: of those with the finest rows, the longest."""
        starts = finest_starts(self.graph, self.liveness, self.number(start), least)
        grown = (self._grown(start, waiting, rows, first) for rows, first in starts)
        # Work whose results nothing reads makes an empty loop. XLA drops it as it is written.
        useful = (region for region in grown if region.loop.members)
        return max(useful, key=lambda region: region.flops, default=None)

    def _grown(self, start: int, waiting: list[int], rows: Rows, first: Member) -> _LoopRegion:
        # Two copies of some arithmetic may round differently, and a comparison of them would fail.
        barred: set[int] = set()
        while (found := _Growth(self, rows, waiting, barred).region(start, first)).twice:
            barred |= found.twice
        return found


class _Growth:
    """One attempt at a loop, without the nodes at the `barred` places."""

    def __init__(self, order: _Order, rows: Rows, waiting: list[int], barred: set[int]) -> None:
        self._order, self._rows, self._barred = order, rows, barred
        self._graph = order.graph
        self._window = list(waiting)
        # The members, each with its place, or -1 if it is a constant from elsewhere.
        self._members: list[tuple[int, Member]] = []
        self._made: set[tuple[int, Cut]] = set()
        # What does not depend on the loop, by its place; what each trip makes; and what follows it.
        self._early = {v: i for i in waiting for v in order.node(i).outs}
        self._inner: dict[int, Cut] = {}
        self._sums: set[int] = set()
        self._late: set[int] = set()

    def region(self, start: int, first: Member) -> _LoopRegion:
        order, end = self._order, start
        self._join(start, first)
        self._window.append(start)
        touched = {v for node in map(order.node, self._window) for v in node.ins + node.outs}
        for place in range(start + 1, len(order.steps)):
            node = order.plain(place)
            if node is None or not touched.isdisjoint(node.outs):
                break
            if member := self._adopted(place, node):
                self._join(place, member)
                end = place
            elif is_heavy(node):
                break
            elif any(v in self._inner or v in self._late for v in node.ins):
                self._late.update(node.outs)
            else:
                self._early.update(dict.fromkeys(node.outs, place))
            touched.update(node.ins + node.outs)
            self._window.append(place)
        return self._finished([place for place in self._window if place <= end], end)

    def _adopted(self, place: int, node: Node) -> Member | None:
        n, rows = self._order.number(place), self._rows
        if node.op == "transpose" and node.ins[0] in self._sums:
            # XLA folds it into the matmul, where after the loop it would be a copy.
            return Member(n, ((),), ((),), sums=True)
        if place in self._barred or not self._late.isdisjoint(node.ins):
            return None
        cut = [(i, self._inner[v]) for i, v in enumerate(node.ins) if v in self._inner]
        if not cut:
            starts = Rows.starts(self._graph, self._order.liveness, n) if is_heavy(node) else ()
            return next((member for own, member in starts if rows.matches(own)), None)
        member = rows.member(n, *cut[0])
        if member is None or any(member.ins[i] != own for i, own in cut):
            return None
        if is_heavy(node) and not rows.suits(member):
            return None
        # Any other member can run again after the loop.
        must_give = is_heavy(node) or member.sums
        return None if must_give and rows.wanted(member) is None else member

    def _join(self, place: int, member: Member) -> None:
        self._add(place, member)
        for v, cut in zip(self._graph.nodes[member.node].outs, member.outs, strict=True):
            if not member.sums:
                self._inner[v] = cut
                continue
            self._late.add(v)
            if not cut:
                self._sums.add(v)

    def _add(self, place: int, member: Member) -> None:
        """Adds a member, after the light nodes that lead up to it."""
        stack = [(place, member)]
        while stack:
            node = self._graph.nodes[(top := stack[-1][1]).node]
            lacking = (key for key in zip(node.ins, top.ins, strict=True) if key not in self._made)
            if found := next(filter(None, (self._leading(*key) for key in lacking)), None):
                stack.append(found)
            else:
                self._members.append(stack.pop())
                self._made.update(zip(node.outs, top.outs, strict=True))

    def _leading(self, v: int, cut: Cut) -> tuple[int, Member] | None:
        """The node that makes an operand, if the loop had better run it than read its result."""
        graph, place = self._graph, self._early.get(v, -1)
        n = self._order.number(place) if place >= 0 else graph.producers.get(v)
        if n is None or place in self._barred:
            return None
        node = graph.nodes[n]
        is_constant = node.op == "broadcast_in_dim" and node.ins[0] in graph.literals
        # A sharded constant is read, as a `shard_map` here may have taken its mesh axes.
        if place < 0 and (not is_constant or node.tiles or graph.values[v].sharded):
            return None
        if not (self._rows.covers(v, cut) or node.op in ops.VIEWS):
            return None
        member = self._rows.member(n, len(node.ins) + node.outs.index(v), cut)
        fits = member and not member.sums and member.outs[node.outs.index(v)] == cut
        return (place, member) if member and fits else None

    def _finished(self, window: list[int], end: int) -> _LoopRegion:
        order, rows = self._order, self._rows
        before = self._before(window)
        whole = {p: m for p, m in self._members if m.sums or self._gives_all_rows(m)}
        read = {v for p in window for v in order.node(p).outs if order.last_read[p, v] > end}
        after: list[int] = []
        given: list[tuple[int, Cut, bool]] = []
        wanted: list[Wanted] = []
        for place in reversed(window):
            node, member = order.node(place), whole.get(place)
            if place in before or read.isdisjoint(node.outs):
                continue
            stored = member and (member.sums or not is_free(self._graph, node))
            if member and stored and (own := rows.wanted(member)) is not None:
                pairs = zip(node.outs, member.outs, strict=True)
                given += ((v, cut, member.sums) for v, cut in pairs if v in read)
                wanted += own
            else:
                after.insert(0, place)
                read.update(node.ins)
        members = self._pruned({(v, cut) for v, cut, _ in given})
        for _, member in members:
            # A sum needs its rows even if only its transpose leaves the loop.
            wanted += (member.sums and rows.wanted(member)) or ()
        places = [p for p, m in members if p >= 0 and _rounds(self._graph, m.node)]
        twice = {p for p in places if p in before or p in after or places.count(p) > 1}
        loop = RowLoop(
            rows,
            tuple(member for _, member in members),
            tuple((v, cut) for v, cut, sums in given if not sums),
            tuple((v, cut) for v, cut, sums in given if sums),
            tuple({frozenset(each): each for each in wanted}.values()),
        )
        flops = sum(self._graph.nodes[member.node].flops for _, member in members)
        return _LoopRegion(sorted(before), loop, after, end, flops, twice)

    def _gives_all_rows(self, member: Member) -> bool:
        outs = self._graph.nodes[member.node].outs
        return all(map(self._rows.covers, outs, member.outs))

    def _before(self, window: Collection[int]) -> set[int]:
        """The places of the nodes that the loop's operands come from."""
        found: set[int] = set()
        queue = [v for v, _ in operands(self._graph, (m for _, m in self._members))]
        for v in queue:
            if (place := self._early.get(v)) is not None and place not in found:
                found.add(place)
                queue += self._order.node(place).ins
        return found.intersection(window)

    def _pruned(self, read: set[tuple[int, Cut]]) -> list[tuple[int, Member]]:
        found = []
        for place, member in reversed(self._members):
            node = self._graph.nodes[member.node]
            if not read.isdisjoint(zip(node.outs, member.outs, strict=True)):
                found.append((place, member))
                read.update(zip(node.ins, member.ins, strict=True))
        return found[::-1]


def is_free(graph: Graph, node: Node) -> bool:
    """Whether XLA computes a node inside each of its readers, so that storing it would be waste."""
    if node.op == "convert_element_type":
        return graph.values[node.outs[0]].itemsize >= graph.values[node.ins[0]].itemsize
    return node.op in ops.VIEWS


def _rounds(graph: Graph, n: int) -> bool:
    node = graph.nodes[n]
    moves = node.op in ops.FUSIBLE - ops.ELEMENTWISE or node.op == "select_n"
    is_float = any(graph.values[v].is_float for v in node.outs)
    return is_float and not moves and not is_free(graph, node)
