"""Where each value may be other than zero.

Differentiation is over, so a custom rule is just more nodes. One that adds a loss of its own to a
cotangent fails the rule for sums here, and its rows stay alive.
"""

from collections.abc import Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, Node
from jaxckpt._planner.masks import attention, carries
from jaxckpt._planner.masks.algebra import EVERYWHERE, NOWHERE, Mask, both
from jaxckpt._planner.masks.moves import convolved, moved
from jaxckpt._planner.masks.softmax import Softmaxes, masks_on_pairs
from jaxckpt._planner.masks.sources import Sources, visible
from jaxckpt._planner.masks.spaces import RESHAPES, is_opaque

# These are not linear, and yet give zero for zero. Rules that clip a cotangent are made of them.
_KEEP_ZERO = ("abs", "reduce_precision", "sign", "sqrt", "square", "tanh")


class Zeros:
    """The mask of each value, outside which it is zero.

    Attributes:
        keeper: The first node that adds something to the dead rows of a cotangent, if any does.
    """

    def __init__(self, sources: Sources) -> None:
        self._sources, self._graph, self._algebra = sources, sources.graph, sources.algebra
        self.softmaxes = Softmaxes(sources)
        self._masks: dict[int, Mask] = {}
        self.keeper: int | None = None
        nodes = (*self._graph.step.forward, *self._graph.step.backward)
        inner = [self._graph.nodes[n] for n in visible(self._graph, nodes)]
        sources.on_pairs = masks_on_pairs(sources, inner)
        self._run(nodes)

    def __getitem__(self, v: int) -> Mask:
        sources, value = self._sources, self._graph.values[v]
        if value.zero or not value.elements:
            return NOWHERE
        if mask := self._masks.get(v):
            return mask
        is_number = value.itemsize and not value.dtype.startswith("key")
        if v not in sources.known or v in sources.data or not is_number:
            return EVERYWHERE
        return sources.test(v, "ne")

    def lifted(self, node: Node, i: int) -> Mask:
        """An operand's mask, on the node's joint axes."""
        mask = self._sources.space(node).lifted(self[node.ins[i]], i)
        return self._sources.without_features(node, mask)

    def queries(self, node: Node, backward: attention.Pass) -> Mask:
        """The queries whose cotangent may be other than zero, on the axes of the scores."""
        assert backward.cotangent is not None
        mask = self[node.ins[backward.cotangent]]
        return attention.on_scores(self._sources, mask, attention.QUERIES)

    def vanishing(self, n: int) -> range:
        """The operands of a node that make its results zero, if all of them are."""
        node = self._graph.nodes[n]
        rule, site = ops.rule(node.op), ops.Site.of(node, self._graph.values)
        if node.op == "div" and not self._divides_safely(n):
            return range(0)
        if node.op in _KEEP_ZERO or (node.op == "integer_pow" and node.params["y"] > 0):
            return range(1)
        if node.op in ("max", "min", "clamp"):
            return self._bounded(node)
        # A conversion is inexact where it rounds, and zero needs no rounding.
        if rule.exact and node.op == "gather" and not rule.exact(site):
            return range(0)
        return range(len(node.ins))[rule.additive]

    def _bounded(self, node: Node) -> range:
        """The operand that a maximum, a minimum or a clamp keeps zero, as its bounds allow that."""
        numbers = [self._sources.number(v) for v in node.ins]
        if numbers.count(None) != 1:
            return range(0)
        own = numbers.index(None)
        given = [number or 0.0 for number in numbers]
        if node.op == "clamp":
            keeps = own == 1 and given[0] <= 0 <= given[2]
        else:
            keeps = (max(given) if node.op == "max" else min(given)) == 0
        return range(own, own + 1) if keeps else range(0)

    def _divides_safely(self, n: int) -> bool:
        """Whether 0 / 0 may count as zero. In the forward pass, that NaN belongs to the loss."""
        sources, (top, bottom) = self._sources, self._graph.nodes[n].ins
        if n in sources.backward or sources.number(bottom):
            return True
        weights, total = sources.producer(top), sources.producer(sources.origin(bottom))
        is_softmax = weights and total and weights.op == "exp" and total.op == "reduce_sum"
        return bool(is_softmax and total and total.ins == (top,))

    def _run(self, nodes: Sequence[int]) -> None:
        for n in nodes:
            node = self._graph.nodes[n]
            if node.loop and node.loop.kind == SCAN:
                self._scan(node)
            elif not is_opaque(node) or node.op == "pvary":
                self.softmaxes.visit(node)
                for place, v in enumerate(node.outs, len(node.ins)):
                    self._masks[v] = self._result(n, place)
                self._note_complement(node)
                if self.keeper is None and n in self._sources.backward and self._revives(node):
                    self.keeper = n

    def _revives(self, node: Node) -> bool:
        """Whether a node's result has no dead rows, though an operand of the same shape has."""
        of_batch, values = self._algebra.of_batch, self._graph.values
        alike = (v for v in node.ins if values[v].shape == values[node.outs[0]].shape)
        masked = any(v in self._sources.computed and of_batch(self[v]) for v in alike)
        return masked and not of_batch(self[node.outs[0]])

    def _result(self, n: int, place: int) -> Mask:
        sources, node = self._sources, self._graph.nodes[n]
        v, space = node.outs[place - len(node.ins)], sources.space(node)
        if v in sources.data:
            return EVERYWHERE
        if node.op in RESHAPES:
            return sources.carried(node, self[node.ins[0]])
        if found := attention.pass_of(sources, node):
            if found.cotangent is None or place - len(node.ins) >= len(found.results):
                return EVERYWHERE
            axes = found.results[place - len(node.ins)]
            return attention.reached(sources, found, self.queries(node, found), axes)
        if node.op == "exp":
            return self.softmaxes.weights(node)[0]
        if node.op == "select_n":
            cases = range(len(node.ins) - 1)
            taken = (both(sources.choice(node, c), self.lifted(node, 1 + c)) for c in cases)
            return space.lowered(self._algebra, self._algebra.either(*taken), place)
        if ops.rule(node.op).multiplicative:
            if found := convolved(sources, n, {i: self[node.ins[i]] for i in (0, 1)}):
                return found
            product = both(self.lifted(node, 0), self.lifted(node, 1))
            return space.lowered(self._algebra, product, place)
        if not (operands := self.vanishing(n)):
            return EVERYWHERE
        masks = [self[node.ins[i]] for i in operands]
        if set(masks) != {NOWHERE} and (found := moved(sources, n, masks, place)) is not None:
            return found
        each = (space.lowered(self._algebra, self.lifted(node, i), place) for i in operands)
        return self._algebra.either(*each)

    def _note_complement(self, node: Node) -> None:
        """A label `y` and `1 - y` are never both zero, so a binary loss has no mask in them."""
        sources = self._sources
        if node.op == "sub" and node.outs[0] in sources.known and sources.number(node.ins[0]):
            self._algebra.note_complements(self[node.ins[1]], self[node.outs[0]])

    def _scan(self, node: Node) -> None:
        assert node.loop is not None
        (ports, body), values = node.half(), self._graph.values
        for whole, one in ports.xs:
            rank = len(values[whole].shape)
            self._masks[one] = carries.of_one_step(self._algebra, self[whole], rank)

        def step(entering: Sequence[Mask]) -> list[Mask]:
            self._masks.update(zip((c.enter for c in ports.carries), entering, strict=True))
            self._run(body)
            return [self[c.leave] for c in ports.carries]

        initial = [self[c.initial] for c in ports.carries]
        final = carries.settled(self._algebra, initial, node.loop.length, step)
        self._masks.update(zip((c.final for c in ports.carries), final, strict=True))
        for whole, one in ports.ys:
            self._masks[whole] = carries.of_stack(self[one], len(values[whole].shape))
