"""Where masks come from: values that the step's inputs settle before any layer has run.

Such a value is known. The masks are computed from the known values first of all, so they can say
which rows of the very first layer are needed.
"""

import collections
from collections.abc import Iterable, Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, Graph, Node
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.masks.algebra import EVERYWHERE, Algebra, Kind, Mask, Term, long_axes
from jaxckpt._planner.masks.features import feature_axes
from jaxckpt._planner.masks.spaces import RESHAPES, Space, is_heavy, is_opaque, reshaped

# A weight may be normalized with these. With any other costly function it is no longer a mask.
_NORMALIZING = ("div", "rem", "rsqrt", "sqrt")
# The float operations that give the same bits each time. A comparison of any other float could come
# out one way for the masks, and the other way in the step.
_REPEATABLE = frozenset({
    "abs", "add", "bitcast_convert_type", "convert_element_type", "max", "min", "mul", "neg",
    "pvary", "reduce_max", "reduce_min", "select_n", "sub",
}) | (ops.FUSIBLE - ops.ELEMENTWISE)  # fmt: skip
# A slice picks rows, as a classifier does, if it keeps at most this share of a value.
_FEW_ROWS = 0.25
# No score is as large as this, and any fill that hides one is, even in float16.
_LARGE = 1e4
_SAME_VALUES = ("convert_element_type", "pvary", "reshard", "sharding_constraint")


def visible(graph: Graph, nodes: Iterable[int]) -> list[int]:
    """`nodes`, each scan followed by its body. Other control flow is not looked into."""
    found = []
    for n in nodes:
        found.append(n)
        if (loop := graph.nodes[n].loop) and loop.kind == SCAN:
            found += visible(graph, graph.nodes[n].half()[1])
    return found


