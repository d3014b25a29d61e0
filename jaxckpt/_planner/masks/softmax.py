"""The weights that a masked softmax makes exactly zero.

With `x = where(seen, scores, -1e9)`, or `scores` with such a bias, `exp(x - x.max(-1))` underflows
to zero wherever `seen` is false. A row that sees nothing is the exception: it is spread over all.

This takes the scores to be small beside the fill, and so it believes only a fill of -1e6 or less.
"""

from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.masks.algebra import EVERYWHERE, Mask, both, long_axes
from jaxckpt._planner.masks.sources import Sources

_FILL, _FILL_OF_FLOAT16 = -1e6, -3e4
# A bias is a fill only from this many times `_FILL`, which leaves room to scale it afterwards.
_DEPTH_OF_BIAS = 100.0


class Filled(NamedTuple):
    """Scores of which some have a fill in their place.

    Attributes:
        perhaps: Outside it, each element is a fill.
        surely: Exactly the elements that have had no fill.
        depth: How many times deeper than it must be the fill is.
        added: Whether the fill was added, so that a NaN among the scores would show through it.
    """

    perhaps: Mask
    surely: Mask
    depth: float
    added: bool = False


def least_fill(scores: Value) -> float:
    """The highest fill that is believed to leave no weight."""
    return _FILL_OF_FLOAT16 if scores.dtype == "float16" else _FILL


def bias_fill(sources: Sources, v: int, *, subtracted: bool) -> Filled | None:
    """The fill in a known bias, such as `(1 - mask) * -1e9`, which only its values show."""
    values = sources.graph.values
    if v not in sources.known or v in sources.data or not values[v].is_float:
        return None
    if not long_axes(values[sources.origin(v)].shape):
        return None
    fill = least_fill(values[v])
    depth = 1.0 if fill == _FILL_OF_FLOAT16 else _DEPTH_OF_BIAS
    comparison, bar = ("lt", -fill * depth) if subtracted else ("gt", fill * depth)
    hidden, shown = (sources.test(v, comparison, each) for each in (bar, bar / 100))
    return Filled(hidden, shown, depth)


def is_followed(sources: Sources, v: int, found: Filled | None) -> bool:
    """Whether a value has no fill but what was `found`.

    Any other might hide all the keys that a query is shown, and so give the hidden ones weight.
    """
    return found is not None or v not in sources.filled


