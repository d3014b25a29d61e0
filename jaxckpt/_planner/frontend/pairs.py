"""Rewrites that let a matrix of pairs be cut along one axis at a time.

A value has one axis in a slice, and a node one split. Two things defeat that in a loss such as

    s = where(mask, a @ b.T, 0);  loss = s.max(0).sum() + s.T.max(0).sum()

- A matrix and its transpose share a value, such as a mask, which is then wanted along both axes.
  `_oriented` gives each axis a copy. Where neither is sliced, XLA merges them again.
- The derivative of a maximum must be sliced along an axis that the maximum keeps, and a loss that
  takes maxima both ways adds the two. `_distributed` carries them apart until they are small.

Neither changes a graph without such a conflict, and each is about linear in the nodes.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.rewriting import Halves, Writer
from jaxckpt._planner.ir import decisions, ops
from jaxckpt._planner.ir.following import Walk
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.linearity import is_linear


def untangled(builder: Builder, step: Halves) -> Halves:
    """`step` after both rewrites."""
    return _oriented(builder, _distributed(builder, step))


def _long_axes(graph: Graph, v: int) -> list[int]:
    return [d for d, extent in enumerate(graph.values[v].shape) if extent >= tuning.ENOUGH_UNITS]


def _paired_axes(graph: Graph, v: int) -> list[int]:
    shape = graph.values[v].shape
    return [d for d in _long_axes(graph, v) if shape.count(shape[d]) > 1]


def _oriented(builder: Builder, step: Halves) -> Halves:
    """`step`, with a copy for each axis of the values that one result wants along two."""
    # The graph remembers who makes each value, and is still growing.
    view = dataclasses.replace(builder.graph, _shared={})
    wanted: dict[int, list[int]] = {}
    chosen: dict[int, Sequence[int | None]] = {}
    for n in _after_swaps(view, step.nodes):
        node = view.nodes[n]
        walks = [(s.ins, _behind(view, node, s.ins)) for s in ops.slides(node, view.values)]
        walks = [(ins, walk) for ins, walk in walks if walk]
        if walks and all(len(dict(walk)) < len(walk) for _, walk in walks):
            chosen[n], walk = max(walks, key=lambda w: sum(a in wanted.get(v, ()) for v, a in w[1]))
            for v, axis in walk:
                wanted[v] = [*dict.fromkeys((*wanted.get(v, ()), axis))]
    twice = {v for v, axes in wanted.items() if axes[1:]}
    if not twice or not _may_copy(view, step.nodes, twice):
        return step
    writer, copies = Writer(builder, step), dict[tuple[int, int | None], int]()

    def operands(node: Node, axes: Sequence[int | None] | None) -> list[int]:
        pairs = zip(node.ins, axes or [None] * len(node.ins), strict=True)
        return [copies.get(pair, writer.now.get(pair[0], pair[0])) for pair in pairs]

    for n, node in writer:
        first, *others = wanted.get(node.outs[0], [None]) if node.outs else [None]
        axes = chosen.get(n) if first is None else _operand_axes(view, node, first)
        writer.keep(n, operands(node, axes))
        for axis in others:
            ins = operands(node, _operand_axes(view, node, axis))
            (copies[node.outs[0], axis],) = writer.copy(node, ins)
    return writer.finished()


def _after_swaps(graph: Graph, nodes: Sequence[int]) -> Iterator[int]:
    """The nodes that make something smaller of a square that has been transposed."""
    swapped: set[int] = set()
    for n in nodes:
        node = graph.nodes[n]
        if node.op == "transpose":
            axes = _paired_axes(graph, node.outs[0])
            order = [node.params["permutation"][d] for d in axes]
            swapped.update(node.outs if order != sorted(order) else ())
        if not swapped.isdisjoint(node.ins):
            squares = [v for v in node.outs if _paired_axes(graph, v) and not node.flops]
            swapped.update(squares)
            if not squares:
                yield n


def _operand_axes(graph: Graph, node: Node, axis: int | None) -> Sequence[int | None] | None:
    """The axes of the operands that go with an axis of the result. A product ends the search."""
    slides = () if node.flops else ops.slides(node, graph.values)
    return next((slide.ins for slide in slides if slide.outs == (axis,)), None)


def _behind(graph: Graph, node: Node, axes: Sequence[int | None]) -> list[tuple[int, int]]:
    """The squares that a node's operands are computed from, each with the axes that it needs."""

    def squares(node: Node, axes: Sequence[int | None]) -> Iterator[tuple[int, int]]:
        for v, axis in zip(node.ins, axes, strict=True):
            if axis is not None and v in graph.producers and axis in _paired_axes(graph, v):
                maker = graph.nodes[graph.producers[v]]
                if len(maker.outs) == 1 and ops.slides(maker, graph.values):
                    yield v, axis

    # A value's maker is met again for each of its axes.
    walk = Walk(squares(node, axes), lambda v, axis: [(v, axis)])
    for key, v, axis in walk:
        maker = graph.nodes[graph.producers[v]]
        above = _operand_axes(graph, maker, axis)
        walk.join(key, squares(maker, above) if above else ())
    return walk.reached


