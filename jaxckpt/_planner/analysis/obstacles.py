"""What keeps a step from being sliced, as one line for each operation in the way.

The solver stops at the first refusal. Here the axis is followed on past each, so that the user who
removes one obstacle isn't met by the next. Of the axes of a value, the one with the fewest
obstacles is reported, as it takes the least change to open.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.analysis.explain import at_peak, largest_values
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.linearity import relations
from jaxckpt._planner.ir.schedule import Chunk, Schedule, directives
from jaxckpt._planner.solve.axes import Axes, Refusal
from jaxckpt._planner.solve.chunking import connected
from jaxckpt._planner.solve.regions import Region, attempt, between

# More lines than this are not read, and the first are the largest.
_MOST = 6
# An array with less than this share of the peak is not what sets it.
_LARGE = 0.1


def obstacles(graph: Graph, schedule: Schedule | None, *, least: bool) -> tuple[str, ...]:
    """What blocks micro-batches and, in the `least` schedule, what keeps large arrays whole."""
    found = [*(_of_arrays(graph, schedule) if least else ()), *_of_the_step(graph, schedule)]
    lines: dict[str, str] = {}
    for (node, reason, fix), effect in found:
        # One line of the user's is several operations, and has a derivative too.
        name = node.loop.kind if node.loop else ops.rule(node.op).primitive or node.op
        name, line = name.removeprefix(ops.UNPROVED), graph.locate(node)
        reason, fix = ops.why_unproved(node) or (reason, fix)
        lines.setdefault(line, f"{name} at {line} {reason}, so {effect}. {fix}")
    return tuple(lines.values())[:_MOST]


def floor(graph: Graph, schedule: Schedule | None) -> tuple[str, ...]:
    """Why the least schedule needs no less: its largest arrays, and then its obstacles."""
    largest = largest_values(graph, schedule)
    mostly = [f"mostly {'; '.join(largest)}"] if largest else []
    return (*mostly, *obstacles(graph, schedule, least=True))


def _of_the_step(graph: Graph, schedule: Schedule | None) -> Iterator[tuple[Refusal, str]]:
    step, nodes = graph.step, graph.step.nodes
    heavy = {n for n in nodes if graph.nodes[n].flops or graph.nodes[n].loop}
    chunks = (each for each in (schedule.steps if schedule else ()) if isinstance(each, Chunk))
    starts = [v for n in step.forward if n in heavy for v in graph.nodes[n].outs]
    if starts and not any(heavy.issubset(chunk.nodes()) for chunk in chunks):
        start, core = max(starts, key=graph.sizes.__getitem__), between(graph, nodes, heavy)
        for refusal in _fewest(graph, nodes, core, start, set(step.results)):
            yield refusal, "the step can't run in micro-batches"


def _of_arrays(graph: Graph, schedule: Schedule | None) -> Iterator[tuple[Refusal, str]]:
    steps = schedule.steps if schedule else graph.step.nodes
    held = sorted(at_peak(graph, steps), key=lambda each: -each.size)
    least = max(_LARGE * sum(each.size for each in held), tuning.SMALLEST_SLICED)
    # A sum over slices, or a weight's gradient, is whole whatever the model does.
    chunks = (each for each in directives(steps) if isinstance(each, Chunk))
    seen = {v for chunk in chunks for pair in chunk.partial_sums for v in pair}
    keep = set(graph.step.results)
    weights = {graph.values[v].elements for v in graph.step.gradients}
    for within, v, size in held:
        elements = graph.values[v].elements
        whole = graph.sizes[v] and within.values[v].elements == elements
        if size >= least and whole and elements not in weights and v not in seen:
            nodes = _body_of(graph, graph.producers[v])
            values, core = connected(graph, nodes, v, tuning.REGION_SHARES[0] * elements)
            seen |= values
            # Next to much larger arrays, it is only what their slices leave behind.
            if elements >= tuning.REGION_SHARES[0] * max(graph.values[u].elements for u in values):
                core = between(graph, nodes, {n for n in core if graph.nodes[n].ins})
                if core:
                    for refusal in _fewest(graph, nodes, core, v, keep):
                        yield refusal, f"{graph.values[v]} stays whole"


def _body_of(graph: Graph, n: int) -> list[int]:
    """The nodes of the step, or of the loop body, that has a node."""
    loops = (node.loop for node in graph.nodes if node.loop)
    bodies = (graph.step, *(body for loop in loops for body in loop.bodies))
    lists = (list(body.nodes) for body in bodies)
    return next((nodes for nodes in lists if n in nodes), [n])


def _fewest(
    graph: Graph, nodes: Sequence[int], core: Sequence[int], v: int, keep: Collection[int]
) -> list[Refusal]:
    """The refusals along a value's most open axis: none, if it can be sliced."""
    found = []
    for axis, extent in enumerate(graph.values[v].shape):
        if extent == 1:
            continue
        options = {"keep": keep, "devices": 1, "floor": 0}
        plain = attempt(graph, nodes, core, (v, axis), towers=True, **options)
        tiled = (
            plain
            if isinstance(plain, Region)
            else attempt(graph, nodes, core, (v, axis), tiled=True, **options)
        )
        if isinstance(plain, Region) or isinstance(tiled, Region):
            return []
        # A shift is no obstacle by itself. If nothing else is, the tiles say what is.
        every = [r for r in _refusals(graph, core, v, axis) if not _slides(graph, r)]
        found.append(every or [tiled if ops.rule(plain.node.op).slides else plain])
    return min(found, key=lambda each: len({graph.locate(r.node) for r in each}), default=[])


def _slides(graph: Graph, refusal: Refusal) -> bool:
    shifts = ops.rule(refusal.node.op).slides and ops.rule(refusal.node.op).indices == ops.NONE
    return bool(shifts) and refusal.reason.startswith("mixes")


def _refusals(graph: Graph, core: Sequence[int], start: int, axis: int) -> Iterator[Refusal]:
    # The link of a port is no operation of the user's, so it stands for its loop.
    links = [
        link if link.origin else dataclasses.replace(link, eqn=graph.nodes[n])
        for n in core
        for link in relations(graph, [n])
    ]
    axes, refused = Axes(graph), dict[int, Refusal]()
    seeds = [(start, axis)]
    for seed in seeds:
        for refusal in axes.refusals(links, *seed):
            if id(refusal.node) not in refused:
                refused[id(refusal.node)] = refusal
                seeds += _beyond(graph, refusal.node, axes)[: _MOST * 2 - len(seeds)]
    sums: dict[int, Node] = {}
    for node in links:
        maker = next((sums[v] for v in node.ins if v in sums), None)
        if id(node) in refused:
            refusal = refused[id(node)]
            yield refusal if node.origin else refusal._replace(node=node.eqn)
        elif maker and axes.touches(node):
            yield axes.waiting(node if node.origin else node.eqn, maker)
        elif maker or not axes.sums.isdisjoint(node.outs):
            sums.update((v, maker or node) for v in node.outs if v not in axes.of)


def _beyond(graph: Graph, node: Node, axes: Axes) -> list[tuple[int, int]]:
    """A guess at where an axis would go on from a node, if that had a rule."""
    known = [(graph.values[v].shape, axes.of[v]) for v in node.ins if v in axes.of]
    fresh = (v for v in node.outs if v not in axes.of and v not in axes.whole)
    alike = (
        (v, d)
        for v in fresh
        for shape, d in known
        if graph.values[v].shape[: d + 1] == shape[: d + 1]
    )
    return list(alike)[:1]
