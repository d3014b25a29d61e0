"""Describing a graph and a schedule in the user's terms."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt._base.sizes import format_size
from jaxckpt._base.sources import module_paths
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node
from jaxckpt._planner.ir.schedule import Chunk, ScanPass, Schedule, Step
from jaxckpt._planner.ir.slicing import sliced

PLAIN_STEP = "runs the plain step"
# For what concerns no one module.
_NOWHERE = Node("", (), ())
# A chunk is said to run the model if that has more matmuls than one layer, and it has this share.
_ONE_LAYER, _NEARLY_ALL = 6, 0.8


class HeldValue(NamedTuple):
    """A value that takes memory, in the graph of the slice or step that holds it."""

    graph: Graph
    value: int
    size: int


def _aside(nodes: Sequence[Node], count: str = "") -> str:
    """The modules of some nodes, in brackets after their count."""
    modules = module_paths(node.origin for node in nodes)
    said = ", ".join(filter(None, (count, modules and f"in {modules}")))
    return said and f" ({said})"


def _most(groups: dict[str, list[Node]], count: int) -> list[tuple[str, list[Node]]]:
    return sorted(groups.items(), key=lambda pair: -len(pair[1]))[:count]


def largest_values(graph: Graph, schedule: Schedule | None, count: int = 3) -> list[str]:
    """The largest groups of arrays at the estimated peak, with their source lines."""
    steps = schedule.steps if schedule else graph.step.nodes
    totals: collections.Counter[str] = collections.Counter()
    makers = collections.defaultdict(list)
    for seen, v, size in at_peak(graph, steps):
        node = graph.nodes[graph.producers[v]]
        what = seen.values[v] if graph.sizes[v] else "a scan's residuals"
        label = f"{what} from {graph.locate(node)}"
        totals[label] += size
        makers[label].append(node)
    lines = []
    for label, size in totals.most_common(count):
        copies = f"{len(makers[label])} x " if len(makers[label]) > 1 else ""
        lines.append(f"{copies}{label}{_aside(makers[label], format_size(size))}")
    return lines


def at_peak(graph: Graph, steps: Sequence[Step]) -> Iterator[HeldValue]:
    """The values in memory at the estimated peak of `steps`."""
    used = usage(graph, steps, keep=graph.step.gradients)
    time = used.timeline.index(used.peak)
    for buffer in used.buffers:
        if buffer.born <= time <= buffer.dies:
            yield HeldValue(graph, buffer.value, buffer.size)
    step = steps[time] if time < len(steps) else None
    if isinstance(step, Chunk):
        yield from at_peak(sliced(graph, step, step.size), step.steps)
    elif isinstance(step, ScanPass):
        segment = step.segments[-1]
        forward = graph.nodes[step.node].op == LOOP_FORWARD
        yield from at_peak(graph, segment.forward if forward else segment.backward or ())


def actions(graph: Graph, schedule: Schedule | None) -> tuple[str, ...]:
    """What a schedule does, in a few lines."""
    if schedule is None:
        return (PLAIN_STEP,)
    found: dict[str, list[Node]] = collections.defaultdict(list)
    runs: collections.Counter[int] = collections.Counter()
    _survey(graph, schedule.steps, found, runs)
    heavy = [n for n in runs if graph.nodes[n].flops and not graph.nodes[n].loop]
    again: dict[str, list[Node]] = collections.defaultdict(list)
    for node in (graph.nodes[n] for n in heavy if runs[n] > 1):
        again[graph.locate(node)].append(node)
    lines = [
        line + _aside(nodes, f"{len(nodes)} places" if len(nodes) > 1 else "")
        for line, nodes in _most(found, 6)
    ]
    if again:
        where = ", ".join(line + _aside(nodes, str(len(nodes))) for line, nodes in _most(again, 4))
        count, more = sum(map(len, again.values())), ", ..." if len(again) > 4 else ""
        lines.append(f"recomputes {count} of {len(heavy)} matmuls and convolutions: {where}{more}")
    elif any(count > 1 for count in runs.values()):
        lines.append("recomputes only cheap values, such as activations and masks")
    return tuple(lines)


def _of_chunk(graph: Graph, chunk: Chunk) -> tuple[str, Node]:
    """A line about a chunk, and the node that it concerns."""
    forward, backward = (
        {n for n in graph.descend(half) if graph.nodes[n].flops} for half in graph.step.halves
    )
    heavy, inside = forward | backward, set(graph.descend(chunk.nodes()))
    pieces = f"{chunk.count} {'tiles' if chunk.windows else 'micro-batches'}"
    if len(heavy) > _ONE_LAYER and heavy <= inside:
        return f"runs the whole step in {pieces}", _NOWHERE
    if len(forward) > _ONE_LAYER and len(forward & inside) > _NEARLY_ALL * len(forward):
        what = "again, and back," if backward & inside else "up to the loss"
        return f"runs the model {what} in {pieces}", _NOWHERE
    return _largest_sliced(graph, chunk)


def _largest_sliced(graph: Graph, chunk: Chunk) -> tuple[str, Node]:
    """A line about the largest value that a chunk makes in slices, and the node that makes it."""
    axes = dict(chunk.axes)
    # A chunk may hold only a loop that gives a sum. Its sliced values are then inside that loop.
    for nodes in (chunk.nodes(), graph.descend(chunk.nodes())):
        if made := [v for n in nodes for v in graph.nodes[n].outs if v in axes]:
            v = max(sorted(made), key=graph.sizes.__getitem__)
            node = graph.nodes[graph.producers[v]]
            where = f"{graph.values[v]} from {graph.locate(node)}"
            return f"computes {where} in {chunk.count} slices of axis {axes[v]}", node
    node = graph.nodes[next(iter(chunk.nodes()))]
    return f"computes the sum at {graph.locate(node)} in {chunk.count} slices", node


def _survey(
    graph: Graph,
    steps: Sequence[Step],
    found: dict[str, list[Node]],
    runs: collections.Counter[int],
) -> None:
    for step in steps:
        if isinstance(step, int):
            runs[step] += 1
        elif isinstance(step, Chunk):
            line, node = _of_chunk(graph, step)
            found[line].append(node)
            _survey(sliced(graph, step, step.size), step.steps, found, runs)
        elif isinstance(step, ScanPass):
            node = graph.nodes[step.node]
            assert node.loop is not None
            ahead, where = node.op == LOOP_FORWARD, graph.locate(node)
            # The loop over time blocks has the equation of the scan inside it.
            if ahead and any(
                graph.nodes[n].eqn is node.eqn and graph.nodes[n].loop for n in node.half()[1]
            ):
                found[f"runs the scan at {where} in {node.loop.length} time blocks"].append(node)
            elif ahead and (stride := step.segments[0].stride) > 1:
                found[f"keeps one carry in {stride} of the scan at {where}"].append(node)
            # A scan's segments are alike, and a `cond` has one for each branch.
            for segment in step.segments[: len(node.loop.bodies)]:
                while segment.inner and not ahead:
                    _survey(graph, segment.forward, found, runs)
                    segment = segment.inner[0]
                _survey(graph, segment.forward if ahead else segment.backward or (), found, runs)
