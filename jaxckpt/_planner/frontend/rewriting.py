"""Writing a step's list of nodes again, for the rewrites that change many nodes together."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.ir.graph import Node

Function = Callable[..., Sequence[Any]]


class Halves(NamedTuple):
    """The nodes of a step in order, of which `boundary` are forward, and its results."""

    nodes: list[int]
    boundary: int
    results: list[int]


def traced(builder: Builder, function: Function, ins: Sequence[int], beside: Node) -> Any:
    """The jaxpr of a function of some values, with the source line of the node `beside`."""
    with beside.eqn.ctx.manager, source_info_util.user_context(beside.origin[0].traceback):
        return jax.make_jaxpr(function)(*(builder.avals[v] for v in ins))


class Writer:
    """A step that is being written again. A node whose operands are unchanged keeps its number.

    Attributes:
        now: For some of the step's values, the value that stands in its place.
    """

    def __init__(self, builder: Builder, step: Halves) -> None:
        self._builder, self._graph, self._step = builder, builder.graph, step
        self._nodes: list[int] = []
        self._boundary = 0
        self.now: dict[int, int] = {}

    def __iter__(self) -> Iterator[tuple[int, Node]]:
        for i, n in enumerate(self._step.nodes):
            yield n, self._graph.nodes[n]
            if i < self._step.boundary:
                self._boundary = len(self._nodes)

    def copy(self, node: Node, ins: Sequence[int]) -> tuple[int, ...]:
        """Writes a node with other operands, and returns its new results."""
        self._nodes.append(self._builder.copy(dataclasses.replace(node, ins=tuple(ins))))
        return self._graph.nodes[self._nodes[-1]].outs

    def apply(self, function: Function, ins: Sequence[int], beside: Node) -> list[int]:
        """Writes a JAX function, and returns its results."""
        program = traced(self._builder, function, ins, beside)
        return self._builder.call(Scope(self._nodes), program, ins, beside.origin)

    def keep(self, n: int, ins: Sequence[int]) -> None:
        """Writes one of the step's nodes, or if `ins` are new, a copy that stands in its place."""
        node = self._graph.nodes[n]
        if tuple(ins) == node.ins:
            self._nodes.append(n)
        else:
            self.now.update(zip(node.outs, self.copy(node, ins), strict=True))

    def operands(self, node: Node) -> list[int]:
        return [self.now.get(v, v) for v in node.ins]

    def finished(self) -> Halves:
        return Halves(self._nodes, self._boundary, [self.now.get(v, v) for v in self._step.results])
