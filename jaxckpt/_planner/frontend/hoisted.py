"""Putting back together a scan that JAX has split, to hoist a part of it out of an outer loop.

In a loop over layers, each of which maps over blocks of rows, the blocks' offsets and masks are the
same for every layer. JAX computes them once, in a scan of their own:

    masks = scan(mask_of, offsets)                      outside the loop over layers
    scan(attend, (rows, masks))                         inside it

A checkpoint's repeat computes them in place. The two are seen to be the same once both do.
"""

from collections.abc import Container
from typing import NamedTuple

from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.unopened import Control, Role, control_of, runs_alike
from jaxckpt._planner.ir.graph import SCAN, Node


class Whole(NamedTuple):
    """A body with its hoisted parts, and for each carry of those, its final value outside."""

    control: Control
    finals: dict[int, int]


def with_hoisted(builder: Builder, node: Node, local: Container[int]) -> Whole:
    """The body of a node, in a scope that makes the `local` values."""
    control, finals = control_of(node), dict[int, int]()
    while node.op == SCAN and (part := _hoisted_part(builder, node, control, local)):
        # The part may still run outside, so its carries need other names here.
        hoisted = control_of(part)
        names = {v: builder.value(builder.avals[v]) for v in hoisted.carries}
        finals.update((new, old) for old, new in names.items())
        hoisted = hoisted.renamed(names)
        control = control._replace(
            parts=(hoisted.parts[0] + control.parts[0],),
            carries={**control.carries, **hoisted.carries},
        )
    return Whole(control, finals)


def _hoisted_part(
    builder: Builder, node: Node, control: Control, local: Container[int]
) -> Node | None:
    """A scan outside whose rows a body reads, and which comes from the same call by the user."""
    for port in control.reads:
        maker = builder.producers.get(port.value)
        if port.role is not Role.PART or port.value in local or maker is None:
            continue
        if (
            runs_alike(node, maker)
            and maker.origin[0].traceback is node.origin[0].traceback
            and port in control_of(maker).results
            and not maker.effectful
            and builder.can_open(maker)
            and builder.private.isdisjoint(maker.ins)
        ):
            return maker
    return None
