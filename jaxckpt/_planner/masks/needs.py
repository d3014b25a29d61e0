"""Which elements of each value the step's results depend on.

Outside its mask a value may be anything, even NaN, as it is once a norm has divided a skipped row
by its own length. A `where` drops that for good, but NaN times zero is NaN. So wherever a product
is the reason why an element is not needed, a `Guard` puts a true zero in its place.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import SCAN, Graph, Node
from jaxckpt._planner.masks import attention, carries
from jaxckpt._planner.masks.algebra import EVERYWHERE, NOWHERE, Algebra, Mask, both, long_axes
from jaxckpt._planner.masks.moves import CONVOLUTION, convolved, moved, moved_operands
from jaxckpt._planner.masks.sources import Sources
from jaxckpt._planner.masks.spaces import RESHAPES, is_heavy, is_opaque, reshaped
from jaxckpt._planner.masks.zeros import Zeros


class Guard(NamedTuple):
    """Outside `mask`, `fill` replaces the operand or result of a node that is at this `place`."""

    place: int
    mask: Mask
    fill: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Liveness:
    """What may be skipped in a step.

    Attributes:
        live: For each value that has dead elements, a mask of the others. A dead element may be
            replaced by zero: either it is zero, or nothing depends on it.
        guards: What some nodes must do for that to hold.
        mask: The last node of the forward pass that discards rows, if any does.
        keeper: A node that makes dead rows live again, if any does.
    """

    algebra: Algebra
    live: Mapping[int, Mask]
    guards: Mapping[int, tuple[Guard, ...]]
    mask: int | None
    keeper: int | None


def liveness(graph: Graph) -> Liveness:
    """Analyses the graph's own form of its step."""
    sources = Sources(graph)
    zeros = Zeros(sources)
    needs = _Needs(sources, zeros)
    live = {v: both(mask, zeros[v]) for v, mask in needs.masks.items() if v in sources.computed}
    live = {v: mask for v, mask in live.items() if sources.algebra.of_batch(mask)}
    operands = (v for node in graph.nodes if is_heavy(node) for v in node.ins + node.outs)
    if not sources.reads_the_batch(live[v] for v in operands if v in live):
        # A step with no mask stays as it is, even if it reads only its first token.
        return Liveness(sources.algebra, {}, {}, None, None)
    guards = {n: own for n, own in needs.guards.items() if own}
    return Liveness(sources.algebra, live, guards, needs.mask, needs.keeper)