class Sources:
    """What both analyses need to know of a step.

    Attributes:
        known: The known values.
        computed: The values that follow a matmul, and so might be skipped.
        backward: The nodes of the backward half.
        features: Each (value, axis) that is one of features.
        filled: The floats that may hold a mask's fill, such as -1e9, in any form.
        picks: The shapes before and after each slice that keeps a few rows of a value.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.algebra = graph, Algebra()
        halves = graph.step.forward, graph.step.backward
        forward, backward = (list(relations(graph, half)) for half in halves)
        links = forward + backward
        own = visible(graph, (*halves[0], *halves[1]))
        self.backward = frozenset(visible(graph, halves[1]))
        self._spaces = {
            id(node): Space.of(node, graph.values) for node in links if node.eqn is not None
        }
        self.features = feature_axes(graph, links, forward, self._spaces)
        self.computed = dependents(links, (v for n in links if is_heavy(n) for v in n.outs))
        self.known = {*graph.inputs, *graph.literals}
        # Of the known values: those that the inputs bear on, those that are random, the floats that
        # are rounded, and the floats that are weights or data and no masks.
        self._varying, self._random, self._rounded = set(graph.inputs), set[int](), set[int]()
        self.data = {v for v in graph.inputs if self._has_features(v)}
        for n in own:
            self._learn(graph.nodes[n])
        self.filled = self._may_be_filled(links)
        self.picks = self._picks(forward)
        self._last = self._after_the_matmuls(forward)
        # The masks on attention's scores. They decide what padding reaches, and are not padding.
        self.on_pairs: set[int] = set()

    def space(self, node: Node) -> Space:
        return self._spaces.get(id(node)) or Space.of(node, self.graph.values)

    def producer(self, v: int) -> Node | None:
        n = self.graph.producers.get(v)
        return None if n is None else self.graph.nodes[n]

    def _has_features(self, v: int) -> bool:
        value = self.graph.values[v]
        return value.is_float and any((v, d) in self.features for d in range(len(value.shape)))

    def _learn(self, node: Node) -> None:
        rule, values = ops.rule(node.op), self.graph.values
        if not self.known.issuperset(node.ins) or node.op not in ops.RULES or rule.opaque:
            return
        if (is_opaque(node) and node.op != "pvary") or is_heavy(node):
            return
        if rule.costly and node.op not in _NORMALIZING:
            return
        floats = [v for v in node.outs if values[v].is_float]
        if not self._rounded.isdisjoint(node.ins) and len(floats) < len(node.outs):
            return
        self.known.update(node.outs)
        if not self._varying.isdisjoint(node.ins):
            self._varying.update(node.outs)
        if node.op.startswith("random_") or not self._random.isdisjoint(node.ins):
            self._random.update(node.outs)
        if node.op not in _REPEATABLE or not self._rounded.isdisjoint(node.ins):
            self._rounded.update(floats)
        if not self.data.isdisjoint(node.ins) or self._is_difference(node):
            self.data.update(floats)

    def _is_difference(self, node: Node) -> bool:
        """Whether a node adds or subtracts two arrays of data, as for the vector of an edge."""
        shape = self.graph.values[node.outs[0]].shape
        whole = (v in self._varying and self.graph.values[v].shape == shape for v in node.ins)
        return node.op in ("add", "sub") and all(whole)

    def _may_be_filled(self, links: Sequence[Node]) -> set[int]:
        """What follows from a large constant, or from an argument that might be a bias."""
        values = self.graph.values
        floats = {v for v, value in enumerate(values) if value.is_float}
        given = {v for v in self.graph.inputs if values[v].shape and v not in self.data}
        large = {v for v in self.graph.literals if abs(self.number(v) or 0) >= _LARGE}
        # A fill goes into an exponential, and scores begin at a matmul.
        light = [n for n in links if n.op != "exp" and not is_heavy(n) and floats & {*n.outs}]
        return dependents(light, (given | large) & floats)

    def _picks(self, forward: Sequence[Node]) -> set[tuple[tuple[int, ...], tuple[int, ...]]]:
        # Several slices of one value, such as the steps of an unrolled loop, take all of its rows.
        slices = [node for node in forward if node.op in ("slice", "dynamic_slice", "gather")]
        count, values = collections.Counter(node.ins[0] for node in slices), self.graph.values
        only = (node for node in slices if count[node.ins[0]] == 1 and node.ins[0] in self.computed)
        pairs = ((values[node.ins[0]], values[node.outs[0]]) for node in only)
        return {(a.shape, b.shape) for a, b in pairs if b.elements <= _FEW_ROWS * a.elements}

    def reads_the_batch(self, masks: Iterable[Mask]) -> bool:
        """Whether any of some masks can differ from one batch to the next, but for dropout."""
        for term in self.algebra.reached(masks):
            read: Sequence[int] = ()
            if term.kind is Kind.TEST:
                read = term.detail[:1]
            elif term.kind is Kind.MOVED:
                read = [v for v in self.graph.nodes[term.detail.node].ins if v not in self.data]
            if any(self.is_of_batch(v) or v in self.on_pairs & self._varying for v in read):
                return True
        return False

    def _after_the_matmuls(self, forward: Sequence[Node]) -> set[int]:
        """The values that reach the loss through no matmul."""
        found = set(self.graph.step.outputs)
        for node in reversed(forward):
            if not is_heavy(node) and not found.isdisjoint(node.outs):
                found.update(node.ins)
        return found

    def number(self, v: int) -> float | None:
        """The one number that all of a value's elements are, if it is a constant."""
        node = self.producer(v)
        if node and (node.op in ops.VIEWS or node.op in _SAME_VALUES):
            found = self.number(node.ins[0])
            # A conversion to an integer would change it.
            return found if self.graph.values[v].is_float or found in (0, 1) else None
        value = self.graph.values[v]
        # An integer's cotangent, a float0, has no bytes and so no value.
        is_real = value.itemsize and not value.dtype.startswith(("complex", "key"))
        if v in self.graph.literals and not value.shape and is_real:
            return float(self.graph.literals[v])
        return None

    def origin(self, v: int) -> int:
        """The value that `v` is a view of."""
        while (node := self.producer(v)) and node.op in ops.VIEWS:
            v = node.ins[0]
        return v

    def carried(self, node: Node, mask: Mask) -> Mask:
        """The mask of a view's operand, for its result."""
        old, new = (self.graph.values[v].shape for v in (node.ins[0], node.outs[0]))
        if node.op in RESHAPES:
            return reshaped(self.algebra, mask, old, new)
        space = self.space(node)
        return space.lowered(self.algebra, space.lifted(mask, 0), -1)

    def is_of_batch(self, v: int) -> bool:
        """Whether a known value can tell padding from data."""
        # What is random is dropout, unless it chooses what the loss scores.
        is_dropout = v in self._random and v not in self._last
        return v in self._varying and not is_dropout and v not in self.on_pairs

    def test(self, v: int, comparison: str, number: float = 0.0) -> Mask:
        """Exactly where a known value compares so with a number, or `EVERYWHERE` for a scalar."""
        node, shape = self.producer(v), self.graph.values[v].shape
        if node and node.op in ops.VIEWS:
            return self.carried(node, self.test(node.ins[0], comparison, number))
        if node and node.op == "not" and self.graph.values[v].dtype == "bool":
            return self.test(node.ins[0], "eq" if comparison == "ne" else "ne")
        if not (axes := long_axes(shape)):
            return EVERYWHERE
        of_batch = self.is_of_batch(v) and comparison in ("eq", "ne")
        extents = tuple(shape[d] for d in axes)
        masks = {
            name: self.algebra.mask(Term(Kind.TEST, extents, (), (v, name, number), of_batch), axes)
            for name in (("eq", "ne") if comparison in ("eq", "ne") else (comparison,))
        }
        if len(masks) == 2:
            self.algebra.note_complements(*masks.values())
        return masks[comparison]

    def without_features(self, node: Node, mask: Mask) -> Mask:
        """A mask on a node's joint axes, less the factors that vary along features."""
        pairs = zip((*node.ins, *node.outs), self.space(node).axes, strict=True)
        joints = {j for v, axes in pairs for d, j in enumerate(axes) if (v, d) in self.features}
        return frozenset(factor for factor in mask if joints.isdisjoint(factor.axes))

    def choice(self, node: Node, case: int) -> Mask:
        """Where a `select_n` may take one of its cases, on its joint axes."""
        chooser = node.ins[0]
        if chooser not in self.known or self.graph.values[chooser].dtype != "bool":
            return EVERYWHERE
        mask = self.test(chooser, "ne" if case else "eq")
        return self.without_features(node, self.space(node).lifted(mask, 0))
