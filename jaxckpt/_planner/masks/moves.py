"""Masks through the nodes that move elements along the very axes that the masks vary on.

Shifting the labels by one, or gathering the nodes at the ends of edges, moves the mask too. Each of
these primitives adds up some elements of its operands for each of its results. So run on zeros and
ones, it says which results a marked element reaches, and its transpose says the reverse.
"""

from collections.abc import Mapping, Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.masks.algebra import NOWHERE, Kind, Mask, Move, Term, axes_of, long_axes
from jaxckpt._planner.masks.sources import Sources

# A maximum over segments reads the same rows as their sum does.
SCATTERS = ("scatter-add", "scatter-max", "scatter-min")
_MOVES = frozenset({
    "concatenate", "cumsum", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "rev",
    "slice", "split", "stack", "tile", "unstack", *SCATTERS,
})  # fmt: skip
CONVOLUTION = "conv_general_dilated"
# The transposes of a slice and of a gather, each with the place of the rows that it puts back.
_SPREADS_ROWS = {"pad": 0, "dynamic_update_slice": 1, "scatter-add": 2}


def moved_operands(node: Node) -> range:
    """The places of the operands that a node moves. The others are indices."""
    rule = ops.rule("scatter-add" if node.op in SCATTERS else node.op)
    return range(len(node.ins))[rule.additive]


def moved(sources: Sources, n: int, masks: Sequence[Mask], wanted: int) -> Mask | None:
    """The mask of an operand from those of the results, or of a result from those of the operands.

    Args:
        sources: The step.
        n: The node.
        masks: Those of its results, or those of its `moved_operands`.
        wanted: A place among its operands and results.

    Returns:
        None if following the node's independent axes says as much.
    """
    node = sources.graph.nodes[n]
    if node.op not in _MOVES:
        return None
    touched, own = (*node.ins, *node.outs), moved_operands(node)
    indices = [i for i in range(len(node.ins)) if i not in own]
    if not sources.known.issuperset(node.ins[i] for i in indices):
        return None
    space, places = sources.space(node), own
    if wanted < len(node.ins):
        places = range(len(node.ins), len(touched))
    pairs = zip(masks, places, strict=True)
    varying = set(axes_of(*(space.lifted(mask, place) for mask, place in pairs)))
    arrays = (space.axes[i] for i in range(len(touched)) if i not in indices and space.axes[i])
    shared = space.independent.intersection(*arrays)
    picks = _picks_few_rows(sources, node)
    of_batch = picks or sources.algebra.of_batch(*masks)
    # A mask can't vary along an axis of one row, and yet it matters where that row is put.
    shapes = _shapes(sources, node, set())
    ones = {
        j for i in places for j, size in zip(space.axes[i], shapes[i], strict=True) if size == 1
    }
    if varying <= shared and not picks and not (of_batch and ones - shared):
        return None
    # The indices may differ along an axis that no mask varies on.
    spare = set(shared).difference(varying, *(space.axes[i] for i in indices))
    shapes = _shapes(sources, node, spare)
    # An associative scan joins its last rows to an array of none.
    if 0 in shapes[wanted] or (node.op != "concatenate" and any(0 in shape for shape in shapes)):
        return None
    axes = long_axes(shapes[wanted])
    if not axes or any((touched[wanted], d) in sources.features for d in axes):
        return None
    extents = tuple(shapes[wanted][d] for d in axes)
    term = Term(Kind.MOVED, extents, tuple(masks), Move(n, shapes, wanted), of_batch)
    return sources.algebra.mask(term, axes)


def _shapes(sources: Sources, node: Node, spare: set[int]) -> tuple[tuple[int, ...], ...]:
    """Those of a node's operands and results, with an extent of 1 along the `spare` joint axes."""
    shapes = (sources.graph.values[v].shape for v in (*node.ins, *node.outs))
    return tuple(
        tuple(1 if joint in spare else size for joint, size in zip(axes, shape, strict=True))
        for axes, shape in zip(sources.space(node).axes, shapes, strict=True)
    )


def _picks_few_rows(sources: Sources, node: Node) -> bool:
    """Whether a node, or what it is the transpose of, leaves out most rows.

    A reward model gathers each example's last token, and a classifier slices off its first.
    """
    values = sources.graph.values
    if node.op in ("slice", "dynamic_slice", "gather"):
        table, rows = node.ins[0], node.outs[0]
    elif node.op in _SPREADS_ROWS:
        table, rows = node.outs[0], node.ins[_SPREADS_ROWS[node.op]]
    else:
        return False
    if rows not in sources.computed:
        return False
    if node.op in ("gather", "scatter-add") and sources.is_of_batch(node.ins[1]):
        return 2 * values[rows].elements <= values[table].elements
    return (values[table].shape, values[rows].shape) in sources.picks


def convolved(sources: Sources, n: int, masks: Mapping[int, Mask]) -> Mask | None:
    """The mask of a convolution's image or result, from those at its other two places.

    Run on zeros and ones with one channel, a convolution says which results the marked elements
    reach. That holds for its two transposes too, which are convolutions themselves.

    Returns:
        None if it is no convolution, or no mask varies along an axis that it slides on.
    """
    node, algebra = sources.graph.nodes[n], sources.algebra
    if node.op != CONVOLUTION or NOWHERE in masks.values():
        return None
    space = sources.space(node)
    layouts = zip(space.axes, node.params["dimension_numbers"], strict=True)
    sliding = {axes[d] for axes, layout in layouts for d in layout[2:]}
    lifted = {i: sources.without_features(node, space.lifted(m, i)) for i, m in masks.items()}
    told = (factor for mask in lifted.values() for factor in mask if algebra.of_batch([factor]))
    varying = set(axes_of(frozenset(told)))
    kept = sliding | (varying & space.independent)
    if sliding.isdisjoint(varying):
        return None
    shapes = _shapes(sources, node, {j for axes in space.axes for j in axes} - kept)
    (wanted,) = {0, 1, 2}.difference(masks)
    if any(0 in shape for shape in shapes) or not (axes := long_axes(shapes[wanted])):
        return None
    operands = tuple(
        space.lowered(algebra, frozenset(f for f in lifted[i] if kept.issuperset(f.axes)), i)
        for i in sorted(masks)
    )
    extents = tuple(shapes[wanted][d] for d in axes)
    return algebra.mask(Term(Kind.MOVED, extents, operands, Move(n, shapes, wanted), True), axes)
