"""Describing a graph and a schedule in the user's terms."""

import collections
from collections.abc import Iterator, Sequence

from jaxckpt._base.sizes import format_size
from jaxckpt._base.sources import source_line
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node
from jaxckpt._planner.ir.schedule import Chunk, ScanPass, Schedule, Step, nodes_of
from jaxckpt._planner.ir.slicing import sliced


def _line(node: Node) -> str:
    return str(source_line(node.origin) or "an unknown line")


def _producers(graph: Graph) -> dict[int, Node]:
    return graph.remember(lambda: {v: node for node in graph.nodes for v in node.outs}, "producers")


def largest_values(graph: Graph, schedule: Schedule | None, count: int = 3) -> list[str]:
    """The largest groups of arrays at the estimated peak, with their source lines."""
    steps = sum(schedule or graph.step[:2], ())
    totals: collections.Counter[str] = collections.Counter()
    copies: collections.Counter[str] = collections.Counter()
    for label, size in _at_peak(graph, steps):
        totals[label] += size
        copies[label] += 1
    return [
        f"{f'{copies[label]} x ' if copies[label] > 1 else ''}{label} ({format_size(size)})"
        for label, size in totals.most_common(count)
    ]


def _at_peak(graph: Graph, steps: Sequence[Step]) -> Iterator[tuple[str, int]]:
    used = usage(graph, steps, keep=graph.step.gradients)
    time = used.timeline.index(used.peak)
    for buffer in used.buffers:
        if buffer.born <= time <= buffer.dies:
            node = _producers(graph)[buffer.value]
            what = (
                str(graph.values[buffer.value])
                if graph.sizes[buffer.value]
                else "a scan's residuals"
            )
            yield f"{what} from {_line(node)}", buffer.size
    step = steps[time] if time < len(steps) else None
    if isinstance(step, Chunk):
        yield from _at_peak(sliced(graph, step, step.size), step.steps)
    elif isinstance(step, ScanPass):
        segment = step.segments[-1]
        forward = graph.nodes[step.node].op == LOOP_FORWARD
        yield from _at_peak(graph, segment.forward if forward else segment.backward or ())


def actions(graph: Graph, schedule: Schedule | None) -> tuple[str, ...]:
    """What a schedule does, in a few lines."""
    if schedule is None:
        return ("runs the plain step",)
    found: collections.Counter[str] = collections.Counter()
    runs: collections.Counter[int] = collections.Counter()
    _survey(graph, (*schedule.forward, *schedule.backward), found, runs)
    heavy = [n for n in runs if graph.nodes[n].flops and not graph.nodes[n].loop]
    again = collections.Counter(_line(graph.nodes[n]) for n in heavy if runs[n] > 1)
    lines = [
        f"{line} ({count} places)" if count > 1 else line for line, count in found.most_common(6)
    ]
    if again:
        where = ", ".join(f"{line} ({count})" for line, count in again.most_common(4))
        more = ", ..." if len(again) > 4 else ""
        lines.append(
            f"recomputes {again.total()} of {len(heavy)} matmuls and convolutions: {where}{more}"
        )
    elif any(count > 1 for count in runs.values()):
        lines.append("recomputes only cheap values, such as activations and masks")
    return tuple(lines)


def _survey(
    graph: Graph,
    steps: Sequence[Step],
    found: collections.Counter[str],
    runs: collections.Counter[int],
) -> None:
    for step in steps:
        if isinstance(step, int):
            runs[step] += 1
        elif isinstance(step, Chunk):
            made = {v for n in nodes_of(step.steps) for v in graph.nodes[n].outs}
            v, axis = max(
                (pair for pair in step.axes if pair[0] in made), key=lambda p: graph.sizes[p[0]]
            )
            forward, backward = (
                {n for n in graph.descend(half) if graph.nodes[n].flops} for half in graph.step[:2]
            )
            heavy, inside = forward | backward, set(graph.descend(nodes_of(step.steps)))
            if len(heavy) > 6 and heavy <= inside:
                found[f"runs the whole step in {step.count} micro-batches"] += 1
            elif len(forward) > 6 and len(forward & inside) > 0.8 * len(forward):
                what = "again, and back, " if backward & inside else "up to the loss "
                found[f"runs the model {what}in {step.count} micro-batches"] += 1
            else:
                where = f"{graph.values[v]} from {_line(_producers(graph)[v])}"
                found[f"computes {where} in {step.count} slices of axis {axis}"] += 1
            _survey(sliced(graph, step, step.size), step.steps, found, runs)
        elif isinstance(step, ScanPass):
            ahead, segment = graph.nodes[step.node].op == LOOP_FORWARD, step.segments[0]
            if ahead and segment.inner:
                where = _line(graph.nodes[step.node])
                found[f"keeps one carry in {segment.stride} of the scan at {where}"] += 1
            while segment.inner and not ahead:
                _survey(graph, segment.forward, found, runs)
                segment = segment.inner[0]
            _survey(graph, segment.forward if ahead else segment.backward or (), found, runs)
