"""A schedule as text, for whoever works on the planner."""

from collections.abc import Iterable, Iterator, Sequence

from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph
from jaxckpt._planner.ir.schedule import Barrier, Chunk, ScanPass, Schedule, Segment, Step
from jaxckpt._planner.ir.slicing import sliced


def pretty(graph: Graph, schedule: Schedule) -> str:
    """One line for each step, with its types and its source line. Repeats are marked "again"."""
    seen: set[int] = set()
    lines = []
    for name, steps in zip(schedule._fields, schedule, strict=True):
        lines += [f"{name}:", *_indented(_lines(graph, steps, seen))]
    return "\n".join(lines)


def _names(values: Iterable[int]) -> str:
    return " ".join(f"v{v}" for v in values)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _lines(graph: Graph, steps: Sequence[Step], seen: set[int]) -> Iterator[str]:
    for step in steps:
        match step:
            case int():
                node = graph.nodes[step]
                results = " ".join(f"v{v}:{graph.values[v]}" for v in node.outs)
                note = graph.locate(node) + (", again" if step in seen else "")
                seen.add(step)
                yield f"{results} = {node.op} {_names(node.ins)}  # {note}"
            case Barrier():
                yield f"barrier {_names(step.values)}"
            case Chunk():
                joined, added = _names(step.assembled) or "nothing", _names(step.sums) or "nothing"
                yield f"in {step.count} slices, joining {joined} and summing {added}:"
                yield from _indented(_lines(sliced(graph, step, step.size), step.steps, seen))
            case ScanPass():
                node = graph.nodes[step.node]
                yield f"{_names(node.outs)} = {node.op}  # {graph.locate(node)}"
                yield from _indented(_segments(graph, step.segments, node.op == LOOP_FORWARD, seen))


def _segments(
    graph: Graph, segments: Sequence[Segment], forward: bool, seen: set[int]
) -> Iterator[str]:
    before = set(seen)
    for segment in segments:
        own = set(before)
        yield f"{segment.count} times" + (
            f", {segment.stride} steps each:" if segment.inner else ":"
        )
        if segment.inner and not forward:
            for ahead in (True, False):
                yield from _indented(_segments(graph, segment.inner, ahead, own))
        else:
            steps = segment.forward if forward else segment.backward or ()
            yield from _indented(_lines(graph, steps, own))
        seen |= own