class Softmaxes:
    """Follows fills through a step's nodes, which it must be shown in order."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._values = sources, sources.graph.values
        self._filled: dict[int, Filled] = {}

    def visit(self, node: Node) -> None:
        found = None
        if node.op == "select_n" and len(node.ins) == 3:
            found = self._selected(node)
        elif node.op == "add" or (node.op == "sub" and node.ins[1] in self._sources.known):
            found = self._added(node)
        elif node.op in ("mul", "div") and (scale := self._sources.number(node.ins[1])):
            if found := self._of_operand(node, 0):
                factor = scale if node.op == "mul" else 1 / scale
                found = found._replace(depth=found.depth * factor)
        elif node.op in ops.VIEWS or node.op in ("convert_element_type", "sharding_constraint"):
            found = self._of_operand(node, 0)
        if found and self._values[node.outs[0]].is_float:
            self._filled[node.outs[0]] = found

    def _of_operand(self, node: Node, i: int) -> Filled | None:
        """The fill of an operand, on the axes of the result."""
        found = self._filled.get(node.ins[i])
        if found is None:
            return None
        # An elementwise node keeps each axis where it is.
        if node.op not in ops.VIEWS:
            return found
        perhaps = self._sources.carried(node, found.perhaps)
        return found._replace(perhaps=perhaps, surely=self._sources.carried(node, found.surely))

    def _selected(self, node: Node) -> Filled | None:
        sources, (chooser, *cases) = self._sources, node.ins
        depths = [(sources.number(v) or 0) / least_fill(self._values[v]) for v in cases]
        if max(depths) < 1 or min(depths) >= 1 or chooser not in sources.known:
            return None
        origin = sources.origin(chooser)
        if self._values[chooser].dtype != "bool" or not long_axes(self._values[origin].shape):
            return None
        kept = depths.index(min(depths))
        seen = sources.test(chooser, "ne" if kept else "eq")
        own, earlier = Filled(seen, seen, max(depths)), self._of_operand(node, 1 + kept)
        return _joined(own, earlier) if is_followed(sources, cases[kept], earlier) else None

    def _added(self, node: Node) -> Filled | None:
        found = [self._of_term(node, i) for i in (0, 1)]
        if not all(is_followed(self._sources, *pair) for pair in zip(node.ins, found, strict=True)):
            return None
        first, *others = [each._replace(added=True) for each in found if each] or [None]
        return first and _joined(first, *others)

    def _of_term(self, node: Node, i: int) -> Filled | None:
        """The fill that one operand brings to a sum or a difference."""
        v, subtracted = node.ins[i], node.op == "sub" and i == 1
        if v in self._filled and not subtracted:
            return self._filled[v]
        if node.outs[0] in self._sources.known:
            return None
        return bias_fill(self._sources, v, subtracted=subtracted)

    def counted(self, node: Node) -> tuple[Mask, bool]:
        """Of a `reduce_max`'s operand: the elements that bear on it, and if the fill was added."""
        found, algebra = self._filled.get(node.ins[0]), self._sources.algebra
        if found is None or found.depth < 1:
            return EVERYWHERE, False
        blind = algebra.opposite(algebra.any((found.surely,), node.params["axes"]))
        return algebra.any((found.perhaps, blind), ()), found.added

    def weights(self, node: Node) -> tuple[Mask, bool]:
        """As `counted`, for an `exp` of scores less their maximum. Elsewhere it gives zero."""
        difference = self._sources.producer(node.ins[0])
        if not difference or difference.op != "sub":
            return EVERYWHERE, False
        scores, shift = difference.ins
        maximum = self._maximum(shift)
        if not maximum or maximum.ins[0] != scores:
            return EVERYWHERE, False
        extents = enumerate(self._values[scores].shape)
        kept = tuple(1 if d in maximum.params["axes"] else extent for d, extent in extents)
        return self.counted(maximum) if self._values[shift].shape == kept else (EVERYWHERE, False)

    def _maximum(self, v: int) -> Node | None:
        """The `reduce_max` that a value is, with its elements in the same order."""
        while node := self._sources.producer(v):
            if node.op == "reduce_max":
                return node
            others = [u for u in node.ins if self._sources.number(u) != float("-inf")]
            keeps = node.op in ("broadcast_in_dim", "reshape", "max") and len(others) == 1
            if not keeps or self._values[others[0]].elements != self._values[v].elements:
                return None
            v = others[0]
        return None


def _joined(first: Filled, second: Filled | None = None) -> Filled:
    if second is None:
        return first
    return Filled(
        both(first.perhaps, second.perhaps),
        both(first.surely, second.surely),
        min(first.depth, second.depth),
        first.added or second.added,
    )


def masks_on_pairs(sources: Sources, nodes: list[Node]) -> set[int]:
    """The known values that put a fill in scores, for each query and key."""
    found = set()
    for node in nodes:
        if ops.rule(node.op).unit == "attention":
            shapes = ((v, sources.graph.values[v].shape) for v in node.ins[3:])
            on_pairs = (v for v, shape in shapes if len(shape) == 4 and min(shape[2:]) > 1)
            found.update(map(sources.origin, on_pairs))
        elif node.op == "select_n" and node.ins[0] in sources.known:
            shape = sources.graph.values[origin := sources.origin(node.ins[0])].shape
            fills = any((sources.number(v) or 0) <= _FILL_OF_FLOAT16 for v in node.ins[1:])
            pairs = shape[-2:] == sources.graph.values[node.outs[0]].shape[-2:]
            if fills and pairs and len(sources.graph.values[node.outs[0]].shape) > 2:
                found.add(origin)
    return found
