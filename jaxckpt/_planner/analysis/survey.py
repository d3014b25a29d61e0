"""Which arrays a schedule holds, and where they come from. Everything here is an estimate."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt._base.sources import module_path, source_line
from jaxckpt._planner.costs.estimate import Buffer, usage
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node, Value
from jaxckpt._planner.ir.linearity import dependents, relations
from jaxckpt._planner.ir.schedule import (
    Chunk,
    ScanPass,
    Schedule,
    Segment,
    Step,
    ends,
    stacked,
)
from jaxckpt._planner.ir.slicing import sliced


class ArrayGroup(NamedTuple):
    """Arrays of one type that one operation makes: a single one, or one for each step of a scan.

    Attributes:
        size: Their bytes, all together.
        copies: How many there are.
        shape: The shape of each.
        dtype: Its dtype's name.
        role: "kept" by the forward pass for the backward pass, "temporary" within the forward
            pass, "recomputed" in the backward pass, or a "gradient" on its way back.
        module: The modules around the operation, such as "GPT2/h_0/attn" or "layers/3/mlp".
        source: Its file and line, such as "model.py:88".
        code: The text of that line.
        name: The tag from `jaxckpt.name`, if any.
    """

    size: int
    copies: int
    shape: tuple[int, ...]
    dtype: str
    role: str
    module: str
    source: str
    code: str
    name: str

    @property
    def type(self) -> str:
        """Such as "f32[8,1024]"."""
        return str(Value(self.shape, self.dtype, 0))


class _Piece(NamedTuple):
    value: int
    type: Value
    copies: int
    role: str


class Survey:
    """The arrays of one schedule.

    Attributes:
        peak: Those in memory at its peak.
        kept: Those that the forward pass leaves for the backward pass.
        recomputed: Those that the backward pass makes again.
    """

    def __init__(self, graph: Graph, schedule: Schedule, names: Mapping[int, str]) -> None:
        self._graph = graph
        links = list(relations(graph, graph.nodes_of_all_forms))
        self._gradients = dependents(links, [graph.cotangent])
        self._producers = {v: node for node in (*links, *graph.nodes) for v in node.outs}
        steps, boundary = schedule.steps, len(schedule.forward)
        lists = [
            list(self._at_peak(graph, steps, boundary, graph.step.gradients)),
            list(self._kept(graph, steps, boundary, graph.step.gradients)),
            list(self._made_again((*self._run_early(schedule.forward), *schedule.backward), 1)),
        ]
        stored = {piece.value for pieces in lists for piece in pieces}
        self._names = {self._stand_in(v, stored): name for v, name in names.items()} | {**names}
        self.peak, self.kept, self.recomputed = map(self._grouped, lists)

    def _is_forward(self, scan_pass: ScanPass) -> bool:
        return self._graph.nodes[scan_pass.node].op == LOOP_FORWARD

    def _boundary(self, steps: Sequence[Step]) -> int:
        """Where the backward pass starts in a slice, such as a micro-batch, that runs both."""
        for i, step in enumerate(steps):
            if not self._gradients.isdisjoint(ends(self._graph, step)[1]):
                return i + 1 if isinstance(step, Chunk) else i
        return len(steps) + 1

    def _run_early(self, forward: Sequence[Step]) -> Iterator[Step]:
        """The steps of the backward pass that are inside slices of the forward pass."""
        for step in forward:
            if isinstance(step, Chunk):
                yield from step.steps[self._boundary(step.steps) :]

    def _kept(
        self, graph: Graph, steps: Sequence[Step], boundary: int, keep: Iterable[int] = ()
    ) -> Iterator[_Piece]:
        """What is held when the last of the forward pass ends, be that in one slice of many."""
        buffers = usage(graph, steps, keep=keep).buffers
        yield from self._pieces(
            graph, steps, (b for b in buffers if b.born < boundary <= b.dies), boundary
        )
        for step in reversed(steps[:boundary]):
            if isinstance(step, Chunk) and (inner := self._boundary(step.steps)) <= len(step.steps):
                yield from self._kept(sliced(graph, step, step.size), step.steps, inner)
                break

    def _at_peak(
        self, graph: Graph, steps: Sequence[Step], boundary: int, keep: Iterable[int] = ()
    ) -> Iterator[_Piece]:
        """What is held at the peak of `steps`, which are the forward pass up to `boundary`."""
        used = usage(graph, steps, keep=keep)
        time = used.timeline.index(used.peak)
        live = [buffer for buffer in used.buffers if buffer.born <= time <= buffer.dies]
        yield from self._pieces(graph, steps, live, boundary)
        step = steps[time] if time < len(steps) else None
        inner: Sequence[Step] = ()
        if isinstance(step, Chunk):
            graph, inner = sliced(graph, step, step.size), step.steps
        elif isinstance(step, ScanPass):
            segment, forward = step.segments[-1], self._is_forward(step)
            while segment.inner and not forward:
                yield from self._residuals(graph, step.node, segment.inner, 1, "recomputed")
                segment = segment.inner[-1]
            inner = segment.forward if forward else segment.backward or ()
        if inner:
            yield from self._at_peak(graph, inner, self._boundary(inner) if time < boundary else 0)

    def _pieces(
        self, graph: Graph, steps: Sequence[Step], buffers: Iterable[Buffer], boundary: int
    ) -> Iterator[_Piece]:
        for buffer in buffers:
            v, producer = buffer.value, steps[buffer.born]
            role = "kept" if buffer.dies >= boundary else "temporary"
            role = "recomputed" if buffer.born >= boundary else role
            if isinstance(producer, ScanPass) and not graph.sizes[v]:
                yield from self._residuals(graph, producer.node, producer.segments, 1, role)
            else:
                yield _Piece(v, graph.values[v], 1, "gradient" if self._is_gradient(v) else role)

    def _is_gradient(self, v: int) -> bool:
        return v in self._gradients or self._graph.values[v].zero

    def _residuals(
        self, graph: Graph, node: int, segments: Sequence[Segment], times: int, role: str
    ) -> Iterator[_Piece]:
        for segment in segments:
            for v in stacked(graph, node, segment):
                yield _Piece(v, graph.values[v], times * segment.count, role)
            for step in segment.forward:
                if isinstance(step, ScanPass):
                    yield from self._residuals(
                        graph, step.node, step.segments, times * segment.count, role
                    )

    def _made_again(self, steps: Sequence[Step], times: int) -> Iterator[_Piece]:
        """What `steps` of the backward pass store that does not depend on the loss's cotangent."""
        made = {buffer.value for buffer in usage(self._graph, steps).buffers}
        for step in steps:
            if isinstance(step, Chunk):
                made.difference_update(step.outputs)
                yield from self._made_again(step.steps, times)
            elif isinstance(step, ScanPass):
                yield from self._made_in_loop(step.segments, times, self._is_forward(step))
        for v in sorted(made):
            if not self._is_gradient(v):
                yield _Piece(v, self._graph.values[v], times, "recomputed")

    def _made_in_loop(
        self, segments: Sequence[Segment], times: int, forward: bool
    ) -> Iterator[_Piece]:
        for segment in segments:
            if forward:
                yield from self._made_again(segment.forward, times * segment.count * segment.stride)
            elif segment.inner:
                for ahead in (True, False):
                    yield from self._made_in_loop(segment.inner, times * segment.count, ahead)
            else:
                yield from self._made_again(segment.backward or (), times * segment.count)

    def _stand_in(self, v: int, stored: set[int]) -> int:
        """The array that is stored in place of `v`, if XLA computes `v` from it on the fly."""
        values = self._graph.values
        while (
            v not in stored and (producer := self._producers.get(v)) and producer.op in ops.FUSIBLE
        ):
            alike = [u for u in producer.ins if values[u].elements == values[v].elements]
            made = [u for u in alike if u in self._producers and not self._is_broadcast(u)]
            if not made:
                break
            v = max(made)
        return v

    def _is_broadcast(self, v: int) -> bool:
        return self._producers[v].op == "broadcast_in_dim"

    def _producer(self, v: int) -> Node:
        """The node that made `v` or, for a loop's carry or slice, what that was taken from."""
        producer, seen = self._producers[v], {v}
        while producer.origin is None:
            sources = [u for u in producer.ins if u in self._producers and u not in seen]
            if not sources:
                break
            seen.add(sources[-1])
            producer = self._producers[sources[-1]]
        return producer

    def _grouped(self, pieces: Iterable[_Piece]) -> tuple[ArrayGroup, ...]:
        counts: collections.Counter[tuple[int, Value, str]] = collections.Counter()
        for piece in pieces:
            counts[piece.value, piece.type, piece.role] += piece.copies
        groups = []
        for (v, kind, role), count in counts.items():
            origin = self._producer(v).origin
            line = source_line(origin)
            groups.append(
                ArrayGroup(
                    size=count * kind.elements * kind.itemsize,
                    copies=count,
                    shape=kind.shape,
                    dtype=kind.dtype,
                    role=role,
                    module=module_path(origin),
                    source=str(line or ""),
                    code=line.code if line else "",
                    name=self._names.get(v, ""),
                )
            )
        return tuple(sorted((g for g in groups if g.size), key=lambda group: -group.size))
