"""Finding the nodes that can run with a scan, on a block of its steps at a time: a time block.

    a = exp(dt * A)             f32[steps, d, n]        All three run on 16 steps at a time. Then
    h = scan(step, h0, a)       f32[steps, d, n]        `dt` and `y` are whole, and the values with
    y = (h * C).sum(-1)         f32[steps, d]           the axis `n` never are.

A selective scan reads and writes far more at each step than what is around it. Those values need
never be whole if the nodes that make and use them run on a few steps at once, just before and after
the scan does. The time axis is followed from the scan's stacked values, through all that are above
some size. Nodes that would need a later step, or a sum over all steps, stay outside. Of a few
sizes, the one that leaves the fewest bytes whole wins. Each costs a walk over the nodes in reach.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from jaxckpt._planner import tuning
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.following import Walk
from jaxckpt._planner.ir.graph import SCAN, Body, Graph, by_value


class TimeAxes(NamedTuple):
    """The time axis of each of a node's values: None if it is whole, or `SUM` for a total."""

    ins: tuple[tuple[int, int | None], ...]
    outs: dict[int, int | None]


class TimeBlock(NamedTuple):
    """Nodes of both halves of a body that run on one time block at a time.

    Attributes:
        cuts: The nodes, the directions of their scans included.
        public: What they make in time blocks that must be put together.
        whole: The bytes that are read or written in time blocks, and still exist whole.
        stacked: The bytes that the scans stack when they run alone.
    """

    cuts: dict[int, TimeAxes]
    public: set[int]
    whole: int
    stacked: int


def _is_cut(axis: int | None) -> TypeGuard[int]:
    return axis is not None and axis != ops.SUM


def _is_better(larger: TimeBlock, smaller: TimeBlock) -> bool:
    """Whether more nodes leave a clearly smaller share of the bytes whole."""
    return tuning.TIME_BLOCK_GAIN * larger.whole * smaller.stacked < smaller.whole * larger.stacked


