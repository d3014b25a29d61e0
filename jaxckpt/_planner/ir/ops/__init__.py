"""One record for each primitive that the planner knows. Any other primitive is a black box.

To add a primitive, add its `Rule` to the file of its family. A record holds only for the
parameters that it declares: an equation with others gets another `op`, and so is a black box too.
See `frontend/proved.py`.
"""

import collections
import math
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxckpt._planner.ir.graph import Node, Value
from jaxckpt._planner.ir.ops import (
    calls,
    control,
    declared,
    elementwise,
    indexing,
    kernels,
    linalg,
    parameters,
    products,
    reductions,
    shapes,
    unsliced,
)
from jaxckpt._planner.ir.ops.record import (
    NONE,
    SUM,
    EdgeFill,
    Fusion,
    Rule,
    Site,
    Slide,
    Split,
    Tap,
)

RULES: dict[str, Rule] = {
    **calls.RULES,
    **control.RULES,
    **declared.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **kernels.RULES,
    **linalg.RULES,
    **products.RULES,
    **reductions.RULES,
    **shapes.RULES,
}
_BLACK_BOX = Rule()
# The op of an equation that no record is proved for is this, and then its primitive's name.
UNPROVED = "unproved "

_OPS_OF_PRIMITIVE = collections.defaultdict[str, list[str]](list)
for _op, _record in RULES.items():
    _OPS_OF_PRIMITIVE[_record.primitive or _op].append(_op)


def op_for(primitive: str, params: Mapping[str, Any]) -> str:
    """The first of a primitive's records that is proved for these parameters, by its name."""
    if primitive not in _OPS_OF_PRIMITIVE:
        return primitive
    for op in _OPS_OF_PRIMITIVE[primitive]:
        if not parameters.unproved(RULES[op].params, params):
            return op
    return UNPROVED + primitive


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
CALLS = frozenset(op for op, record in RULES.items() if record.calls)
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


# These come to no harm on the stray elements of a window. A loop might not end on them, and a
# kernel might read out of bounds.
_HARDY = frozenset(
    op
    for family in (elementwise, indexing, linalg, products, reductions, shapes)
    for op in family.RULES
)


def slides(node: Node, values: Sequence[Value]) -> list[Slide]:
    """The ways to divide a node's work among tiles. Its plain splits come first."""
    record, site = rule(node.op), Site.of(node, values)
    types = (*site.operands, *site.results)
    if node.effectful or not (record.slides or node.op in _HARDY):
        return []
    found = []
    for ins, outs in splits(node, values):
        extents = [
            0 if a in (None, SUM) else x.shape[a] for x, a in zip(types, ins + outs, strict=True)
        ]
        count = math.gcd(*extents) or 1
        taps = [Tap(0, extent // count, extent // count) for extent in extents]
        if SUM in outs:
            # Zeros add nothing to a sum, if the node is linear in them.
            if set(outs) != {SUM} or not (record.multiplicative or record.additive != NONE):
                continue
            for i in set(range(len(ins))).difference(range(len(ins))[record.indices]):
                taps[i] = taps[i]._replace(fill=EdgeFill.ZERO)
        found.append(Slide(ins, outs, count, tuple(taps)))
    if record.slides:
        summable = all(result.is_summable for result in site.results)
        found += (slide for slide in record.slides(site) if summable or SUM not in slide.outs)
    # An empty array has no rate, and keys can't be padded.
    unfit = [not value.elements or value.dtype.startswith("key<") for value in types]
    return [
        slide
        for slide in found
        if not any(
            bad and a is not None for bad, a in zip(unfit, slide.ins + slide.outs, strict=True)
        )
    ]


def why_unproved(node: Node) -> unsliced.Why | None:
    """What to say of a node whose primitive has a record, though not for these parameters."""
    if not node.op.startswith(UNPROVED):
        return None
    ops = _OPS_OF_PRIMITIVE.get(node.op.removeprefix(UNPROVED), ())
    lacking = (parameters.unproved(RULES[op].params, node.params) for op in ops)
    keys = min(lacking, key=len, default=())
    settings = " and ".join(f"{key}={reprlib.repr(node.params[key])}" for key in keys)
    return unsliced.unproved(settings) if keys else unsliced.NAMESAKE


def why_unsliced(op: str) -> unsliced.Why | None:
    """What to say of a node with no split, unless its rule is complete and it just has none."""
    return unsliced.REASONS.get(op, None if op in _HARDY else unsliced.UNKNOWN)


def pieces(
    nodes: Iterable[Node], values: Sequence[Value], axes: Mapping[int, int]
) -> Iterator[int]:
    """For each node that works in blocks, how many it has along the sliced `axes`."""
    for node in nodes:
        if count := rule(node.op).pieces:
            split = Split(
                tuple(map(axes.get, node.ins)), tuple(axes.get(v, SUM) for v in node.outs)
            )
            if split in splits(node, values):
                yield count(Site.of(node, values), split)


def resized_params(
    node: Node, old: Sequence[Value], new: Sequence[Value], tiled: Node | None = None
) -> dict[str, Any]:
    """The node's parameters once its values have shrunk from `old` to `new`, and it is `tiled`."""
    resize = rule(node.op).resize
    if resize is None:
        return dict(node.params)
    return {**node.params, **resize(Site.of(node, old), Site.of(tiled or node, new))}
