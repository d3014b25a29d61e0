"""A schedule: the order in which a graph's nodes run. A node listed again is recomputed.

A step is a node's number, or a `Directive`. Costs and emission each dispatch on the kind of
directive in one place, which keeps JAX out of this folder.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from jaxckpt._planner.ir.graph import Body, Graph


class Directive(Protocol):
    """A step that is more than one node."""

    def reads(self, graph: Graph) -> Sequence[int]:
        """The values that must exist before it."""
        ...

    def writes(self, graph: Graph) -> Sequence[int]:
        """The values that exist after it."""
        ...

    def nodes(self) -> Iterable[int]:
        """The nodes that it runs, without entering loops."""
        ...

    def children(self) -> Iterable["Steps"]:
        """The lists of steps inside it."""
        ...

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "Directive":
        """The same on another copy of its nodes."""
        ...


Step = int | Directive
Steps = tuple[Step, ...]


@dataclasses.dataclass(frozen=True)
class Barrier:
    """Hides `values` from the compiler until the steps before it are done.

    Without it XLA would merge what is computed from them with the first copy, or start too soon.
    """

    values: tuple[int, ...]

    def reads(self, graph: Graph) -> Sequence[int]:
        return self.values

    def writes(self, graph: Graph) -> Sequence[int]:
        return ()

    def nodes(self) -> Iterable[int]:
        return ()

    def children(self) -> Iterable[Steps]:
        return ()

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "Barrier":
        return Barrier(tuple(values[v] for v in self.values))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Runs `steps` once for each slice of an axis.

    Attributes:
        axes: The axis of each sliced value. They all divide into `shards * units` equal parts.
        shards: A slice takes from this many equal ranges of the axis, one on each device.
        size: The units in a slice. The last slice has what is left.
        assembled: The values that are put together from their slices.
        partial_sums: The values that each slice adds to a sum, each with that sum.
        windows: If the slices are tiles, the (value, rate, low, high) of each sliced value, and of
            the terms of each sum. Then the axes needn't divide equally. See `ir/tiles.py`.
        cyclic: Whether the tiles go round a ring.
        replicas: If each device runs it on its own share of the batch, see `ir/replicas.py`.
    """

    steps: Steps
    axes: tuple[tuple[int, int], ...]
    shards: int
    units: int
    size: int
    assembled: tuple[int, ...]
    partial_sums: tuple[tuple[int, int], ...]
    windows: tuple[tuple[int, int, int, int], ...] = ()
    cyclic: bool = False
    replicas: tuple[Any, ...] = ()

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
        return (*self.assembled, *(part for part, _ in self.partial_sums))

    @property
    def count(self) -> int:
        return -(-self.units // self.size)

    @property
    def rest(self) -> int:
        """The units in a shorter last slice, or 0. A last tile just runs on past the end."""
        return 0 if self.windows and not self.cyclic else self.units % self.size

    def reads(self, graph: Graph) -> Sequence[int]:
        return graph.remember(lambda: reads(graph, self.steps), "reads", self.steps)

    def writes(self, graph: Graph) -> Sequence[int]:
        return self.outputs

    def nodes(self) -> Iterable[int]:
        return nodes_of(self.steps)

    def children(self) -> Iterable[Steps]:
        return (self.steps,)

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "Chunk":
        return dataclasses.replace(
            self,
            steps=renamed(self.steps, nodes, values),
            axes=tuple((values[v], axis) for v, axis in self.axes),
            assembled=tuple(values[v] for v in self.assembled),
            partial_sums=tuple((values[part], values[total]) for part, total in self.partial_sums),
            windows=tuple((values[v], rate, low, high) for v, rate, low, high in self.windows),
            replicas=(),
        )


@dataclasses.dataclass(frozen=True)
class Segment:
    """`count` iterations of a loop.

    With no `inner`, an iteration is one step, and what `backward` reads of `forward` is stacked.
    With `inner`, an iteration is a group of steps: only the carry is stacked, and the backward pass
    runs the group again as `inner` says.
    """

    count: int
    forward: Steps
    backward: Steps | None = None
    inner: tuple["Segment", ...] = ()

    @property
    def stride(self) -> int:
        """The steps in one iteration."""
        return sum(segment.count * segment.stride for segment in self.inner) or 1

    def children(self) -> Iterator[Steps]:
        yield from (self.forward, self.backward or ())
        for segment in self.inner:
            yield from segment.children()

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "Segment":
        return dataclasses.replace(
            self,
            forward=renamed(self.forward, nodes, values),
            backward=self.backward and renamed(self.backward, nodes, values),
            inner=tuple(segment.renamed(nodes, values) for segment in self.inner),
        )


@dataclasses.dataclass(frozen=True)
class ScanPass:
    """Runs one direction of a loop. Segments with no backward steps leave no residuals.

    A scan's segments follow each other. Any other loop has one for each of its bodies.
    """

    node: int
    segments: tuple[Segment, ...]

    def reads(self, graph: Graph) -> Sequence[int]:
        return graph.nodes[self.node].ins

    def writes(self, graph: Graph) -> Sequence[int]:
        return graph.nodes[self.node].outs

    def nodes(self) -> Iterable[int]:
        return (self.node,)

    def children(self) -> Iterable[Steps]:
        return (steps for segment in self.segments for steps in segment.children())

    def renamed(self, nodes: Mapping[int, int], values: Mapping[int, int]) -> "ScanPass":
        return ScanPass(nodes[self.node], tuple(s.renamed(nodes, values) for s in self.segments))


class Schedule(NamedTuple):
    """The steps that run before the loss is returned, and those that run after it."""

    forward: Steps
    backward: Steps

    @property
    def steps(self) -> Steps:
        return *self.forward, *self.backward


def bare_pass(graph: Graph, n: int, steps: Callable[[Body], Steps]) -> ScanPass:
    """The forward direction of a loop with no residuals, given the `steps` of each body."""
    loop = graph.loop(n)
    return ScanPass(n, tuple(Segment(loop.length, steps(body)) for body in loop.bodies))


def with_residuals(graph: Graph, nodes: Iterable[int]) -> Steps:
    """`nodes` as steps, in which each loop stacks all that its transpose reads."""

    def step(n: int) -> Step:
        loop = graph.nodes[n].loop
        if loop is None or not graph.nodes[n].paired:
            return n
        steps = functools.partial(with_residuals, graph)
        segments = (Segment(loop.length, steps(b.forward), steps(b.backward)) for b in loop.bodies)
        return ScanPass(n, tuple(segments))

    return tuple(map(step, nodes))


def opened(graph: Graph, step: Step) -> Step:
    """The step itself or, for a loop with no transpose, the pass that runs its nodes in order."""
    if isinstance(step, int) and graph.nodes[step].loop and not graph.nodes[step].paired:
        return bare_pass(graph, step, lambda body: body.forward)
    return step


def nodes_of(steps: Iterable[Step]) -> Iterator[int]:
    """The nodes that `steps` run, without entering loops."""
    for step in steps:
        if isinstance(step, int):
            yield step
        else:
            yield from step.nodes()


def directives(steps: Iterable[Step]) -> Iterator[Directive]:
    """Each directive in `steps`, at any depth."""
    for step in steps:
        if not isinstance(step, int):
            yield step
            for inner in step.children():
                yield from directives(inner)


def ends(graph: Graph, step: Step) -> tuple[Sequence[int], Sequence[int]]:
    """What a step reads, and what it writes."""
    if isinstance(step, int):
        node = graph.nodes[step]
        return node.ins, node.outs
    return step.reads(graph), step.writes(graph)


def reads(graph: Graph, steps: Iterable[Step], then: Iterable[int] = ()) -> list[int]:
    """The values that must exist for `steps` to run, and for `then` to be read after them."""
    found: dict[int, None] = {}
    written: set[int] = set()
    for ins, outs in (*(ends(graph, step) for step in steps), (then, ())):
        for v in ins:
            if v not in written:
                found[v] = None
        written.update(outs)
    return list(found)


def writes(graph: Graph, steps: Iterable[Step]) -> set[int]:
    return {v for step in steps for v in ends(graph, step)[1]}


def renamed(steps: Steps, nodes: Mapping[int, int], values: Mapping[int, int]) -> Steps:
    """The same steps on another copy of their nodes."""
    return tuple(nodes[s] if isinstance(s, int) else s.renamed(nodes, values) for s in steps)


def stacked(graph: Graph, node: int, segment: Segment) -> list[int]:
    """The values that each iteration of `segment` adds to the residuals of the loop at `node`."""
    loop = graph.loop(node)
    entering = [carry.enter for carry in loop.forward.carries]
    if segment.inner or segment.backward is None:
        return entering if segment.inner else []
    backward = segment.backward

    def find() -> list[int]:
        own = writes(graph, segment.forward).union(entering)
        return [v for v in reads(graph, backward, loop.body.gradients) if v in own]

    return graph.remember(find, "stacked", segment.forward, segment.backward)