class TimeBlocks:
    """The time blocks of one body."""

    def __init__(self, graph: Graph, body: Body) -> None:
        self._graph, self._body = graph, body
        self._made = {v: n for n in body.nodes for v in graph.nodes[n].outs}
        self._readers = by_value((n, graph.nodes[n].ins) for n in body.nodes)
        self._places = {n: i for half in body.halves for i, n in enumerate(half)}

    def around(self, scan: int, others: Collection[int] = ()) -> TimeBlock | None:
        """The best block for a scan's forward node, if any is worth it. `others` may join it."""
        graph, loop = self._graph, self._graph.loop(scan)
        sizes = [graph.sizes[v] for v in self._stacks(scan)]
        carried = sum(graph.sizes[carry.enter] for carry in loop.forward.carries)
        if sum(sizes) <= tuning.BLOCKED_CARRIES * carried or graph.nodes[scan].effectful:
            return None
        best = None
        for share in tuning.TIME_BLOCK_SHARES:
            found = self._above(scan, share * max(sizes), set(others))
            if found and found.whole * tuning.TIME_BLOCK_GAIN <= found.stacked:
                best = found if best is None or _is_better(found, best) else best
        return best

    def passes(self, cuts: dict[int, TimeAxes], v: int, axis: int | None) -> bool:
        """Whether a time block makes just the part of a value that is asked for."""
        cut = cuts.get(self._made.get(v, -1))
        return cut is not None and _is_cut(axis) and cut.outs[v] == axis

    def _directions(self, n: int) -> tuple[int, int]:
        residuals = self._graph.loop(n).residuals
        return self._made[residuals], self._readers[residuals][0]

    def _stacks(self, scan: int) -> set[int]:
        """The stacked values of a scan that take working memory."""
        ports = self._graph.loop(scan).forward, self._graph.loop(scan).backward
        stacks = (v for each in ports for v, _ in (*each.xs, *each.ys))
        return {v for v in stacks if v in self._made and v not in self._graph.external}

    def _above(self, scan: int, floor: float, others: set[int]) -> TimeBlock | None:
        """The time block that keeps the values of `floor` bytes from being whole, where it can."""
        graph, body = self._graph, self._body
        cuts = self._grown(scan, floor, others)
        scans = {n for n in others if n in cuts} | {scan}
        for half, n in zip(body.halves, self._directions(scan), strict=True):
            if not self._prune(cuts, half, n):
                return None
        if broken := {n for n in scans if not cuts.keys() >= set(self._directions(n))}:
            return None if scan in broken else self._above(scan, floor, others - broken)
        public = set(body.results)
        for n in {m for cut in cuts.values() for v in cut.outs for m in self._readers[v]}:
            ins = cuts[n].ins if n in cuts else [(v, None) for v in graph.nodes[n].ins]
            public.update(v for v, axis in ins if not self.passes(cuts, v, axis))
        public &= {v for cut in cuts.values() for v, axis in cut.outs.items() if _is_cut(axis)}
        read = (pair for cut in cuts.values() for pair in cut.ins if _is_cut(pair[1]))
        taken = {v for v, axis in read if v in self._made and not self.passes(cuts, v, axis)}
        stacks = {v for n in scans for v in self._stacks(n)}
        return TimeBlock(
            cuts, public, graph.working_size(public | taken), graph.working_size(stacks)
        )

    def _grown(self, scan: int, floor: float, others: set[int]) -> dict[int, TimeAxes]:
        graph, loop = self._graph, self._graph.loop(scan)
        cuts: dict[int, TimeAxes] = {}

        def neighbours(v: int, _: int) -> Sequence[int]:
            is_large = v in self._made and graph.sizes[v] >= floor
            return (self._made[v], *self._readers[v]) if is_large else ()

        def join(n: int, cut: TimeAxes) -> None:
            cuts[n], pairs = cut, (*cut.ins, *cut.outs.items())
            walk.join(n, ((v, axis) for v, axis in pairs if _is_cut(axis)))

        walk = Walk((), neighbours)
        for n in self._directions(scan):
            join(n, self._scan_cut(n))
        for n, v, axis in walk:
            own = graph.nodes[n].loop
            if own is None:
                if cut := next(self._node_cuts(n, v, axis, loop.length), None):
                    join(n, cut)
            elif graph.nodes[n].paired and self._directions(n)[0] in others and axis == 0:
                alike = (own.kind, own.length, own.reverse) == (SCAN, loop.length, loop.reverse)
                if alike:
                    for m in self._directions(n):
                        join(m, self._scan_cut(m))
        return cuts

    def _scan_cut(self, n: int) -> TimeAxes:
        graph, node, loop = self._graph, self._graph.nodes[n], self._graph.loop(n)
        ports = node.half()[0]
        stacked = {v for v, _ in ports.xs}
        inner = (v for m in loop.body.nodes for v in graph.nodes[m].ins)
        fixed = {*inner, *loop.body.outputs, *loop.body.gradients}
        fixed.update(carry.initial for carry in ports.carries)
        whole = (v for v in node.ins if v != loop.residuals and (v in fixed or v not in stacked))
        ins = (*((v, 0) for v in sorted(stacked)), *((v, None) for v in whole))
        return TimeAxes(ins, dict.fromkeys(node.outs) | {v: 0 for v, _ in ports.ys})

    def _node_cuts(self, n: int, v: int, axis: int | None, length: int) -> Iterator[TimeAxes]:
        """The splits of a node that cut `v` along `axis`, and each of its values between steps."""
        node, values = self._graph.nodes[n], self._graph.values
        if not ops.rule(node.op).pieces:
            for split in ops.splits(node, values):
                pairs = list(zip(node.ends, (*split.ins, *split.outs), strict=True))
                sliced = [(values[u], a) for u, a in pairs if a is not None and a != ops.SUM]
                even = all(x.shape[a] % length == 0 and a not in x.sharded for x, a in sliced)
                if (v, axis) in pairs and even and None not in split.outs:
                    yield TimeAxes(tuple(pairs[: len(node.ins)]), dict(pairs[len(node.ins) :]))

    def _prune(self, cuts: dict[int, TimeAxes], half: Sequence[int], scan: int) -> bool:
        """Drops what must run before all blocks or after them. False if that moves an effect."""
        nodes, place = self._graph.nodes, self._places
        own = [place[n] for n in cuts if place[n] < len(half) and half[place[n]] == n]
        above, early = set(nodes[scan].outs), set[int]()
        for n in reversed(half[min(own) : place[scan] + 1]):
            if above.isdisjoint(nodes[n].outs) and n != scan:
                continue
            above.update(nodes[n].ins)
            if not early.isdisjoint(nodes[n].outs):
                cuts.pop(n, None)
            ins = cuts[n].ins if n in cuts else [(v, None) for v in nodes[n].ins]
            early.update(v for v, axis in ins if not self.passes(cuts, v, axis))
        made, late = set[int](), set[int]()
        for n in half[min(own) : max(own) + 1]:
            waits = n not in cuts or any(
                v in late or (v in made and not self.passes(cuts, v, axis))
                for v, axis in cuts[n].ins
            )
            if not waits and not nodes[n].effectful:
                made.update(nodes[n].outs)
                continue
            cuts.pop(n, None)
            if any(v in made or v in late for v in nodes[n].ins):
                late.update(nodes[n].outs)
                if nodes[n].effectful:
                    return False
        return True
