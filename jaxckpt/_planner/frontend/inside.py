"""Adding the nodes of a loop's body, and noting which values cross its edge."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.scopes import BodyScope
from jaxckpt._planner.frontend.unopened import BodyCall, Port, Role
from jaxckpt._planner.ir.graph import Node


@dataclasses.dataclass
class Inside:
    """One body of control flow, while its calls are added to a `scope`.

    Attributes:
        moves: Whether broadcasts and casts of its operands are made inside.
        values: The value inside at each port that has a carry or a result.
        xs: The value inside at each port that takes a part from outside.
    """

    builder: Builder
    scope: BodyScope
    moves: bool
    values: dict[Port, int] = dataclasses.field(default_factory=dict)
    xs: dict[Port, int] = dataclasses.field(default_factory=dict)

    def run(self, calls: Sequence[BodyCall]) -> None:
        for call in calls:
            if not self.scope.turned:
                self.scope.settled = len(self.scope.nodes)
            if call.program is None:
                outs = [self.values[port] for port in call.ins]
            else:
                variables = getattr(call.program, "jaxpr", call.program).invars
                ins = [self._read(p, var.aval) for p, var in zip(call.ins, variables, strict=True)]
                outs = self.builder.call(self.scope, call.program, ins, call.origin)
            self.values.update((p, v) for p, v in zip(call.outs, outs, strict=True) if p)

    def turn(self, private: Collection[Port]) -> None:
        """Begins the backward half, which reads the `private` results where they are made."""
        self.scope.turn()
        self.values = {port: self.values[port] for port in private}

    def cast(self, cast: Node, one: int) -> int:
        """Applies the cast of a stacked value to one step's."""
        aval = self._retyped(self.builder.avals[one], cast.outs[0])
        node = dataclasses.replace(cast, ins=(one,), params={**cast.params, "sharding": None})
        return self.builder.add(self.scope, node, [aval])[0]

    def _read(self, port: Port, aval: Any) -> int:
        builder = self.builder
        if port in self.values:
            return self.values[port]
        if port.role is Role.WHOLE:
            return builder.sunk(self.scope, port.value) if self.moves else port.value
        if port.role is Role.ENTER:
            return self._input(self.values, port, aval)
        # Stacked weights are cast a layer at a time, so that no whole copy of them exists.
        cast = builder.producers.get(port.value) if self.moves else None
        if cast and builder.is_movable_cast(cast) and cast.ins[0] not in builder.producers:
            (source,) = cast.ins
            row = self._input(self.xs, Port(Role.PART, source), self._retyped(aval, source))
            return self.cast(cast, row)
        return self._input(self.xs, port, aval)

    def _input(self, known: dict[Port, int], port: Port, aval: Any) -> int:
        if port not in known:
            known[port] = self.builder.value(aval)
            if self.scope.turned:
                self.scope.late.add(known[port])
        return known[port]

    def _retyped(self, aval: Any, like: int) -> Any:
        other = self.builder.avals[like]
        return aval.update(dtype=other.dtype, weak_type=other.weak_type)
