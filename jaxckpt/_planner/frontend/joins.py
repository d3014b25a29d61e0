"""Letting slices of the batch pass through a concatenation along the batch's own axis.

A mixture of experts joins the router logits of all its layers before it takes a statistic:

    rows = concatenate([a, b])      a0 a1 a2 b0 b1 b2
    softmax(rows).sum(0)

A slice of the batch is then two ranges of `rows`, far apart, so nothing can be sliced. But what
follows works on each row alone and then adds them up, which gives the same in any order. So the
rows are interleaved instead, and each slice of the batch is one range again:

    rows = interleave([a, b])       a0 b0 a1 b1 a2 b2

The axis is followed to all the nodes that are indifferent to the order. They stay as they are.
Values that enter those nodes are interleaved too, and values that leave are put back in order.
Stacked layers that are merged by a reshape, and masks that are tiled, are joins as well.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxckpt._planner import tuning
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.rewriting import Halves, Writer
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.following import Followed, cut_values, follow
from jaxckpt._planner.ir.graph import Graph, Node, by_value

# A value that has to be put back in order is whole. It may have this share of the join's bytes.
_LEFT_WHOLE = 1 / 8


class _RowOrder(NamedTuple):
    """An order of rows: the first of `blocks` equal parts of each piece, then the second, ..."""

    sizes: tuple[int, ...]

    @property
    def blocks(self) -> int:
        return math.gcd(*self.sizes)

    def along(self, extent: int) -> tuple[int, ...]:
        """The pieces of an axis that has a whole number of elements for each row."""
        return tuple(size * extent // sum(self.sizes) for size in self.sizes)


def _resized(x: Any, axis: int, *extents: int, replaced: int = 1) -> Any:
    """`x` reshaped, with `extents` in the place of `replaced` axes from `axis`."""
    return x.reshape(*x.shape[:axis], *extents, *x.shape[axis + replaced :])


def _interleave(order: _RowOrder, axis: int, *pieces: Any) -> list[Any]:
    blocks = [_resized(x, axis, order.blocks, x.shape[axis] // order.blocks) for x in pieces]
    extent = sum(x.shape[axis] for x in pieces)
    return [_resized(lax.concatenate(blocks, axis + 1), axis, extent, replaced=2)]


def _take_apart(order: _RowOrder, axis: int, x: Any) -> list[Any]:
    """The pieces of an interleaved array."""
    sizes = order.along(x.shape[axis])
    x = _resized(x, axis, order.blocks, x.shape[axis] // order.blocks)
    blocks = lax.split(x, [size // order.blocks for size in sizes], axis + 1)
    return [_resized(y, axis, size, replaced=2) for y, size in zip(blocks, sizes, strict=True)]


def _swapped(axis: int, leading: tuple[int, int], joined: Any, shape: Any, x: Any) -> list[Any]:
    """Swaps the two `leading` parts of an axis of `joined`. It takes and gives any shape."""
    rest = joined[axis] // math.prod(leading)
    parts = x.reshape(*joined[:axis], *leading, rest, *joined[axis + 1 :])
    return [parts.swapaxes(axis, axis + 1).reshape(shape)]


def interleaved(builder: Builder, step: Halves) -> Halves:
    """`step`, with the rows of its joins along the batch interleaved."""
    graph, tried = builder.graph, set[int]()
    while found := next(_candidates(graph, step, tried), None):
        step = _Rewriter(builder, step, *found).rewritten()
    return step


def _candidates(
    graph: Graph, step: Halves, tried: set[int]
) -> Iterator[tuple[_RowOrder, Followed]]:
    """The joins that are worth interleaving, each with the nodes that are indifferent to it."""
    joins = [(v, order) for v, order in _joins(graph, step) if v not in tried]
    live = graph.needed(step.nodes, step.results) if joins else ()
    touching = by_value((n, graph.nodes[n].ends) for n in live)
    for v, order in joins:
        if v in tried or not touching[v]:
            continue
        splits = functools.partial(_indifferent, graph, sum(order.sizes))
        found = follow(graph.nodes, (v, 0), touching.__getitem__, splits)
        tried.update(found.axes)
        largest = _LEFT_WHOLE * graph.values[v].size
        leaving = (
            u
            for u, axis in found.axes.items()
            for n in touching[u]
            if n not in found.splits and u in graph.nodes[n].ins
            if not _parts_again(graph, graph.nodes[n], order, axis)
        )
        stacked = any(
            graph.nodes[n].op == "reshape" and v in graph.nodes[n].outs for n in touching[v]
        )
        # Products on a scan's merged steps belong to a head, which is better cut along the steps.
        is_head = stacked and any(graph.nodes[n].flops for n in found.splits)
        if found.splits and not is_head and all(graph.values[u].size <= largest for u in leaving):
            yield order, found


def _joins(graph: Graph, step: Halves) -> Iterator[tuple[int, _RowOrder]]:
    """The values whose leading axis joins several results of the model's products."""
    computed: set[int] = set()
    # A roll joins two slices of one value. Tiles can follow that, if its rows stay in order.
    sliced_from: dict[int, int] = {}
    for node in (graph.nodes[n] for n in step.nodes[: step.boundary]):
        if node.op == "slice":
            sliced_from[node.outs[0]] = node.ins[0]
        if node.flops or not computed.isdisjoint(node.ins):
            computed.update(node.outs)
        sizes: Sequence[int] = ()
        if node.op == "concatenate" and node.params["dimension"] == 0:
            if len({sliced_from.get(v, v) for v in node.ins if v in computed}) > 1:
                sizes = [graph.values[v].shape[0] for v in node.ins]
        elif node.op == "reshape" and node.ins[0] in computed:
            sizes = _merged_layers(graph, node, step)
        divides = len(sizes) > 1 and all(sizes) and math.gcd(*sizes) >= tuning.ENOUGH_UNITS
        if divides and 0 not in graph.values[node.outs[0]].sharded:
            yield node.outs[0], _RowOrder(tuple(sizes))


