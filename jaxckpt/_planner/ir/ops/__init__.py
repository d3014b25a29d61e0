"""One record for each primitive that the planner knows. Any other primitive is a black box.

To add a primitive, add its `Rule` to the file of its family. Nothing else names it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.ir.ops import (
    control,
    elementwise,
    indexing,
    kernels,
    products,
    reductions,
    shapes,
)
from jaxckpt._planner.ir.ops.record import SUM, Fusion, Rule, Site, Split

RULES: dict[str, Rule] = {
    **control.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **kernels.RULES,
    **products.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
_BLACK_BOX = Rule()


def rule(op: str) -> Rule:
    return RULES.get(op, _BLACK_BOX)


def _fused_as(*kinds: Fusion) -> frozenset[str]:
    return frozenset(op for op, record in RULES.items() if record.fusion in kinds)


# Sets, as the solver asks these questions in its innermost loops.
ALIASES = _fused_as(Fusion.ALIAS)
VIEWS = _fused_as(Fusion.ALIAS, Fusion.VIEW)
ELEMENTWISE = _fused_as(Fusion.ELEMENTWISE)
FUSIBLE = VIEWS | ELEMENTWISE | _fused_as(Fusion.INDEXED)
REDUCTIONS = _fused_as(Fusion.REDUCTION)
COSTLY = frozenset(op for op, record in RULES.items() if record.costly)


def splits(node: Node, values: Sequence[Value]) -> list[Split]:
    """The ways to divide a node's work."""
    if node.effectful:
        return []
    site = Site.of(node, values)
    found = list(rule(node.op).splits(site))
    if all(result.is_summable for result in site.results):
        return found
    return [split for split in found if SUM not in split.outs]


def pieces(
    nodes: Iterable[Node], values: Sequence[Value], axes: Mapping[int, int]
) -> Iterator[int]:
    """For each node that works in blocks, how many it has along the sliced `axes`."""
    for node in nodes:
        if count := rule(node.op).pieces:
            split = Split(tuple(map(axes.get, node.ins)), tuple(map(axes.get, node.outs)))
            if split in splits(node, values):
                yield count(Site.of(node, values), split)


def resized_params(node: Node, old: Sequence[Value], new: Sequence[Value]) -> dict[str, Any]:
    """The node's parameters once its values have shrunk from `old` to `new`."""
    resize = rule(node.op).resize
    return {**node.params, **(resize(Site.of(node, old), Site.of(node, new)) if resize else {})}
