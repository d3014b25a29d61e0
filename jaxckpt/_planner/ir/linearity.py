"""Which values are linear functions of others.

    total = sum(parts);  y = 2 * total      linear: each slice may give `2 * part`
    total = sum(parts);  y = total + 1      not linear: each slice would add the 1 again

A linear node may be applied to each slice's part of a sum in place of the total, and may run on a
cotangent of 1 and be scaled afterwards. That is proved from the primitives' records, which list
what is allowed: rounding, a fill value or an integer that wraps is not linear.
"""

from collections.abc import Container, Iterable, Iterator

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node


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
        results: dict[int, tuple[int, ...]] = {}
        for whole, one in ports.ys:
            results[whole] = (*results.get(whole, ()), one)
        finals = {c.final: (c.initial, c.leave) for c in ports.carries}
        for op, ends in ("stacked", results), ("carry", finals):
            op = "chosen" if ports.control else op
            yield from (Node(op, ports.control + ins, (v,)) for v, ins in ends.items())


def dependents(links: list[Node], sources: Iterable[int]) -> set[int]:
    """`sources`, and each value that `links` compute from them."""
    found, count = set(sources), -1
    while count != len(found):
        count = len(found)
        for node in links:
            if not found.isdisjoint(node.ins):
                found.update(node.outs)
    return found


def cotangents(graph: Graph) -> set[int]:
    """The values that depend on the loss's cotangent."""

    def find() -> set[int]:
        nodes = dict.fromkeys(n for step in graph.steps for n in step.backward)
        return dependents(list(relations(graph, nodes)), [graph.cotangent])

    return graph.remember(find, "cotangents")


def is_linear(
    graph: Graph, node: Node, varying: Container[int], *, rounding: Container[str] = ()
) -> bool:
    """Whether a node is linear in those of its operands that are `varying`.

    Args:
        graph: The graph.
        node: The node.
        varying: The values that it must be linear in.
        rounding: The dtypes to which it may round a float all the same.
    """
    positions = [i for i, v in enumerate(node.ins) if v in varying]
    if not positions:
        return True
    rule, site = ops.rule(node.op), ops.Site.of(node, graph.values)
    types = (*(site.operands[i] for i in positions), *site.results)
    if node.effectful or not all(value.is_float and value.is_summable for value in types):
        return False
    if node.op == "convert_element_type" and site.results[0].dtype in rounding:
        return True
    if rule.exact and not rule.exact(site):
        return False
    if rule.multiplicative:
        return len(positions) == 1
    linear = range(len(node.ins))[rule.additive]
    return all(i in linear for i in positions) and all(
        i in positions or site.operands[i].zero for i in linear
    )


def can_run_early(graph: Graph, nodes: Iterable[int]) -> bool:
    """Whether `nodes` may run before the loss's cotangent is known, on a cotangent of 1.

    They run again if it turns out to be another, unless `scales` holds. So they must have no
    effect, and no use for a loss scale, with which they would always run twice.
    """
    scaled = cotangents(graph)
    reached = [node for node in relations(graph, nodes) if not scaled.isdisjoint(node.ins)]
    return not any(node.effectful or _needs_a_scale(graph, node) for node in reached)


def _needs_a_scale(graph: Graph, node: Node) -> bool:
    """Whether a node gives, or works in, floats of a short range."""
    site = ops.Site.of(node, graph.values)
    return any(x.has_short_range for x in site.results) or ops.rule(node.op).short_range(site)


def scales(graph: Graph, nodes: Iterable[int]) -> bool:
    """Whether what `nodes` compute on a cotangent of 1 can be scaled to another afterwards."""
    scaled = cotangents(graph)
    # These have the range of float32, so they round as well before the scaling as after it.
    rounding = ("float32", "bfloat16")
    return all(
        is_linear(graph, node, scaled, rounding=rounding) and not _needs_a_scale(graph, node)
        for node in relations(graph, nodes)
        if not scaled.isdisjoint(node.ins)
    )
