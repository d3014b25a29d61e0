"""What a local rewrite is given: one equation, what is known so far, and ways to add nodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxckpt._planner.ir.graph import Node, Value


@dataclasses.dataclass(frozen=True)
class Equation:
    """An equation on its way into a graph. Values are given by their numbers.

    Attributes:
        op: Its name, by `proved.op_of`.
        ins: Its operands.
        origin: Its source, as a node has it.
        opens: Whether control flow is opened. If not, the graph shows the step as it was written.
        producers: The node that writes each value, unless that is an input or a constant.
        literals: The contents of the constants.
        cases: For the index of a `cond` that became a choice, and a result: that of each branch.
        call: Adds the nodes of a jaxpr on some operands, and returns its results.
        add: Adds one node with results of some types, and returns those.
        constant: Returns the value with some contents and type.
        keep: Adds the equation as it is, on some operands, and returns its results.
    """

    eqn: JaxprEqn
    op: str
    ins: Sequence[int]
    origin: Any
    opens: bool
    values: Sequence[Value]
    avals: Sequence[Any]
    producers: Mapping[int, Node]
    literals: Mapping[int, Any]
    cases: dict[tuple[int, int], tuple[int, ...]]
    call: Callable[[Any, Sequence[int]], list[int]]
    add: Callable[[Node, Sequence[Any]], tuple[int, ...]]
    constant: Callable[[Any, Any], int]
    keep: Callable[[Sequence[int]], tuple[int, ...]]

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    def made_by(self, v: int, *ops: str) -> Node | None:
        """The node that writes a value, if it is one of `ops`."""
        node = self.producers.get(v)
        return node if node and node.op in ops else None

    def trace(self, function: Callable[..., Any], operands: Sequence[int]) -> Any:
        """The jaxpr of a function of some values, under the equation's own settings."""
        with self.eqn.ctx.manager:
            return jax.make_jaxpr(function)(*(self.avals[v] for v in operands))

    def apply(self, function: Callable[..., Any], operands: Sequence[int]) -> list[int]:
        """Adds the nodes of a function of some values, and returns its results."""
        return self.call(self.trace(function, operands), operands)


# It returns the equation's results, or None if it does not apply and so has added nothing.
Rewrite = Callable[[Equation], Sequence[int] | None]
