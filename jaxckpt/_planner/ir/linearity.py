"""Which values are linear functions of others.

A linear node may be applied to each term of a sum in place of the total, and may run on a
cotangent of 1 and be scaled afterwards. A gradient-clipping rule, for one, allows neither.
"""

from collections.abc import Container, Iterable, Iterator

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node

_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)
# The operands in which each primitive is jointly linear.
_ADDITIVE = {
    **dict.fromkeys(ops.VIEWS, _FIRST),
    **dict.fromkeys(("add", "add_any", "sub", "neg", "concatenate", "stack", "pad"), _ALL),
    **dict.fromkeys(("slice", "split", "unstack", "rev", "tile", "cumsum", "reduce_sum"), _ALL),
    **dict.fromkeys(("reduce_window_sum", "sharding_constraint", "reduce_precision"), _ALL),
    **dict.fromkeys(("div", "convert_element_type", "dynamic_slice", "gather"), _FIRST),
    **dict.fromkeys(("scatter-add", "scatter"), slice(0, 3, 2)),
    **dict.fromkeys(("pvary", "reshard", "psum", "psum_invariant"), _ALL),
    **dict.fromkeys(("all_gather", "reduce_scatter"), _ALL),
    "select_and_scatter_add": _FIRST,
    "dynamic_update_slice": slice(2),
    "select_n": _REST,
    "carry": _ALL,
    "stacked": _ALL,
}
_MULTIPLICATIVE = ("mul", "dot_general", "conv_general_dilated")


def relations(graph: Graph, nodes: Iterable[int]) -> Iterator[Node]:
    """`nodes` in order, with each loop opened into its body and a link for each port."""
    for n in nodes:
        node = graph.nodes[n]
        if node.loop is None:
            yield node
            continue
        ports, body = node.half()
        yield from (Node("carry", (c.initial, c.leave), (c.enter,)) for c in ports.carries)
        yield from (Node("stacked", (whole,), (one,)) for whole, one in ports.xs)
        yield from relations(graph, body)
        yield from (Node("stacked", (one,), (whole,)) for whole, one in ports.ys)
        yield from (Node("carry", (c.initial, c.leave), (c.final,)) for c in ports.carries)


def dependents(links: list[Node], sources: Iterable[int]) -> set[int]:
    """`sources`, and each value that `links` compute from them."""
    found, count = set(sources), -1
    while count != len(found):
        count = len(found)
        for node in links:
            if not found.isdisjoint(node.ins):
                found.update(node.outs)
    return found


def is_linear(graph: Graph, node: Node, varying: Container[int]) -> bool:
    """Whether the node is linear in those of its operands that are `varying`."""
    positions = [i for i, v in enumerate(node.ins) if v in varying]
    if not positions:
        return True
    if node.effectful or not all("float" in graph.values[v].dtype for v in node.outs):
        return False
    if node.op in _MULTIPLICATIVE:
        return len(positions) == 1
    linear = range(len(node.ins))[_ADDITIVE.get(node.op, slice(0))]
    return all(i in linear for i in positions) and all(
        i in positions or graph.values[node.ins[i]].zero for i in linear
    )


def can_run_early(graph: Graph, nodes: Iterable[int]) -> bool:
    """Whether `nodes` may run before the loss's cotangent is known, on a cotangent of 1."""
    links = list(relations(graph, nodes))
    scaled = dependents(links, [graph.cotangent])
    # A loss scale that arrived afterwards would come too late to keep float16 from underflowing.
    return all(graph.values[v].dtype != "float16" for v in scaled) and all(
        is_linear(graph, node, scaled) for node in links
    )
