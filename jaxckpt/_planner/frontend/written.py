"""The graph of a step as the user wrote it, with the names and checkpoints that planning drops."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.private.equations import name_given_by
from jaxckpt._base.quirks import Quirks
from jaxckpt._base.remat import is_guarded
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.flatten import flatten
from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.schedule import Schedule, with_residuals


class NamingBuilder(Builder):
    """Builds the planner's own graph, and notes the `names` that the user gave to its values."""

    def __init__(self, *, opens: bool = True) -> None:
        super().__init__(opens=opens)
        self.names: dict[int, str] = {}

    def _equation(self, scope: Any, eqn: JaxprEqn, ins: list[int], origin: Any) -> Sequence[int]:
        name = name_given_by(eqn)
        if name is not None and not name.startswith("jaxckpt:"):
            self.names.setdefault(ins[0], name)
        return super()._equation(scope, eqn, ins, origin)


class AsWritten(NamingBuilder):
    """Merges repeated work only where XLA can: not across a barrier, a conditional or a loop."""

    def __init__(self, step: Jaxpr, outputs: int, quirks: Quirks) -> None:
        super().__init__(opens=False)
        self._barriers_hold = quirks.barriers_hold
        flatten(self, step, outputs)

    def _equation(self, scope: Any, eqn: JaxprEqn, ins: list[int], origin: Any) -> Sequence[int]:
        op = eqn.primitive.name
        if op == "reduce_precision":
            return ins  # A checkpoint wraps what it keeps in this, and XLA makes no copy for it.
        barrier = op == "optimization_barrier" or eqn.params.get("prevent_cse")
        if op == "cond" or (barrier and (self._barriers_hold or is_guarded(eqn))):
            scope.known.clear()
            # What passes through must be in memory, as for any operation that can't be fused.
            self.add(scope, Node("barrier", tuple(ins), (), effectful=True), [])
        return super()._equation(scope, eqn, ins, origin)

    def is_movable_cast(self, node: Node) -> bool:
        return False

    def begin_direction(self, scope: Scope) -> None:
        scope.known.clear()

    def rows(self, scope: Scope, scan: Node, rows: list[int]) -> list[int]:
        """Older JAX stacks a value once with its name and once without."""
        found: list[int] = []
        for one in rows:
            if one in found and one in self.names and one in self.producers:
                origin = self.producers[one].origin
                copy = Node("duplicate", (one,), (), eqn=scan.eqn, origin=origin)
                (one,) = self.add(scope, copy, [self.avals[one]])
            found.append(one)
        return found


def in_order(graph: Graph) -> Schedule:
    """The schedule that runs each node once."""
    return Schedule(*(with_residuals(graph, half) for half in graph.step.halves))