class _Needs:
    def __init__(self, sources: Sources, zeros: Zeros) -> None:
        self._sources, self._zeros = sources, zeros
        self._graph, self._algebra = sources.graph, sources.algebra
        step = self._graph.step
        self.masks: dict[int, Mask] = dict.fromkeys((*step.outputs, *step.gradients), EVERYWHERE)
        self.guards: dict[int, tuple[Guard, ...]] = {}
        self.mask: int | None = None
        self.keeper = zeros.keeper
        # The values that some reader needs only rows of, and the first to need all of each value.
        self._masked, self._readers = set[int](), dict[int, int]()
        for v in sources.computed.intersection(step.outputs):
            self._readers[v] = self._graph.producers[v]
        self._run((*step.forward, *step.backward))

    def _of(self, v: int) -> Mask:
        return self.masks.get(v, NOWHERE)

    def _need(self, v: int, mask: Mask) -> None:
        if not self._graph.values[v].elements:
            return
        # What no matmul leads to is never skipped.
        own = mask if v in self._sources.computed else EVERYWHERE
        self.masks[v] = self._algebra.either(self._of(v), own)

    def _run(self, nodes: Sequence[int]) -> None:
        for n in reversed(nodes):
            node = self._graph.nodes[n]
            self.guards[n] = ()
            if node.loop and node.loop.kind == SCAN:
                self._scan(node)
            elif is_opaque(node) or self._sources.computed.isdisjoint(node.ins):
                self._read(n, [EVERYWHERE] * len(node.ins))
            else:
                self._read(n, self._of_operands(n))

    def _read(self, n: int, masks: Sequence[Mask]) -> None:
        """Adds what a node needs of its operands, and notes what the plan will say of that."""
        node, of_batch = self._graph.nodes[n], self._algebra.of_batch
        has_masked_results = of_batch(*map(self._of, node.outs))
        for v, mask in zip(node.ins, masks, strict=True):
            self._need(v, mask)
            if v not in self._sources.computed or mask == NOWHERE:
                continue
            if not of_batch(mask):
                self._readers.setdefault(v, n)
            elif n not in self._sources.backward:
                self._masked.add(v)
                self.mask = n if self.mask is None else self.mask
            mixes = has_masked_results and self._has_rows_of(v, node.outs[0])
            if self.keeper is None and v in self._readers and (mixes or v in self._masked):
                self.keeper = self._readers[v]

    def _has_rows_of(self, v: int, result: int) -> bool:
        """Whether an operand is about as large as a node's result, unlike a weight or a total."""
        return 2 * self._graph.values[v].elements >= self._graph.values[result].elements

    def _of_operands(self, n: int) -> list[Mask]:
        sources, node = self._sources, self._graph.nodes[n]
        results, space = [self._of(v) for v in node.outs], sources.space(node)
        if node.op in RESHAPES:
            old, new = (self._graph.values[v].shape for v in (node.outs[0], node.ins[0]))
            return [reshaped(self._algebra, results[0], old, new)]
        if kernel := attention.pass_of(sources, node):
            return self._of_attention(n, kernel)
        slides = node.op == CONVOLUTION and node.ins[0] in sources.computed
        if slides and (
            image := convolved(sources, n, {1: self._zeros[node.ins[1]], 2: results[0]})
        ):
            # A card's convolution may work on whole tiles, and so spread a NaN past its window.
            self.guards[n] += (Guard(0, image),)
            return [image, EVERYWHERE]
        # Along an axis that only a result has, any of its elements may read any of an operand's.
        lifted = (space.lifted(mask, place) for place, mask in enumerate(results, len(node.ins)))
        wanted, found = self._algebra.either(*lifted), []
        for i, v in enumerate(node.ins):
            mask = None
            if v not in sources.computed:
                mask = EVERYWHERE
            elif wanted != NOWHERE and i in moved_operands(node):
                mask = moved(sources, n, results, i)
            found.append(self._narrowed(n, i, wanted) if mask is None else mask)
        return found

    def _of_attention(self, n: int, kernel: attention.Pass) -> list[Mask]:
        sources, node = self._sources, self._graph.nodes[n]
        if kernel.cotangent is None:
            pairs = zip(map(self._of, node.outs), kernel.results, strict=True)
            queries = self._algebra.either(*(attention.on_scores(sources, *p) for p in pairs))
        else:
            queries = self._zeros.queries(node, kernel)
        found = [EVERYWHERE] * len(node.ins)
        for place, axes, fill in kernel.operands:
            mask = attention.reached(sources, kernel, queries, axes)
            # A bias that the examples or the queries share has no rows for them.
            own = {d: d for d in long_axes(self._graph.values[node.ins[place]].shape)}
            mask = self._algebra.projected(mask, own)
            if node.ins[place] in sources.computed and self._algebra.of_batch(mask):
                found[place] = mask
                self.guards[n] += (Guard(place, mask, fill),)
        return found

    def _narrowed(self, n: int, i: int, wanted: Mask) -> Mask:
        """What a node needs of one operand for the `wanted` part of its work, and its guard."""
        sources, zeros, node = self._sources, self._zeros, self._graph.nodes[n]
        space, rule, last = sources.space(node), ops.rule(node.op), len(node.ins)

        def within(mask: Mask) -> Mask:
            return space.lowered(self._algebra, both(wanted, mask), i)

        whole, guard = within(EVERYWHERE), None
        if node.op == "select_n" and i > 0:
            return within(sources.choice(node, i - 1))
        if node.op == "reduce_max":
            counted, added = zeros.softmaxes.counted(node)
            found = within(space.lifted(counted, 0)) if added else whole
            guard = Guard(0, counted, -math.inf)
        elif node.op == "exp":
            weights, added = zeros.softmaxes.weights(node)
            found = within(space.lifted(weights, last)) if added else whole
            guard = Guard(last, weights)
        elif rule.multiplicative and rule.unit and i < 2:
            # A cotangent is skipped by its own zeros already.
            is_cotangent = self._graph.producers.get(node.ins[i]) in sources.backward
            if is_cotangent and self._algebra.of_batch(zeros[node.ins[i]]):
                return whole
            found = within(zeros.lifted(node, 1 - i))
            guard = Guard(i, found)
        elif len(node.outs) == 1 and (node.op == "mul" or self._scales(n, i)):
            nonzero = zeros[node.outs[0]] if node.outs[0] in sources.computed else EVERYWHERE
            reason = zeros.lifted(node, 1 - i) if node.op == "mul" else space.lifted(nonzero, last)
            found = within(reason)
            # Whatever a `select_n` is told, it chooses among zeros.
            guard = None if node.op == "select_n" else Guard(last, nonzero)
        else:
            return whole
        if found == whole or (guard and guard.mask == EVERYWHERE):
            return whole
        if guard and guard not in self.guards[n]:
            self.guards[n] += (guard,)
        return found

    def _scales(self, n: int, i: int) -> bool:
        """Whether an operand only scales or routes others, as a divisor or an index does."""
        others = self._zeros.vanishing(n)
        return bool(others) and i not in others

    def _scan(self, node: Node) -> None:
        assert node.loop is not None
        (ports, body), values, outer = node.half(), self._graph.values, self.masks
        for whole, one in ports.ys:
            rank = len(values[whole].shape)
            self._need(one, carries.of_one_step(self._algebra, self._of(whole), rank))

        def step(leaving: Sequence[Mask]) -> list[Mask]:
            self.masks = dict(outer)
            for carry, mask in zip(ports.carries, leaving, strict=True):
                self._need(carry.leave, mask)
            self._run(body)
            return [self._of(carry.enter) for carry in ports.carries]

        final = [self._of(carry.final) for carry in ports.carries]
        initial = carries.settled(self._algebra, final, node.loop.length, step)
        for carry, mask in zip(ports.carries, initial, strict=True):
            self._need(carry.initial, mask)
        for whole, one in ports.xs:
            self._need(whole, carries.of_stack(self._of(one), len(values[whole].shape)))