def _may_copy(graph: Graph, nodes: Sequence[int], values: set[int]) -> bool:
    """A copy of a value that is compared with itself would hide that from `decisions`."""
    makers = {graph.producers[v] for v in values}
    return makers.isdisjoint(decisions.routing(graph)) and all(
        values.isdisjoint(tie.forks) and makers.isdisjoint(tie.between)
        for tie in decisions.ties(graph, nodes)
    )


def _distributed(builder: Builder, step: Halves) -> Halves:
    """`step`, with the terms of a large sum kept apart if no one axis suits them both."""
    allowed = _searches_for_maxima(builder.graph, step.nodes)
    return _Distributor(builder, step, allowed).rewritten() if len(allowed) > 1 else step


class _Distributor:
    """Writes a step again, with `f(a + b)` as `f(a) + f(b)` where `a` and `b` clash.

    `allowed` has, for some values, the long axes along which they can be cut. Two clash if they
    have none in common.
    """

    def __init__(self, builder: Builder, step: Halves, allowed: dict[int, set[int]]) -> None:
        self._graph, self._step, self._allowed = builder.graph, step, allowed
        self._writer = Writer(builder, step)
        # For each sum that is kept apart: its terms, and a node that adds two of them.
        self._terms: dict[int, list[int]] = {}
        self._adders: dict[int, Node] = {}

    def rewritten(self) -> Halves:
        writer = self._writer
        for n, node in writer:
            ins, apart = writer.operands(node), {v for v in node.ins if v in self._terms}
            if node.op == "add_any" and (apart or self._clash(*ins)):
                self._set_terms(node, node, self._regrouped(node, ins))
            elif len(apart) == len(node.outs) == 1 and is_linear(self._graph, node, apart):
                (v,) = apart
                self._set_terms(node, self._adders[v], self._on_each_term(node, ins, v))
            else:
                self._keep(n, node, ins)
        return writer.finished() if self._adders else self._step

    def _clash(self, a: int, b: int) -> bool:
        ours, theirs = self._allowed.get(a), self._allowed.get(b)
        return bool(ours and theirs and ours.isdisjoint(theirs))

    def _regrouped(self, add: Node, ins: Sequence[int]) -> list[int]:
        """The terms of a sum, each added to the first of the others that it doesn't clash with."""
        parts: list[int] = []
        for v, now in zip(add.ins, ins, strict=True):
            for term in self._terms.get(v, [now]):
                i = next((i for i, part in enumerate(parts) if not self._clash(part, term)), None)
                if i is None:
                    parts.append(term)
                else:
                    parts[i] = self._added(add, term, parts[i], term)
        return parts

    def _on_each_term(self, node: Node, ins: Sequence[int], v: int) -> list[int]:
        """The results of a linear node on each term of its operand `v`."""
        parts: list[int] = []
        for term in self._terms[v]:
            own = [term if u == v else now for u, now in zip(node.ins, ins, strict=True)]
            parts += self._writer.copy(node, own)
            self._note_axes(node, own, parts[-1])
        return parts

    def _set_terms(self, node: Node, add: Node, parts: list[int]) -> None:
        """Their total is dead code, unless it is small or meets a node that needs it."""
        result, total = node.outs[0], parts[0]
        for part in parts[1:]:
            total = self._added(add, result, total, part)
        self._writer.now[result], self._adders[result] = total, add
        if len(parts) > 1 and all(self._allowed.get(part) for part in parts):
            self._terms[result] = parts

    def _keep(self, n: int, node: Node, ins: Sequence[int]) -> None:
        self._writer.keep(n, ins)
        if node.outs:
            old = node.outs[0]
            new = self._writer.now.get(old, old)
            if old in self._allowed:
                self._allowed[new] = self._allowed[old]
            self._note_axes(node, ins, new)

    def _added(self, add: Node, like: int, a: int, b: int) -> int:
        (total,) = self._writer.copy(dataclasses.replace(add, outs=(like,)), (a, b))
        if limits := [self._allowed[v] for v in (a, b) if v in self._allowed]:
            self._allowed[total] = limits[0] & limits[-1]
        return total

    def _note_axes(self, node: Node, ins: Sequence[int], result: int) -> None:
        """Notes the long axes along which a result can be cut, if an operand limits them."""
        limits = [(i, self._allowed[v]) for i, v in enumerate(ins) if v in self._allowed]
        if limits and not node.flops and len(long := _long_axes(self._graph, result)) > 1:
            splits = ops.splits(node, self._graph.values)
            fits = (s.outs[0] for s in splits if all(s.ins[i] in axes for i, axes in limits))
            self._allowed.setdefault(result, {d for d in fits if d in long})


def _searches_for_maxima(graph: Graph, nodes: Sequence[int]) -> dict[int, set[int]]:
    """The masks of where a matrix has its maxima or minima, with the long axes that those keep."""
    reduced: dict[int, Sequence[int]] = {}
    found = {}
    for node in (graph.nodes[n] for n in nodes):
        if node.op in ("reduce_max", "reduce_min") and len(_long_axes(graph, node.ins[0])) > 1:
            reduced[node.outs[0]] = node.params["axes"]
        elif node.op in ops.VIEWS and node.ins[0] in reduced:
            reduced[node.outs[0]] = reduced[node.ins[0]]
        elif node.op == "eq" and node.ins[1] in reduced:
            found[node.outs[0]] = set(_long_axes(graph, node.outs[0])) - set(reduced[node.ins[1]])
    return found
