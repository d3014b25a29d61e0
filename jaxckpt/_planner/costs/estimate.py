"""What a schedule will cost, by following its buffers as XLA would fuse and free them.

Estimates rank schedules and explain them. Only the compiler's figure ever proves a budget.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, Graph, Node
from jaxckpt._planner.ir.schedule import (
    Barrier,
    Chunk,
    ScanPass,
    Segment,
    Step,
    ends,
    sliced,
    stacked,
    widened,
)

# So small that traffic only breaks ties in FLOPs.
TRAFFIC_WEIGHT = 1e-7
# The cost of starting a kernel, as bytes moved: it makes fewer, larger slices the cheaper ones.
_LAUNCH = 16384


@dataclasses.dataclass(slots=True)
class Buffer:
    """Memory that a value holds from step `born` through step `dies`."""

    value: int
    size: int
    born: int
    dies: int
    stored: bool = False
    readers: int = 0


class Usage(NamedTuple):
    """The bytes in use during each step, the buffers behind them, and the work done."""

    timeline: list[int]
    buffers: list[Buffer]
    flops: int
    traffic: int

    @property
    def peak(self) -> int:
        return max(self.timeline)

    @property
    def cost(self) -> float:
        return Work(0, self.flops, self.traffic).cost


class Work(NamedTuple):
    """What a step needs besides its operands and results."""

    scratch: int = 0
    flops: int = 0
    traffic: int = 0

    @property
    def cost(self) -> float:
        return self.flops + TRAFFIC_WEIGHT * self.traffic


def usage(
    graph: Graph, steps: Sequence[Step], *, held: Iterable[int] = (), keep: Iterable[int] = ()
) -> Usage:
    """Follows `steps`.

    Args:
        graph: What they run on.
        steps: The steps.
        held: The values that exist at the start, and count until their last use.
        keep: The values that must exist at the end.
    """
    current = {v: Buffer(v, graph.sizes[v], 0, 0, True) for v in held}
    buffers, trace = list(current.values()), []
    for time, step in enumerate(steps):
        ins, outs = ends(graph, step)
        read = [current[v] for v in ins if v in current]
        made = [Buffer(v, graph.sizes[v], time, time) for v in outs]
        if isinstance(step, ScanPass) and graph.nodes[step.node].op == LOOP_FORWARD:
            made[-1].size = residual_size(graph, step.node, step.segments)
        for buffer in made if graph.partial_sums and _adds_in_place(graph, step) else ():
            buffer.size *= buffer.value not in graph.partial_sums
        if isinstance(step, int) and graph.nodes[step].op == "scatter-add":
            read = [b for b in read if not graph.values[b.value].zero]
        current.update(zip(outs, made, strict=True))
        buffers += made
        trace.append((ins, read, made))
    for v in keep:
        if v in current:
            current[v].stored, current[v].dies = True, len(steps)

    change, flops, traffic = [0] * (len(steps) + 2), 0, 0
    for time in reversed(range(len(steps))):
        step, (ins, read, made) = steps[time], trace[time]
        op = graph.nodes[step].op if isinstance(step, int) else ""
        until = _fuse(op, time, read, made)
        for buffer in read:
            buffer.dies = max(buffer.dies, until)
            buffer.readers += 1
        work = _work(graph, step)
        change[time] += work.scratch
        change[time + 1] -= work.scratch
        flops += work.flops
        traffic += work.traffic
        if any(buffer.stored for buffer in made):
            traffic += _LAUNCH + sum(graph.sizes[v] for v in ins) + sum(b.size for b in made)
    buffers = [b for b in buffers if b.stored and b.size and b.value not in graph.external]
    for buffer in buffers:
        change[buffer.born] += buffer.size
        change[buffer.dies + 1] -= buffer.size
    return Usage(list(itertools.accumulate(change[:-1])), buffers, flops, traffic)


def _adds_in_place(graph: Graph, step: Step) -> bool:
    return not isinstance(step, int) or graph.nodes[step].op == "scatter-add"


def _fuse(op: str, time: int, read: list[Buffer], made: list[Buffer]) -> int:
    """Decides which of a step's values are stored, and returns how long it needs its operands."""
    if op not in ops.FUSIBLE:
        for buffer in (*read, *made):
            buffer.stored = True
        return time
    if op in ops.ALIASES and read:
        read[0].stored |= made[0].stored
        read[0].readers += made[0].readers - 1
        made[0].stored = False
    for buffer in made:
        buffer.stored |= op in ops.COSTLY and buffer.readers > 1
    # A stored result can take over the buffer of an operand that dies here.
    in_place = op in ops.ELEMENTWISE or op == "transpose"
    return max(time - in_place if b.stored else b.dies for b in made)


