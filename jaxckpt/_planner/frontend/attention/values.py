"""What is known of the values of a graph while it is being built."""

from collections.abc import Hashable, Mapping
from typing import Any

from jax import numpy as jnp

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node


class Values:
    """Tells how each value is made, and which values are equal.

    The graph merges repeated work only within one body. A checkpoint in a scan repeats in the
    backward body what JAX hoisted out of the forward one, such as a mask, and so all that follows.

    Attributes:
        constants: The contents of the inputs that are known, by value.
    """

    def __init__(
        self, graph: Graph, producers: Mapping[int, Node], constants: Mapping[int, Any]
    ) -> None:
        self.graph, self.producers, self.constants = graph, producers, constants
        self._numbers: dict[int, int] = {}
        self._first: dict[Hashable, int] = {}

    def contents(self, v: int) -> Any:
        """The array that a value is known to be, or None."""
        return self.graph.literals.get(v, self.constants.get(v))

    def is_identity(self, node: Node) -> bool:
        """Whether a node gives its operand. A checkpoint rounds what it keeps to its own dtype."""
        if node.op != "reduce_precision":
            return node.op == "same"
        own = jnp.finfo(self.graph.avals[node.outs[0]].dtype)
        return (
            node.params["exponent_bits"] >= own.nexp and node.params["mantissa_bits"] >= own.nmant
        )

    def number(self, value: int) -> int:
        """A number that values share if they are computed alike from the same values."""
        # A residual stream is too deep for recursion.
        numbers, stack = self._numbers, [value]
        while stack:
            v, node = stack[-1], self.producers.get(stack[-1])
            if v in numbers:
                stack.pop()
            elif node is None or not (self.is_identity(node) or _is_pure(node)):
                numbers[v] = v
            elif missing := [u for u in node.ins if u not in numbers]:
                stack += missing
            elif self.is_identity(node):
                numbers[v] = numbers[node.ins[0]]
            else:
                code = tuple(node.params.values()) if ops.rule(node.op).opaque else ()
                operands = tuple(numbers[u] for u in node.ins)
                key = (
                    node.op,
                    operands,
                    node.settings,
                    code,
                    node.outs.index(v),
                    self.graph.avals[v],
                )
                numbers[v] = self._first.setdefault(key, v)
        return numbers[value]


def _is_pure(node: Node) -> bool:
    """Whether its op, operands and settings say all about its results."""
    return not node.effectful and (ops.rule(node.op).mergeable or node.op.startswith("random_"))
