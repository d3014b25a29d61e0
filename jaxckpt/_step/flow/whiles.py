"""A while loop as a `RowScan` of a flow, so that the scans inside it can stream their stacks.

    while not done(x):              a solver, or a decoder that stops at its last token
        x = scan(layer, x, ws)      each trip fetches `ws` from the host, a layer at a time

It has no rows of its own, and its `length` is a guess that bears only on its estimated time.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import numpy as jnp
from jax.core import ShapedArray, eval_jaxpr

from jaxckpt._base.jaxprs import contains
from jaxckpt._planner import tuning
from jaxckpt._planner.ir.graph import Carry, Node
from jaxckpt._step.flow.ir import Flow, RowScan, Unit


@dataclasses.dataclass(eq=False)
class While(RowScan):
    """A loop that goes on while `test` holds of the values `tested` and of its carries."""

    test: Any = None
    tested: tuple[int, ...] = ()

    @property
    def ins(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys((*super().ins, *self.tested)))

    def goes_on(self, env: dict[int, Any], carry: Sequence[Any]) -> Any:
        operands = (*(env[v] for v in self.tested), *carry)
        return eval_jaxpr(self.test.jaxpr, self.test.consts, *operands)[0]


def can_stream(flow: Flow, node: Node) -> bool:
    """Whether a `while` is worth opening, and its test needs nothing that may be on the host."""
    test = node.params["cond_jaxpr"]
    return (
        contains(node.eqn, lambda eqn: eqn.primitive.name == "scan")
        # Under `vmap`, each example has a test of its own.
        and not test.out_avals[0].shape
        and not any(map(flow.is_large, node.ins[: node.params["cond_nconsts"]]))
    )


def opened_while(
    flow: Flow, node: Node, call: Callable[[list[Unit], Any, Sequence[int], Any], list[int]]
) -> While:
    """The loop of a `while`. `call` adds the units of a jaxpr to a list, and gives its results."""
    params, body = node.params, node.params["body_jaxpr"]
    first = params["cond_nconsts"]
    fixed = first + params["body_nconsts"]
    loop = While(
        tuning.ASSUMED_TRIPS,
        flow.add(ShapedArray((), jnp.int32)),
        source=node,
        origin=node.origin,
        test=params["cond_jaxpr"],
        tested=node.ins[:first],
    )
    entering = [flow.add(aval) for aval in body.in_avals[fixed - first :]]
    leaving = call(loop.body, body, (*node.ins[first:fixed], *entering), node.origin)
    ends = zip(node.ins[fixed:], entering, leaving, node.outs, strict=True)
    loop.carries = [Carry(*each) for each in ends]
    return loop
