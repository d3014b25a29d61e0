"""Memory over the course of a schedule. It is an estimate."""

from collections.abc import Iterable, Iterator, Sequence

from jaxckpt._planner.costs.estimate import residual_size, usage
from jaxckpt._planner.costs.model import CostModel
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph
from jaxckpt._planner.ir.schedule import Chunk, ScanPass, Schedule, Step
from jaxckpt._planner.ir.slicing import sliced

# More slices than a plot can tell apart are drawn as one level line, at their peak.
_MOST_SLICES = 16


def timeline(graph: Graph, schedule: Schedule, costs: CostModel) -> tuple[tuple[float, int], ...]:
    """The (share of the time gone, bytes in use) at the start and end of each step."""
    steps = schedule.steps
    points, done = [(0.0, 0)], 0.0
    for work, start, end in _intervals(graph, steps, costs, _MOST_SLICES, graph.step.gradients):
        points += [(done, max(start, 0)), (done + work, max(end, 0))]
        done += work
    return tuple((x / (done or 1), y) for x, y in dict.fromkeys(points))


def _intervals(
    graph: Graph, steps: Sequence[Step], costs: CostModel, slices: int, keep: Iterable[int] = ()
) -> Iterator[tuple[float, int, int]]:
    """Each step's cost, and the bytes in use at its start and at its end."""
    for step, size in zip(steps, usage(graph, steps, costs, keep=keep).timeline, strict=False):
        work = usage(graph, [step], costs).cost
        if isinstance(step, Chunk) and step.count <= slices:
            one = sliced(graph, step, step.size)
            around = size - usage(one, step.steps, costs).peak
            inner = list(_intervals(one, step.steps, costs, slices // step.count))
            yield from ((w, around + start, around + end) for w, start, end in inner * step.count)
        elif isinstance(step, ScanPass):
            # A loop stacks up its residuals on the way there, and uses them up on the way back.
            low = size - residual_size(graph, step.node, step.segments)
            yield (
                (work, low, size)
                if graph.nodes[step.node].op == LOOP_FORWARD
                else (work, size, low)
            )
        elif work:  # Otherwise it is fused into a later step.
            yield work, size, size
