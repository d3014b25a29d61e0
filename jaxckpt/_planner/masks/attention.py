"""Dead rows through the two passes of a fused attention kernel.

A live query needs the keys that it sees, and only those keys get a gradient from it. Masks here lie
on the scores' axes: (batch, heads, queries, keys).
"""

from typing import NamedTuple

from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.masks.algebra import EVERYWHERE, Kind, Mask, Term, both, long_axes
from jaxckpt._planner.masks.softmax import Filled, bias_fill, is_followed, least_fill
from jaxckpt._planner.masks.sources import Sources

# Those of jaxckpt's own kernel, which can be told its live queries.
OURS = ("attention_forward", "attention_backward")
_CUDNN = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")
# From the axes of the scores to those of an array.
AxisMap = dict[int, int]
QUERIES: AxisMap = {0: 0, 2: 1}
KEYS: AxisMap = {0: 0, 3: 1}
_SCORES: AxisMap = {0: 0, 2: 2}
# A log-sum-exp, or a highest score, that gives every key a weight of 0.
_NO_WEIGHT = 2.0**30


class Operand(NamedTuple):
    """An operand that has dead rows: its place, its axes, and what may stand in those rows."""

    place: int
    axes: AxisMap
    fill: float = 0.0


class Pass(NamedTuple):
    """One pass of a kernel.

    Attributes:
        seen: The keys that bear on each query.
        results: The axes of each result that has rows.
        cotangent: Its place among the operands, if this is the backward pass.
    """

    seen: Mask
    operands: tuple[Operand, ...]
    results: tuple[AxisMap, ...]
    cotangent: int | None


_QKV = Operand(0, QUERIES), Operand(1, KEYS), Operand(2, KEYS)
_GRADIENTS = QUERIES, KEYS, KEYS


def pass_of(sources: Sources, node: Node) -> Pass | None:
    """What a node does with its rows, if it is a fused kernel that is known well enough."""
    if node.op in OURS:
        return _ours(sources, node)
    return _cudnn(sources, node) if node.op in _CUDNN else None


def _ours(sources: Sources, node: Node) -> Pass:
    kernel, last = node.params["kernel"], len(node.ins) - 1
    x, seen = kernel.operands(node.ins), EVERYWHERE
    deep = kernel.fill is None or kernel.fill.value <= least_fill(sources.graph.values[x.q])
    if deep and sources.known.issuperset(x.masks):
        pairs = zip(x.biases, kernel.biases, strict=True)
        fills = [
            bias_fill(sources, v, subtracted=how.factor < 0) if abs(how.factor) >= 0.01 else None
            for v, how in pairs
        ]
        followed = (is_followed(sources, *pair) for pair in zip(x.biases, fills, strict=True))
        spreads = kernel.empty is not None and kernel.empty.name not in ("ZERO", "NAN")
        shown = [_band(sources, node, kernel.left, kernel.right)]
        shown += (sources.test(v, "ne") for v in x.masks)
        # A mask that is one boolean has no factor, and yet may hide every key.
        if all(shown[1:]) and all(followed):
            seen = _seen(sources, both(*shown), fills, spreads=spreads)
    operands = (*_QKV, *(Operand(3 + i, _SCORES) for i in range(len(x.biases))))
    if x.cotangent is None:
        return Pass(seen, operands, (QUERIES,) * 3, None)
    fills = enumerate((0.0, _NO_WEIGHT, 1.0), last - 3)
    saved = (Operand(place, QUERIES, fill) for place, fill in fills)
    return Pass(seen, (*operands, *saved), _GRADIENTS, last)


def _cudnn(sources: Sources, node: Node) -> Pass | None:
    """JAX's own call. Its lengths only hide more keys, and a query that sees none gets nothing."""
    params, shapes = node.params, [sources.graph.values[v].shape for v in node.ins]
    # With offsets or pages, an example's rows are not where its place in the batch says.
    if params["layout"] or params.get("score_mod") or shapes[6] + shapes[8] != (0, 0):
        return None
    causal = params["mask_type"].name in ("CAUSAL", "PADDING_CAUSAL")
    band = _band(sources, node, None, 0) if causal and shapes[0][1] == shapes[1][1] else EVERYWHERE
    # Behind lengths or a window, the keys that a bias shows may all be hidden.
    is_plain = params["mask_type"].name in ("NO_MASK", "CAUSAL") and (band or not causal)
    has_bias = len(shapes[3]) == 4 and is_plain and not params["sliding_window_length"]
    fills = [bias_fill(sources, node.ins[3], subtracted=False)] if has_bias else []
    seen = _seen(sources, band, fills, spreads=False)
    if node.op == _CUDNN[0]:
        return Pass(seen, _QKV, (QUERIES, _SCORES)[: len(node.outs)], None)
    saved = Operand(10, _SCORES, _NO_WEIGHT), Operand(11, QUERIES)
    return Pass(seen, (*_QKV, *saved), _GRADIENTS, 12)


def _band(sources: Sources, node: Node, left: int | None, right: int | None) -> Mask:
    shape = tuple(sources.graph.values[v].shape[1] for v in node.ins[:2])
    if (left, right) == (None, None) or len(long_axes(shape)) < 2:
        return EVERYWHERE
    return sources.algebra.mask(Term(Kind.BAND, shape, (), (left, right)), (2, 3))


def _seen(sources: Sources, shown: Mask, fills: list[Filled | None], *, spreads: bool) -> Mask:
    """The keys with any weight. If it `spreads`, a query that is shown none has them all."""
    algebra, perhaps, surely = sources.algebra, shown, shown
    for fill in filter(None, fills):
        perhaps, surely, spreads = both(perhaps, fill.perhaps), both(surely, fill.surely), True
    if not spreads or not surely:
        return perhaps
    return algebra.any((perhaps, algebra.opposite(algebra.any((surely,), (3,)))), ())


def on_scores(sources: Sources, mask: Mask, axes: AxisMap) -> Mask:
    """An array's mask, on the axes of the scores."""
    return sources.algebra.projected(mask, {own: joint for joint, own in axes.items()})


def reached(sources: Sources, found: Pass, queries: Mask, axes: AxisMap) -> Mask:
    """The rows of an array that some `queries` reach."""
    return sources.algebra.projected(both(queries, found.seen) if axes is KEYS else queries, axes)
