"""Masks through the nodes that move elements along the very axes that the masks vary on.

Shifting the labels by one, or gathering the nodes at the ends of edges, moves the mask too. Each of
these primitives adds up some elements of its operands for each of its results. So run on zeros and
ones, it says which results a marked element reaches, and its transpose says the reverse.
"""

from collections.abc import Sequence

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node
from jaxckpt._planner.masks.algebra import Kind, Mask, Move, Term, axes_of, long_axes
from jaxckpt._planner.masks.sources import Sources

# A maximum over segments reads the same rows as their sum does.
SCATTERS = ("scatter-add", "scatter-max", "scatter-min")
_MOVES = frozenset({
    "concatenate", "cumsum", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "rev",
    "slice", "split", "stack", "tile", "unstack", *SCATTERS,
})  # fmt: skip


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
    graph, node = sources.graph, sources.graph.nodes[n]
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
    if varying <= shared and not picks:
        return None
    # The indices may differ along an axis that no mask varies on.
    spare = shared.difference(varying, *(space.axes[i] for i in indices))
    shapes = tuple(
        tuple(
            1 if j in spare else size for j, size in zip(axes, graph.values[v].shape, strict=True)
        )
        for v, axes in zip(touched, space.axes, strict=True)
    )
    if any(0 in shape for shape in shapes):
        return None
    axes = long_axes(shapes[wanted])
    of_batch = picks or sources.algebra.of_batch(*masks)
    if not axes or any((touched[wanted], d) in sources.features for d in axes):
        return None
    extents = tuple(shapes[wanted][d] for d in axes)
    term = Term(Kind.MOVED, extents, tuple(masks), Move(n, shapes, wanted), of_batch)
    return sources.algebra.mask(term, axes)


def _picks_few_rows(sources: Sources, node: Node) -> bool:
    """Whether a gather, or its transpose, leaves out most rows: only the last tokens are scored."""
    if node.op not in ("gather", "scatter-add") or not sources.is_of_batch(node.ins[1]):
        return False
    table, rows = node.ins[0], node.outs[0]
    if node.op == "scatter-add":
        table, rows = rows, node.ins[2]
    values = sources.graph.values
    return rows in sources.computed and 2 * values[rows].elements <= values[table].elements
