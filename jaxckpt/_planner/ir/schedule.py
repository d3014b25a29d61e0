"""A schedule: the order in which a graph's nodes run. A node listed again is recomputed."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.splits import resized_params

_FEW_TERMS, _LARGE_SUM = 8, 1 << 20


@dataclasses.dataclass(frozen=True)
class Barrier:
    """Hides `values` from the compiler until the steps before it are done.

    Without it XLA would merge what is computed from them with the first copy, or start too soon.
    """

    values: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Runs `steps` once for each slice of an axis.

    Attributes:
        axes: The axis of each sliced value. They all divide into `shards * units` equal parts.
        shards: A slice takes from this many equal stretches of the axis, one on each device.
        size: The units in a slice. The last slice has what is left.
        assembled: The values that are put together from their slices.
        partial_sums: The values that each slice adds to a sum, each with that sum.
    """

    steps: tuple["Step", ...]
    axes: tuple[tuple[int, int], ...]
    shards: int
    units: int
    size: int
    assembled: tuple[int, ...]
    partial_sums: tuple[tuple[int, int], ...]

    @property
    def sums(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(total for _, total in self.partial_sums))

    @property
    def outputs(self) -> tuple[int, ...]:
        """What the chunk writes."""
        return (*self.assembled, *self.sums)

    @property
    def results(self) -> tuple[int, ...]:
        """What each slice must compute."""
        return (*self.assembled, *(term for term, _ in self.partial_sums))

    @property
    def count(self) -> int:
        return -(-self.units // self.size)


@dataclasses.dataclass(frozen=True)
class Segment:
    """`count` iterations of a loop.

    With no `inner`, an iteration is one step, and what `backward` reads of `forward` is stacked.
    With `inner`, an iteration is a group of steps: only the carry is stacked, and the backward pass
    runs the group again as `inner` says.
    """

    count: int
    forward: tuple["Step", ...]
    backward: tuple["Step", ...] | None = None
    inner: tuple["Segment", ...] = ()

    @property
    def stride(self) -> int:
        """The steps in one iteration."""
        return sum(segment.count * segment.stride for segment in self.inner) or 1


@dataclasses.dataclass(frozen=True)
class ScanPass:
    """Runs one direction of a loop. Segments with no backward steps leave no residuals."""

    node: int
    segments: tuple[Segment, ...]


Step = int | Barrier | Chunk | ScanPass
Steps = tuple[Step, ...]


class Schedule(NamedTuple):
    """The steps that run before the loss is returned, and those that run after it."""

    forward: Steps
    backward: Steps


def nodes_of(steps: Iterable[Step]) -> Iterator[int]:
    """The nodes that `steps` run, without entering loops."""
    for step in steps:
        if isinstance(step, Chunk):
            yield from nodes_of(step.steps)
        elif not isinstance(step, Barrier):
            yield step.node if isinstance(step, ScanPass) else step


def ends(graph: Graph, step: Step) -> tuple[Sequence[int], Sequence[int]]:
    """What a step reads, and what it writes."""
    if isinstance(step, Barrier):
        return step.values, ()
    if isinstance(step, Chunk):
        return graph.remember(lambda: reads(graph, step.steps), "reads", step.steps), step.outputs
    node = graph.nodes[step.node if isinstance(step, ScanPass) else step]
    return node.ins, node.outs


def reads(graph: Graph, steps: Iterable[Step], then: Iterable[int] = ()) -> list[int]:
    """The values that must exist for `steps` to run, and for `then` to be read after them."""
    found: dict[int, None] = {}
    written: set[int] = set()
    for ins, outs in (*(ends(graph, step) for step in steps), (then, ())):
        found.update((v, None) for v in ins if v not in written)
        written.update(outs)
    return list(found)


def writes(graph: Graph, steps: Iterable[Step]) -> set[int]:
    return {v for step in steps for v in ends(graph, step)[1]}


def stacked(graph: Graph, node: int, segment: Segment) -> list[int]:
    """The values that each iteration of `segment` adds to the residuals of the loop at `node`."""
    loop = graph.nodes[node].loop
    assert loop is not None
    entering = [carry.enter for carry in loop.forward.carries]
    if segment.inner or segment.backward is None:
        return entering if segment.inner else []
    backward = segment.backward

    def find() -> list[int]:
        own = writes(graph, segment.forward).union(entering)
        return [v for v in reads(graph, backward, loop.body.gradients) if v in own]

    return graph.remember(find, "stacked", segment.forward, segment.backward)


def widened(graph: Graph, chunk: Chunk) -> list[int]:
    """The half-precision sums that a chunk adds up in single precision.

    That takes twice their memory on top, which for weights' gradients can outweigh all that slicing
    saves. So a large sum of a few terms, which rounds little more than one term does, is left out.
    """
    half = (v for v in chunk.sums if graph.values[v].is_half)
    return [v for v in half if chunk.count > _FEW_TERMS or graph.sizes[v] < _LARGE_SUM]


def sliced(graph: Graph, chunk: Chunk, size: int) -> Graph:
    """The graph as a slice of `size` units sees it."""
    values, nodes = list(graph.values), list(graph.nodes)
    for v, axis in chunk.axes:
        shape = list(values[v].shape)
        shape[axis] = shape[axis] // chunk.units * size
        values[v] = dataclasses.replace(values[v], shape=tuple(shape))
    changed = {v for v, _ in chunk.axes}
    for n in set(graph.descend(nodes_of(chunk.steps))):
        node = nodes[n]
        if not changed.isdisjoint((*node.ins, *node.outs)):
            params = resized_params(node, graph.values, values)
            flops = node.flops * size // chunk.units
            nodes[n] = dataclasses.replace(node, params=params, flops=flops)
    uses = collections.Counter(
        (*chunk.results, *(v for n in nodes_of(chunk.steps) for v in nodes[n].ins))
    )
    terms = frozenset(term for term, _ in chunk.partial_sums if uses[term] == 1)
    smaller = dataclasses.replace(
        graph, values=values, nodes=nodes, external=frozenset(), partial_sums=terms
    )
    sizes = smaller.__dict__["sizes"] = list(graph.sizes)
    for v in changed:
        sizes[v] = sizes[v] // chunk.units * size
    return smaller


def renamed(steps: Steps, nodes: Mapping[int, int], values: Mapping[int, int]) -> Steps:
    """The same loop-free steps on another copy of their nodes."""

    def rename(step: Step) -> Step:
        if isinstance(step, Barrier):
            return Barrier(tuple(values[v] for v in step.values))
        if isinstance(step, Chunk):
            return dataclasses.replace(
                step,
                steps=renamed(step.steps, nodes, values),
                axes=tuple((values[v], axis) for v, axis in step.axes),
                assembled=tuple(values[v] for v in step.assembled),
                partial_sums=tuple(
                    (values[term], values[total]) for term, total in step.partial_sums
                ),
            )
        assert isinstance(step, int)
        return nodes[step]

    return tuple(map(rename, steps))