def residual_size(graph: Graph, node: int, segments: Sequence[Segment]) -> int:
    """The bytes that the loop at `node` stacks, with those of the loops inside it."""
    total = 0
    for segment in segments:
        kept = stacked(graph, node, segment)
        passes = (step for step in segment.forward if isinstance(step, ScanPass))
        nested = sum(
            residual_size(graph, scan_pass.node, scan_pass.segments) for scan_pass in passes
        )
        total += segment.count * (sum(graph.sizes[v] for v in kept) + nested)
    return total


def _work(graph: Graph, step: Step) -> Work:
    if isinstance(step, ScanPass):
        return pass_work(graph, step.node, step.segments, graph.nodes[step.node].op == LOOP_FORWARD)
    if isinstance(step, Chunk):
        key = "chunk", step.steps, step.axes, step.size
        return graph.remember(lambda: _chunk_work(graph, step), *key)
    if isinstance(step, Barrier):
        return Work()
    node = graph.nodes[step]
    return Work(_copies(graph, node), node.flops)


def _copies(graph: Graph, node: Node) -> int:
    """The bytes that a node needs for operands in another layout, or for indices."""
    if node.op == "select_and_scatter_add":
        return 2 * graph.sizes[node.outs[0]]
    if node.op == "threefry2x32":
        return 2 * graph.sizes[node.outs[0]]
    if node.op == "conv_general_dilated" and node.params["dimension_numbers"][0][0] != 0:
        return sum(graph.sizes[v] for v in node.ins)
    if node.op != "dot_general":
        return 0
    contracted, batch = node.params["dimension_numbers"]
    rank = len(graph.values[node.ins[0]].shape)
    moved = [tuple(axes) != tuple(range(len(axes))) for axes in batch]
    moved[0] |= min(contracted[0], default=rank) < rank - len(contracted[0])
    return sum(graph.sizes[v] for v, copied in zip(node.ins, moved, strict=True) if copied)


def _chunk_work(graph: Graph, chunk: Chunk) -> Work:
    inner = usage(sliced(graph, chunk, chunk.size), chunk.steps)
    added = 3 * sum(graph.sizes[v] for v in chunk.sums)
    flops = inner.flops * chunk.units // chunk.size
    return Work(
        inner.peak + accumulators(graph, chunk), flops, (inner.traffic + added) * chunk.count
    )


def accumulators(graph: Graph, chunk: Chunk) -> int:
    """The bytes, beyond the sums' own, that it takes to add up half-precision terms in single."""
    half = [v for v in widened(graph, chunk) if v not in graph.partial_sums]
    return 2 * sum(graph.sizes[v] for v in half) - graph.working_size(half)


def pass_work(graph: Graph, node: int, segments: Sequence[Segment], forward: bool) -> Work:
    """The work of one direction of a loop. Its scratch memory is on top of all its residuals."""
    scratch = flops = traffic = freed = 0
    for segment in reversed(segments):
        if segment.inner and not forward:
            there, back = (pass_work(graph, node, segment.inner, ahead) for ahead in (True, False))
            peak = residual_size(graph, node, segment.inner) + max(there.scratch, back.scratch)
            iteration = Work(peak, there.flops + back.flops, there.traffic + back.traffic)
        else:
            key = "step", int(forward), segment.forward, segment.backward
            one = graph.remember(
                lambda segment=segment: _step_work(graph, node, segment, forward), *key
            )
            iteration = Work(one.scratch, one.flops * segment.stride, one.traffic * segment.stride)
        residuals = residual_size(graph, node, [segment])
        scratch = max(scratch, iteration.scratch - freed)
        freed += 0 if forward else residuals
        flops += segment.count * iteration.flops
        traffic += segment.count * iteration.traffic + residuals
    return Work(scratch, flops, traffic)


def _step_work(graph: Graph, node: int, segment: Segment, forward: bool) -> Work:
    loop = graph.nodes[node].loop
    assert loop is not None
    kept = [] if segment.inner else stacked(graph, node, segment)
    ports = loop.forward if forward else loop.backward
    held = [*(c.enter for c in ports.carries), *(one for _, one in ports.xs)]
    if forward:
        one = usage(graph, segment.forward, held=held, keep=[*loop.body.outputs, *kept])
    else:
        one = usage(graph, segment.backward or (), held=[*held, *kept], keep=loop.body.gradients)
    return Work(one.peak, one.flops, one.traffic)
