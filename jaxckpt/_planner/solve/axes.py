"""Following an axis from value to value, through the rules of the nodes between them.

    h = x @ w;  y = h - h.max(0)      axis 1 of `h` reaches `w`, the maximum and `y`;
                                      axis 0 reaches `x`, and the maximum refuses it

Each node is looked at once, when the axis first reaches it, and takes the first of its splits that
agrees with all that is known. A failure says which node stood in the way, and why.
"""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.following import Walk
from jaxckpt._planner.ir.graph import Graph, Node, by_value
from jaxckpt._planner.ir.ops import SUM, Slide, Split, unsliced


class Refusal(NamedTuple):
    """Why some nodes can't run in slices.

    Attributes:
        node: The one that stands in the way.
        reason: What it does, as the rest of a sentence that starts with its name.
        fix: What its author could change, as a sentence.
    """

    node: Node
    reason: str
    fix: str


class Axes:
    """The axis of each sliced value, kept free of contradictions.

    Attributes:
        tiled: Whether the slices are tiles.
        extremes: Those of the `sums` that are maxima or minima, and so are not added.
        free: In tiles, the operands that stay whole, and that each node cuts for itself.
    """

    def __init__(self, graph: Graph, *, tiled: bool = False) -> None:
        self.graph, self.tiled = graph, tiled
        self.of: dict[int, int] = {}
        self.whole: set[int] = set()
        self.sums: set[int] = set()
        self.extremes: set[int] = set()
        self.free: set[int] = set()
        self._wanted: dict[int, set[int | None]] = collections.defaultdict(set)

    def _options(self, node: Node, *, sliding: bool) -> Sequence[Split | Slide]:
        if not self.tiled:
            return ops.splits(node, self.graph.values)
        found = ops.slides(node, self.graph.values)
        return [slide for slide in found if sliding or not (slide.params or slide.placed)]

    def adopt(self, node: Node, *, sliding: bool = False) -> list[int] | None:
        """Splits a node as its sliced values demand. Returns the newly sliced ones, or None.

        Only if it is `sliding` may it widen the windows of a tile.
        """
        touched = node.ends
        for split in self._options(node, sliding=sliding):
            wanted: dict[int, int | None] = {}
            every = list(zip(touched, (*split.ins, *split.outs), strict=True))
            pairs = [(v, a) for v, a in every if v not in self.free or not self._can_cut(v, a)]
            if all(wanted.setdefault(v, a) == a and self._allows(v, a) for v, a in pairs):
                new = [v for v, a in wanted.items() if a not in (None, SUM) and v not in self.of]
                self.of.update((v, a) for v, a in pairs if a is not None and a != SUM)
                self.whole.update(v for v, a in pairs if a in (None, SUM))
                self.sums.update(v for v, a in pairs if a == SUM)
                if split.outs == (SUM,) and ops.rule(node.op).extreme:
                    self.extremes.update(node.outs)
                if self.free:
                    for v, a in every:
                        self._wanted[v].add(a)
                return new
        return None

    def _can_cut(self, v: int, axis: int | None) -> bool:
        value, spread = self.graph.values[v], self.graph.spread
        if axis is not None and spread.axes.get(v) == axis:
            # A tile would take rows from one device alone. A slice takes from each, and needs no
            # sharded types if each device runs it by itself.
            typed = axis in value.sharded and not spread.alone
            return not (self.tiled or typed or axis in value.fixed)
        return axis is None or (axis not in value.sharded and axis not in value.fixed)

    def _allows(self, v: int, axis: int | None) -> bool:
        if v in self.of:
            return self.of[v] == axis
        return axis is None or axis == SUM or (v not in self.whole and self._can_cut(v, axis))

    def spread(self, links: Sequence[Node], value: int, axis: int) -> Refusal | None:
        """Follows an axis through `links`, as far as the first that refuses."""
        return next(self.refusals(links, value, axis), None)

    def spread_round_refusals(self, links: Sequence[Node], value: int, axis: int) -> None:
        """Follows an axis through those of `links` that allow it."""
        for _ in self.refusals(links, value, axis):
            pass

    def refusals(self, links: Sequence[Node], value: int, axis: int) -> Iterator[Refusal]:
        """Follows an axis through `links`, and round those that refuse."""
        touching = by_value((i, node.ends) for i, node in enumerate(links))
        if not self._allows(value, axis):
            if not self._can_cut(value, axis):
                yield Refusal(links[min(touching[value], default=0)], *unsliced.SHARDED)
            else:
                yield self.refusal(links[min(touching[value], default=0)])
            return
        self.of[value] = axis
        walk = Walk([(value, axis)], lambda v, _: touching[v])
        for i, _, _ in walk:
            new = self.adopt(links[i], sliding=True)
            walk.join(i, ((v, self.of[v]) for v in new or ()))
            if new is None:
                yield self.refusal(links[i])

    def settle(self) -> None:
        """Slices each free operand that all its readers so far have cut alike."""
        for v in sorted(self.free):
            (axis, *others) = self._wanted[v] or [SUM]
            if axis != SUM and axis is not None and not others:
                self.of[v] = axis
            elif axis != SUM:
                self.whole.add(v)
            if not others:
                self.free.remove(v)

    def touches(self, node: Node) -> bool:
        return any(v in self.of for v in node.ends)

    def waiting(self, node: Node, maker: Node) -> Refusal:
        """The refusal of a node that needs the sum that another makes."""
        where = self.graph.locate(node)
        reader = "the slices" if where == self.graph.locate(maker) else f"those at {where}"
        reason = f"adds up all the slices, and {reader} need the total"
        if ops.rule(maker.op).extreme:
            reason = f"looks through all the slices, and {reader} need what it finds"
        return Refusal(maker, reason, unsliced.SUMS)

    def refusal(self, node: Node) -> Refusal:
        """Why `adopt` fails."""
        values, touched = self.graph.values, node.ends
        if node.effectful:
            return Refusal(node, *unsliced.REASONS.get(node.op, unsliced.EFFECT))
        options = [(*split.ins, *split.outs) for split in self._options(node, sliding=True)]
        if not options and (why := ops.why_unsliced(node.op)):
            return Refusal(node, *why)
        for i, v in enumerate(touched):
            if v in self.of and all(option[i] != self.of[v] for option in options):
                reason = f"mixes the elements along axis {self.of[v]} of {values[v]}"
                return Refusal(node, reason, unsliced.MIXES)
        first = next((i for i, v in enumerate(touched) if v in self.of), None)
        if first is None:
            return Refusal(node, "needs its operands whole", unsliced.MIXES)
        option = next(each for each in options if each[first] == self.of[touched[first]])
        pairs = zip(touched, option, strict=True)
        v, axis = next((p for p in pairs if not self._allows(*p)), (touched[first], None))
        if not self._can_cut(v, axis):
            return Refusal(node, *unsliced.SHARDED)
        return Refusal(node, f"needs all of {values[v]} for each slice of it", unsliced.PAIRS)


def made_outside(links: Collection[Node]) -> set[int]:
    """The values that `links` read, and don't compute."""
    return {v for node in links for v in node.ins}.difference(*(node.outs for node in links))