def _merged_layers(graph: Graph, reshape: Node, step: Halves) -> Sequence[int]:
    """The rows of each layer, if a reshape merges a stack's leading axis with its rows."""
    old, new = (graph.values[v].shape for v in (reshape.ins[0], reshape.outs[0]))
    if len(old) < 2 or not new or not old[0] or new[0] % old[0] or new[0] < old[0] ** 2:
        return ()  # With more layers than rows, the leading axis is the better one to slice.
    maker = next(n for n in step.nodes if reshape.ins[0] in graph.nodes[n].outs)
    node = graph.nodes[maker]
    stacks = node.op == "stack" and node.params["axis"] == 0
    stacks |= node.op == "concatenate" and len(node.ins) == old[0] and not node.params["dimension"]
    stacks |= node.op == "scan" and node.params["length"] == old[0]
    return [new[0] // old[0]] * old[0] if stacks else ()


def _indifferent(graph: Graph, rows: int, node: Node, *_: int) -> Iterator[ops.Split]:
    """The splits along which a node gives the same for any order of `rows`."""
    rule = ops.rule(node.op)
    if rule.pieces or rule.opaque or rule.steers or node.params.get("indices_are_sorted"):
        return
    for split in ops.splits(node, graph.values):
        cut = [(graph.values[v], axis) for v, axis in cut_values(node, split)]
        if all(x.size and x.shape[axis] % rows == 0 and axis not in x.sharded for x, axis in cut):
            yield split


def _is_stack(graph: Graph, stack: int, joined: int, order: _RowOrder, axis: int) -> bool:
    """Whether a reshape of a joined value has an axis of its own for the pieces."""
    leading = (*graph.values[joined].shape[:axis], len(order.sizes))
    return len(set(order.sizes)) == 1 and graph.values[stack].shape[: axis + 1] == leading


def _parts_again(graph: Graph, node: Node, order: _RowOrder, axis: int) -> bool:
    """Whether a node undoes a join, as the transpose of one does."""
    if node.op == "reshape":
        return _is_stack(graph, node.outs[0], node.ins[0], order, axis)
    if node.op != "split" or node.params["axis"] != axis:
        return False
    # JAX joins many arrays in groups, and so parts them in groups too.
    ends = itertools.accumulate(order.along(graph.values[node.ins[0]].shape[axis]))
    return set(itertools.accumulate(node.params["sizes"])) <= set(ends)


class _Rewriter:
    """Writes a step again, with the indifferent nodes on interleaved rows."""

    def __init__(self, builder: Builder, step: Halves, order: _RowOrder, found: Followed) -> None:
        self._graph, self._step, self._order, self._found = builder.graph, step, order, found
        self._writer = Writer(builder, step)
        nodes = (self._graph.nodes[n] for n in step.nodes)
        self._makers = {v: node for node in nodes for v in node.outs}
        self._interleaved: dict[int, int] = {}
        # The results of the indifferent nodes, while they exist only in the new order.
        self._only_interleaved: set[int] = set()
        # The results of splits that are joins of several pieces still.
        self._groups: dict[int, list[int]] = {}

    def rewritten(self) -> Halves:
        writer, results = self._writer, set(self._step.results)
        for n, node in writer:
            if n in self._found.splits:
                self._run_interleaved(node, self._found.splits[n])
            elif not self._part(node):
                writer.keep(n, [self._in_order(v) for v in node.ins])
            for v in results.intersection(node.outs):
                self._in_order(v)
        return writer.finished()

    def _run_interleaved(self, node: Node, split: ops.Split) -> None:
        pairs = zip(node.ins, split.ins, strict=True)
        ins = [self._in_order(v) if axis is None else self._entered(v, node) for v, axis in pairs]
        for v, new, axis in zip(node.outs, self._writer.copy(node, ins), split.outs, strict=True):
            if axis == ops.SUM:
                self._writer.now[v] = new
            else:
                self._interleaved[v] = new
                self._only_interleaved.add(v)

    def _in_order(self, v: int) -> int:
        """A value in the order that it had."""
        if v in self._only_interleaved:
            self._only_interleaved.remove(v)
            order, axis = self._order, self._found.axes[v]
            (self._writer.now[v],) = self._writer.apply(
                lambda x: [lax.concatenate(_take_apart(order, axis, x), axis)],
                [self._interleaved[v]],
                self._makers[v],
            )
        return self._writer.now.get(v, v)

    def _entered(self, v: int, reader: Node) -> int:
        """A value with its rows interleaved. If it is a join, that is made from its pieces."""
        if v in self._interleaved:
            return self._interleaved[v]
        graph, order, axis = self._graph, self._order, self._found.axes[v]
        shape, maker = graph.values[v].shape, self._makers.get(v)
        function, ins = functools.partial(_interleave, order, axis), self._pieces(v, axis)
        if maker and maker.op == "reshape" and _is_stack(graph, maker.ins[0], v, order, axis):
            leading = len(order.sizes), order.blocks
            function, ins = functools.partial(_swapped, axis, leading, shape, shape), maker.ins
        elif not ins:
            sizes, ins = order.along(shape[axis]), [v]
            function = lambda x: _interleave(order, axis, *lax.split(x, sizes, axis))  # noqa: E731
        operands = [self._in_order(u) for u in ins]
        (self._interleaved[v],) = self._writer.apply(function, operands, maker or reader)
        return self._interleaved[v]

    def _pieces(self, v: int, axis: int) -> Sequence[int]:
        """The pieces that a value is joined from, if they are those of the order."""
        graph, maker = self._graph, self._makers.get(v)
        shape, pieces = graph.values[v].shape, ()
        if maker and maker.op == "concatenate":
            pieces = maker.ins
        elif maker and maker.op == "tile":
            pieces = maker.ins * len(self._order.sizes)
        wanted = [(*shape[:axis], n, *shape[axis + 1 :]) for n in self._order.along(shape[axis])]
        return pieces if [graph.values[u].shape for u in pieces] == wanted else ()

    def _part(self, node: Node) -> bool:
        """Writes a node that undoes a join, if it is one, so that no joined value is in order."""
        graph, order, writer = self._graph, self._order, self._writer
        v = node.ins[0] if node.ins else -1
        if v in self._groups and node.op == "split":
            return self._part_group(node, self._groups[v])
        if v not in self._interleaved or not _parts_again(graph, node, order, self._found.axes[v]):
            return False
        axis, rows = self._found.axes[v], [self._interleaved[v]]
        if node.op == "split":
            pieces = writer.apply(functools.partial(_take_apart, order, axis), rows, node)
            return self._part_group(node, pieces)
        shapes = graph.values[v].shape, graph.values[node.outs[0]].shape
        unmerge = functools.partial(_swapped, axis, (order.blocks, len(order.sizes)), *shapes)
        (writer.now[node.outs[0]],) = writer.apply(unmerge, rows, node)
        return True

    def _part_group(self, split: Node, pieces: Sequence[int]) -> bool:
        """Gives each result of a split its pieces, if it cuts only between them."""
        graph, axis = self._graph, split.params["axis"]
        ends = [0, *itertools.accumulate(graph.values[u].shape[axis] for u in pieces)]
        cuts = [0, *itertools.accumulate(split.params["sizes"])]
        aligned = ends[-1] == cuts[-1] and set(cuts) <= set(ends) and all(split.params["sizes"])
        if not aligned:
            return False
        for v, (start, stop) in zip(split.outs, itertools.pairwise(cuts), strict=True):
            own = list(pieces[ends.index(start) : ends.index(stop)])
            if len(own) > 1:
                self._groups[v] = own
                own = self._writer.apply(lambda *xs: [lax.concatenate(xs, axis)], own, split)
            self._writer.now[v] = own[0]
        return True
