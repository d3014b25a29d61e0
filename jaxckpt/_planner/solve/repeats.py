"""A schedule on a few repeats of a model's layers, which compiles in a fraction of the time.

    embed, layer 0, layer 1, ..., layer 30, head      runs as      embed, layers 0, 15 and 30, head

Blocks that compute the same from the same types are found in runs, and all but a few evenly spaced
periods of each run are left out. What a missing block would have made is taken from its twin in the
last period that ran, so each layer still waits for the one before. The result computes another
function, and serves only to learn how far the compiler strays from the estimates.

Finding the runs takes time linear in the blocks for each period that is tried.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

from jaxckpt._planner import tuning
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.schedule import Barrier, Chunk, Schedule, Step, Steps, reads, renamed
from jaxckpt._planner.solve.blocks import Derived, cut


class _Same(dict[int, int]):
    """A renaming that leaves alone what it doesn't list."""

    def __missing__(self, key: int) -> int:
        return key


class Shallow:
    """A graph without most of its repeated blocks.

    Attributes:
        graph: What the shorter schedules run on.
        share: The share of the step's nodes that remain.
    """

    def __init__(self, graph: Graph) -> None:
        derived = Derived(graph, graph.step)
        blocks = cut(graph, graph.step, derived)
        own = [
            [
                [n for n in half if n not in derived.nodes]
                for half in (block.forward, block.backward)
            ]
            for block in blocks
        ]
        self._twins, gone = _Same(), set[int]()
        for i, *twins in _left_out([_key(graph, halves) for halves in own]):
            gone.add(i)
            for half, twin in enumerate(twins):
                for n, m in zip(own[i][half], own[twin][half], strict=True):
                    self._twins.update(zip(graph.nodes[n].outs, graph.nodes[m].outs, strict=True))
        kept, dropped = set[int](), set[int]()
        for i, block in enumerate(blocks):
            (dropped if i in gone else kept).update(block.forward, block.backward)
        self._nodes = dropped - kept
        self._values = {v for n in self._nodes for v in graph.nodes[n].outs}
        self._read = {v for n in kept for v in graph.nodes[n].ins}
        self.share = len(kept) / max(len(kept | dropped), 1)

        forward, backward = (tuple(n for n in half if n in kept) for half in graph.step.halves)
        outputs, gradients = map(self._remaining, (graph.step.outputs, graph.step.gradients))
        nodes = [
            dataclasses.replace(
                node,
                ins=tuple(self._twins[v] for v in node.ins),
                loop=node.loop and node.loop.reading(self._twins),
            )
            if not self._twins.keys().isdisjoint(node.ins)
            else node
            for node in graph.nodes
        ]
        step = graph.step._make((forward, backward, outputs, gradients))
        self.graph = dataclasses.replace(graph, nodes=nodes, step=step)

    def of(self, schedule: Schedule) -> Schedule | None:
        """The same schedule on the blocks that remain, unless it can't do without the others."""
        graph = self.graph
        short = Schedule(*(renamed(self._kept(half), _Same(), self._twins) for half in schedule))
        needed = reads(graph, short.steps, graph.step.results)
        return None if any(v in graph.producers for v in needed) else short

    def _remaining(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(v for v in values if v not in self._values)

    def _kept(self, steps: Steps) -> Steps:
        return tuple(kept for step in steps if (kept := self._part_of(step)) is not None)

    def _part_of(self, step: Step) -> Step | None:
        if isinstance(step, Barrier):
            values = tuple(v for v in step.values if v in self._read)
            return Barrier(values) if values else None
        if not isinstance(step, Chunk):
            nodes = [step] if isinstance(step, int) else step.nodes()
            return step if self._nodes.isdisjoint(nodes) else None
        chunk = dataclasses.replace(
            step,
            steps=self._kept(step.steps),
            assembled=self._remaining(step.assembled),
            partial_sums=tuple(pair for pair in step.partial_sums if pair[0] not in self._values),
        )
        return chunk if chunk.results else None


def _key(graph: Graph, halves: list[list[int]]) -> Hashable:
    nodes = [graph.nodes[n] for half in halves for n in half]
    if any(node.effectful for node in nodes):
        return object()
    return len(halves[0]), *((node.op, *(graph.values[v] for v in node.outs)) for node in nodes)


def _left_out(keys: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Each block to leave out, with its twins in the nearest periods that stay: before, and after.

    Examples:
        >>> list(_left_out("xabababababy"))
        [(3, 1, 5), (4, 2, 6), (7, 5, 9), (8, 6, 10)]
    """
    numbers: dict[Hashable, int] = {}
    kinds, start = [numbers.setdefault(key, len(numbers)) for key in keys], 0

    def periods(period: int) -> int:
        later = range(start + period, len(kinds))
        stop = next((i for i in later if kinds[i] != kinds[i - period]), len(kinds))
        return (stop - start) // period

    while start < len(kinds):
        lengths = range(1, tuning.LONGEST_PERIOD + 1)
        period = max(lengths, key=lambda period: (periods(period) - tuning.REPEATS) * period)
        count = periods(period)
        if count <= tuning.REPEATS:
            start += 1
            continue
        stay = [i * (count - 1) // (tuning.REPEATS - 1) for i in range(tuning.REPEATS)]
        for before, after in itertools.pairwise(stay):
            for i in range((before + 1) * period, after * period):
                twin = start + i % period
                yield start + i, twin + before * period, twin + after * period
        start += count * period
