"""Whether a step has rows to skip, and all that emitting it so needs to know."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import replicas
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._planner.ir.padded import Padded
from jaxckpt._planner.ir.replicas import Replicas
from jaxckpt._planner.ir.schedule import (
    Barrier,
    Chunk,
    Schedule,
    Step,
    ends,
    nodes_of,
    reads,
    writes,
)
from jaxckpt._planner.masks import attention
from jaxckpt._planner.masks.needs import Liveness, liveness
from jaxckpt._planner.masks.regions import finest_starts, is_free, with_row_loops
from jaxckpt._planner.masks.rows import RowLoop, Rows, Wanted
from jaxckpt._planner.masks.spaces import is_heavy
from jaxckpt._planner.masks.trips import trip_size


class Work(NamedTuple):
    """A matmul's FLOPs in the whole step, and if it can skip, its rows and those that it needs."""

    node: int
    flops: int
    rows: Rows | None = None
    wanted: Sequence[Wanted] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Skipping:
    """A step's dead rows, and the devices that skip them.

    Attributes:
        graph: The step, in the form that is scheduled.
        cost: What a trip costs, in rows.
        spread: How the batch lies on several devices, if it does.
        branches: Whether each loop has a branch of its own for when few of its rows are dead.
    """

    graph: Graph
    cost: int
    spread: Replicas | None = None
    branches: bool = False

    @property
    def liveness(self) -> Liveness:
        return self.graph.remember(lambda: liveness(self.graph), "liveness")

    @functools.cached_property
    def work(self) -> list[Work]:
        """Each matmul of the step."""
        return list(self._work((*self.graph.step.forward, *self.graph.step.backward), 1))

    def _work(self, nodes: Iterable[int], times: int) -> Iterator[Work]:
        for n in nodes:
            node = self.graph.nodes[n]
            if node.loop:
                yield from self._work(node.half()[1], times * node.loop.length)
            elif is_heavy(node):
                yield Work(n, times * node.flops, *self._rows(n))

    def _rows(self, n: int) -> tuple[Rows | None, Sequence[Wanted]]:
        node = self.graph.nodes[n]
        if node.op in attention.OURS:
            # The kernel skips its own tiles. The first result of either pass is like the queries.
            batch, length = self.graph.values[node.outs[0]].shape[:2]
            rows = Rows(self.graph, self.liveness, (batch, length), in_blocks=False)
            live = rows.live(node.outs[0], ((0, length), (1, 1)))
            return (rows, [live]) if live else (None, ())
        for rows, member in finest_starts(self.graph, self.liveness, n, self._least):
            return rows, rows.wanted(member) or ()
        return None, ()

    @property
    def share(self) -> float:
        """The share of the step's arithmetic that has rows to skip."""
        skipping = sum(work.flops for work in self.work if work.rows)
        return skipping / max(sum(work.flops for work in self.work), 1)

    @property
    def _least(self) -> int:
        """With fewer rows than this, a second trip would cost as much as half of them."""
        return 2 * self.cost

    def steps(
        self, graph: Graph, steps: Sequence[Step], keep: Iterable[int], *, apart: bool
    ) -> list[Step]:
        """`steps` with loops over the live rows.

        Args:
            graph: The graph, or that of a slice.
            steps: The steps.
            keep: The values that are read afterwards.
            apart: Whether each device already runs these steps on its own share of the batch.
        """
        spread, keep = None if apart else self.spread, list(keep)
        if spread:
            place = functools.partial(_on_each_device, graph, spread)
            return with_row_loops(graph, self.liveness, steps, keep, self._least, place)
        opened: list[Step] = []
        for i, step in enumerate(steps):
            if isinstance(step, Chunk) and self._opens(graph, step, steps[i + 1 :], keep):
                opened += (each for each in step.steps if not isinstance(each, Barrier))
            else:
                opened.append(step)
        return self._in_loops(graph, opened, keep)

    def _in_loops(self, graph: Graph, steps: Sequence[Step], keep: Iterable[int]) -> list[Step]:
        return with_row_loops(graph, self.liveness, steps, keep, self._least, lambda loop: loop)

    def _opens(self, graph: Graph, chunk: Chunk, later: Sequence[Step], keep: list[int]) -> bool:
        """Whether a chunk's nodes can take its place, and so share a loop with their neighbours."""
        if self.branches or any(part != total for part, total in chunk.partial_sums):
            return False
        shares = [trip_size(r, self.cost) / r.count for r in self._loops_for(graph, chunk)]
        if not shares or max(shares) > chunk.size / chunk.units:
            return False
        # What follows must go on reading its own copies of the values that the chunk recomputes.
        private = writes(graph, chunk.steps).difference(chunk.outputs)
        return private.isdisjoint(reads(graph, later, keep))

    def replaces(self, graph: Graph, chunk: Chunk, *, apart: bool) -> bool:
        """Whether loops over all of a chunk's rows would need no more memory than its slices do.

        They can then fill each trip from the whole batch. That is the case for a sliced loss head,
        and for one sliced layer whose attention is fused.
        """
        return (apart or not self.spread) and bool(self._loops_for(graph, chunk))

    def _loops_for(self, graph: Graph, chunk: Chunk) -> list[Rows]:
        """The rows of each loop that would replace a chunk's slices, or nothing if none may."""
        if chunk.windows or chunk.shards > 1 or chunk.replicas:
            return []
        cut = dict(chunk.axes)
        room = max(graph.sizes[v] for v in (*chunk.reads(graph), *chunk.outputs))
        # A fused kernel holds little beside its operands. But those of many layers add up, so
        # micro-batches of a whole model stay as they are.
        used = [graph.nodes[n].op for n in set(nodes_of(chunk.steps))]
        kernels = [op for op in attention.OURS if used.count(op) == 1]

        def is_harmless(step: Step) -> bool:
            is_small = all(v not in cut or graph.sizes[v] <= room for v in ends(graph, step)[1])
            if not isinstance(step, int):
                return isinstance(step, Barrier) or (isinstance(step, RowLoop) and is_small)
            node = graph.nodes[step]
            is_light = node.op in kernels or not (is_heavy(node) or node.loop)
            return is_free(graph, node) or (is_small and is_light)

        steps = self._in_loops(graph, chunk.steps, chunk.results)
        loops = [step.rows for step in steps if isinstance(step, RowLoop)]
        return loops if all(map(is_harmless, steps)) else []


