"""What the plans for one batch size or length tell about the next."""

from collections.abc import Hashable

import jax
from cachetools import LRUCache

from jaxckpt._planner.devices.target import Target
from jaxckpt._planner.frontend.program import Program

# For each model, whatever its shapes: the (family, share, ratio) of the plans that were chosen.
lessons = LRUCache[Hashable, list[tuple[str, float, float]]](32)


class Lessons:
    """How far off the estimates were for a model at the shapes that it had before.

    A plan's share is its estimate over the plain step's memory, which changes little with the
    shapes. Its ratio is the compiler's figure over that estimate.
    """

    def __init__(self, program: Program, target: Target, objective: str) -> None:
        graph = program.graph
        weights = tuple(graph.values[v] for v in graph.inputs[: program.parameters])
        products = tuple(node.op for node in graph.nodes if node.flops)
        self._all = lessons.setdefault(
            (weights, products, target.name, target.devices, objective), []
        )
        # Hosts must reach the same plan, and one that found the last plan in its cache learnt
        # nothing. What is learnt from here on is for later shapes, so answers here stay the same.
        self._earlier = self._all[::-1] if jax.process_count() == 1 else []

    def learn(self, family: str, share: float, ratio: float) -> None:
        if (family, share, ratio) not in self._all:
            self._all.append((family, share, ratio))

    def ratio(self, family: str, share: float) -> float | None:
        """The ratio of the plan of this family that was most like this one, if there was any."""
        alike = [lesson[1:] for lesson in self._earlier if lesson[0] == family]
        return min(alike, key=lambda lesson: abs(lesson[0] - share))[1] if alike else None
