"""A body while it is built: its two halves, and what it may take from the bodies around it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.ir.graph import Node


class Place(NamedTuple):
    """Where a loop stands: at `index` in `scope`, which makes each value at `made[value]`."""

    scope: "BodyScope"
    made: Mapping[int, int]
    index: int  # pyright: ignore[reportIncompatibleMethodOverride]

    def comes_after(self, v: int) -> bool:
        """Whether the scope makes a value before the loop starts."""
        return self.made.get(v, self.index) < self.index


@dataclasses.dataclass
class BodyScope(Scope):
    """The nodes of the step, or of one body of a loop.

    Attributes:
        outer: The place of its loop, unless it is the step.
        borrows: Whether it reads a value from the scope around it, if that has made the same one.
        settled: How many of the first nodes are a finished pass, which later nodes may repeat.
        turned: Whether its backward half has begun, which is then all that is not `settled`.
        late: The inputs that only its backward half has, such as cotangents.
    """

    outer: Place | None = None
    borrows: bool = False
    settled: int = 0
    turned: bool = False
    late: set[int] = dataclasses.field(default_factory=set)

    @property
    def boundary(self) -> int:
        """How many of its nodes are forward."""
        return self.settled if self.turned else len(self.nodes)

    def turn(self) -> None:
        """Ends the forward half."""
        self.settled, self.turned = len(self.nodes), True

    def positions(self, nodes: Sequence[Node]) -> dict[int, int]:
        """For each value that it makes, the position of the node that does."""
        return {v: i for i, n in enumerate(self.nodes) for v in nodes[n].outs}

    def is_late(self, v: int) -> bool:
        """Whether a value from outside does not exist yet when the forward half runs."""
        if v in self.late or self.outer is None:
            return v in self.late
        scope, made, index = self.outer
        return made.get(v, -1) >= index or scope.is_late(v)

    def ancestors(
        self, nodes: Sequence[Node], index: int, wanted: Iterable[int], stays: Callable[[int], bool]
    ) -> list[int] | None:
        """The nodes that must move for `wanted` to exist before `index`, or None if they can't.

        Args:
            nodes: The graph's nodes.
            index: A position in the forward half, or just after it.
            wanted: Values.
            stays: Whether a node must not move. One with an effect never does.
        """
        needed, found = set(wanted), []
        for n in reversed(self.nodes[index:]):
            if not needed.isdisjoint(nodes[n].outs):
                if nodes[n].effectful or stays(n):
                    return None
                needed.update(nodes[n].ins)
                found.append(n)
        return None if any(map(self.is_late, needed)) else found[::-1]

    def move(self, moved: Sequence[int], index: int) -> None:
        """Moves some of the nodes from `index` on to just before it, and into the settled ones."""
        chosen = set(moved)
        self.settled += len(chosen.intersection(self.nodes[self.settled :]))
        self.nodes[index:] = [*moved, *(n for n in self.nodes[index:] if n not in chosen)]