def _on_each_device(graph: Graph, spread: Replicas, loop: RowLoop) -> Chunk | None:
    """The nodes of a loop as a chunk of one slice, which each device runs on its own examples.

    Each then makes the loop again, with as many trips as its own rows need. The sums over the
    devices come after it, as no device may wait for another inside.
    """
    nodes, batch = tuple(dict.fromkeys(loop.nodes())), dict(spread.axes)
    touched = (v for n in nodes for v in graph.nodes[n].ins + graph.nodes[n].outs)
    axes = tuple({v: batch[v] for v in touched if v in batch}.items())
    units, rest = divmod(math.gcd(*(graph.values[v].shape[d] for v, d in axes)), spread.count)
    if rest or not units:
        return None
    written = loop.writes(graph)
    sums = tuple((v, v) for v, _ in loop.sums if v not in batch)
    assembled = tuple(v for v in written if (v, v) not in sums)
    own = spread._replace(axes=axes)
    chunk = Chunk(nodes, axes, spread.count, units, units, assembled, sums, replicas=own)
    # The rows must lie along the batch: each device would otherwise have only part of a result.
    is_of_rows = replicas.unreduced(graph, chunk).issuperset(chunk.sums) and set(assembled) <= {
        *batch
    }
    return chunk if is_of_rows and replicas.is_sound(graph, chunk) else None


def in_scheduled_form(graph: Graph, schedule: Schedule) -> Graph:
    """The graph with the form that a schedule runs as its step."""
    nodes = set(nodes_of((*schedule.forward, *schedule.backward)))
    if nodes <= {*graph.step.forward, *graph.step.backward}:
        return graph
    form = next(f for f in graph.forms if nodes <= {*f.step.forward, *f.step.backward})
    return graph.remember(lambda: graph.in_form(form), "in form", form)


def skipping_of(graph: Graph, padded: Padded) -> Skipping:
    """How a step runs a padded batch."""
    spread = Replicas(*padded.spread) if padded.spread else None
    return Skipping(in_scheduled_form(graph, padded.schedule), padded.trip, spread, padded.always)
