"""What a schedule will cost, by following its buffers as XLA would fuse and free them.

One pass backward decides which values are stored and when each dies. One pass forward gives each
stored value a kernel, which reads the stored values behind everything that is fused into it. A
loop's body is followed once, so the time taken is linear in the length of the schedule.

    h = x @ w           stored, as a matmul is a kernel of its own
    t = tanh(h) * 2     never stored: it is computed where it is read, so `h` lives until then
    y = t + x           stored, and may take over the buffer of `h`

Estimates rank schedules and explain them. Only the compiler's figure ever proves a budget.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxckpt._planner.costs.model import FLOPS, CostModel
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import LOOP_FORWARD, SCAN, Graph, Node
from jaxckpt._planner.ir.schedule import Chunk, ScanPass, Segment, Step, ends, opened, stacked
from jaxckpt._planner.ir.slicing import sliced, widened


@dataclasses.dataclass(slots=True)
class Buffer:
    """Memory that a value holds from step `born` through step `dies`, if it is `stored`."""

    value: int
    size: int
    born: int
    dies: int
    stored: bool = False
    readers: int = 0
    reduced: bool = False
    added: bool = False


class Usage(NamedTuple):
    """The bytes in use during each step, the buffers behind them, and the cost of all the steps."""

    timeline: list[int]
    buffers: list[Buffer]
    cost: float

    @property
    def peak(self) -> int:
        return max(self.timeline)


class StepWork(NamedTuple):
    """The bytes that a step needs besides its operands and results, and its cost."""

    scratch: int = 0
    cost: float = 0.0


# A step with its node if it is one, its operands, and the buffers that it reads and makes.
_StepBuffers = tuple[Step, Node | None, Sequence[int], list[Buffer], list[Buffer]]


def usage(
    graph: Graph,
    steps: Sequence[Step],
    costs: CostModel = FLOPS,
    *,
    held: Iterable[int] = (),
    keep: Iterable[int] = (),
) -> Usage:
    """Follows `steps`.

    Args:
        graph: What they run on.
        steps: The steps.
        costs: What prices them.
        held: The values that exist at the start, and count until their last use.
        keep: The values that must exist at the end.
    """
    sizes = graph.sizes
    current = {v: Buffer(v, sizes[v], 0, 0, True) for v in held}
    buffers, rows = list(current.values()), list[_StepBuffers]()
    for time, step in enumerate(steps):
        node = graph.nodes[step] if isinstance(step, int) else None
        if node and node.loop and not node.paired:
            step, node = opened(graph, step), None
        ins, outs = (node.ins, node.outs) if node else ends(graph, step)
        read = [current[v] for v in ins if v in current]
        made = [Buffer(v, sizes[v], time, time, added=v in graph.partial_sums) for v in outs]
        if node is None or node.op == "scatter-add":
            # These add to a running total in place, and a scatter needs no zeros to start from.
            for buffer in (b for b in made if b.added):
                buffer.size = 0
            read = [b for b in read if not (node and graph.values[b.value].zero)]
        if isinstance(step, ScanPass) and graph.nodes[step.node].op == LOOP_FORWARD:
            made[-1].size = residual_size(graph, step.node, step.segments, costs)
        for buffer in made:
            current[buffer.value] = buffer
        buffers += made
        rows.append((step, node, ins, read, made))
    for v in keep:
        if v in current:
            current[v].stored, current[v].dies = True, len(steps)

    change, cost = [0] * (len(steps) + 2), 0.0
    for time in reversed(range(len(steps))):
        step, node, _, read, made = rows[time]
        until = _fuse(_op_of(graph, node), time, read, made, costs)
        if node and costs.fuses_reductions and ops.rule(node.op).unit == "matmul":
            # A card's matmul adds to a running total in place.
            made[0].size = 0 if made[0].added and not made[0].readers else made[0].size
        for buffer in read:
            buffer.dies = max(buffer.dies, until)
            buffer.readers += 1
        work = _work(graph, step, costs)
        change[time] += work.scratch
        change[time + 1] -= work.scratch
        cost += work.cost
    cost += _kernels(graph, rows, costs)
    buffers = [b for b in buffers if b.stored and b.size and b.value not in graph.external]
    for buffer in buffers:
        # XLA may fuse a reduction with the operand's other readers, which then can't overwrite it.
        # That happens on sequences so long that their residuals are offloaded, and seldom else.
        if costs.offloaded and buffer.reduced and buffer.dies + 1 < len(rows):
            _, node, _, _, made = rows[buffer.dies + 1]
            if node and node.op in ops.ELEMENTWISE and made[0].stored:
                buffer.dies += 1
        change[buffer.born] += buffer.size
        change[buffer.dies + 1] -= buffer.size
    return Usage(list(itertools.accumulate(change[:-1])), buffers, cost)


def _op_of(graph: Graph, node: Node | None) -> str:
    """The operation that a node fuses as, once XLA has simplified it."""
    if node is None:
        return ""
    # A matrix's transpose is folded into the matmul beside it.
    if node.op == "transpose" and len(graph.values[node.outs[0]].shape) == 2:
        return "reshape"
    # An outer product, such as one example's part of a weight's gradient, sums nothing.
    if node.op == "dot_general" and node.flops <= 2 * graph.values[node.outs[0]].elements:
        return "mul"
    # The transpose of a dynamic slice. It is nearly always added to a total, and so never stored.
    if _is_window_in_zeros(graph, node):
        return "pad"
    return node.op


def _is_window_in_zeros(graph: Graph, node: Node) -> bool:
    return node.op == "dynamic_update_slice" and graph.values[node.ins[0]].zero


def _window(graph: Graph, node: Node, in_zeros: dict[int, int]) -> int | None:
    """The value that a node writes over a part of its operand, if it leaves the rest in place.

    XLA turns `total + update(zeros, part, i)` into `update(total, slice(total, i) + part, i)`. So a
    loop that takes a few rows of a large array in each step pays only for those, in both passes.
    `in_zeros` collects the `part` of each such update.
    """
    if _is_window_in_zeros(graph, node):
        in_zeros[node.outs[0]] = node.ins[1]
    elif node.op == "dynamic_update_slice":
        return node.ins[1]
    elif in_zeros and node.op in ("add", "add_any"):
        return next((in_zeros[v] for v in node.ins if v in in_zeros), None)
    return None


def _fuse(op: str, time: int, read: list[Buffer], made: list[Buffer], costs: CostModel) -> int:
    """Decides which of a step's values are stored, and returns how long it needs its operands."""
    if op not in ops.FUSIBLE:
        on_the_fly = costs.fuses_reductions and op in ops.REDUCTIONS
        for buffer in made if on_the_fly else (*read, *made):
            buffer.stored = True
        for buffer in read:
            buffer.reduced |= on_the_fly
        return time
    if op in ops.ALIASES and read:
        read[0].stored |= made[0].stored
        read[0].readers += made[0].readers - 1
        read[0].added |= made[0].added
        made[0].stored = False
    for buffer in made:
        buffer.stored |= op in ops.COSTLY and buffer.readers > 1 and not costs.fuses_reductions
    if any(buffer.reduced and not buffer.stored for buffer in made):
        for buffer in read:
            buffer.reduced = True
    # A stored result can take over the buffer of an operand that dies here.
    in_place = op in ops.ELEMENTWISE or op == "transpose"
    needed = time - 1 if in_place else time
    return max(needed if b.stored else b.dies for b in made)


def _kernels(graph: Graph, rows: Sequence[_StepBuffers], costs: CostModel) -> float:
    """The cost of the nodes, once it is known which values are stored."""
    values, sizes, total = graph.values, graph.sizes, 0.0
    # For each value that is not stored: the stored ones behind it, and its costly nodes' results.
    fused: dict[int, tuple[set[int], set[int]]] = {}
    in_zeros: dict[int, int] = {}
    reads = collections.Counter(v for _, _, ins, _, _ in rows for v in ins)
    for _, node, ins, _, made in rows:
        sources, costly = set[int](), set[int]()
        for v in ins if node else ():
            if v in fused and reads[v] == 1 and len(fused[v][0]) > len(sources):
                # Its only reader takes its sets over. Copying them makes a long sum quadratic.
                (sources, costly), so_far = fused.pop(v), (sources, costly)
                sources |= so_far[0]
                costly |= so_far[1]
            elif v in fused:
                sources |= fused[v][0]
                costly |= fused[v][1]
            else:
                sources.add(v)
        if node and node.op in ops.COSTLY:
            costly.add(node.outs[0])
        written = 0
        for buffer in made:
            if buffer.stored:
                fused.pop(buffer.value, None)
                written += buffer.size
            else:
                shared = len(made) > 1
                fused[buffer.value] = (set(sources), set(costly)) if shared else (sources, costly)
        window = node and _window(graph, node, in_zeros)
        if node and (written or node.flops):
            if window is not None:
                written = sizes[window]
                read = sum(min(sizes[v], written) for v in sources)
            elif node.op in ops.FUSIBLE:
                # A slice or a gather reads no more elements than it writes.
                most = max(values[v].elements for v in node.outs) * len(node.outs)
                read = sum(min(sizes[v], most * values[v].itemsize) for v in sources)
            else:
                read = sum(sizes[v] for v in sources)
            elements = sum(values[v].elements for v in costly)
            total += costs.kernel(graph, node, read + written, elements)
    return total


def residual_size(
    graph: Graph, node: int, segments: Sequence[Segment], costs: CostModel = FLOPS
) -> int:
    """The bytes that the loop at `node` stacks on the device, with those of the loops inside it."""
    total = 0
    for segment in segments:
        # Of what is offloaded, one step's is in use while the next is on its way.
        count = min(segment.count, 2) if costs.offloaded else segment.count
        total += count * _row_size(graph, node, segment, costs)
    return total


def _row_size(graph: Graph, node: int, segment: Segment, costs: CostModel) -> int:
    def find() -> int:
        inner = (step for step in segment.forward if isinstance(step, ScanPass))
        nested = sum(residual_size(graph, scan.node, scan.segments, costs) for scan in inner)
        return nested + sum(graph.sizes[v] for v in stacked(graph, node, segment))

    key = "row", segment.forward, segment.backward, len(segment.inner), costs
    return graph.remember(find, *key)


def scratch_of(graph: Graph, node: Node, costs: CostModel) -> int:
    """The bytes that a node needs inside. Only a CPU copies the operands of a product."""
    rule = ops.rule(node.op)
    copies = costs.fuses_reductions and node.op in ("dot_general", "conv_general_dilated")
    return rule.scratch(ops.Site.of(node, graph.values)) if rule.scratch and not copies else 0


def _work(graph: Graph, step: Step, costs: CostModel) -> StepWork:
    """A directive's own work, or a node's scratch memory."""
    match step:
        case int():
            node = graph.nodes[step]
            return StepWork(scratch_of(graph, node, costs))
        case ScanPass():
            forward = graph.nodes[step.node].op == LOOP_FORWARD
            return pass_work(graph, step.node, step.segments, forward, costs)
        case Chunk():
            key = "chunk", step.steps, step.axes, step.size, costs
            return graph.remember(lambda: _chunk_work(graph, step, costs), *key)
    return StepWork()


def slice_peak(graph: Graph, chunk: Chunk, costs: CostModel) -> int:
    """The most bytes in use inside one slice of a chunk. `usage` has followed it already."""
    return _work(graph, chunk, costs).scratch - accumulators(graph, chunk)


def _chunk_work(graph: Graph, chunk: Chunk, costs: CostModel) -> StepWork:
    one = sliced(graph, chunk, chunk.size)
    inner = usage(one, chunk.steps, costs)
    axes = dict(chunk.axes)
    crossing = (v for v in (*chunk.reads(graph), *chunk.assembled) if v in axes)
    copied = [_copy_traffic(graph, one, v, axes[v], costs) for v in crossing]
    # A total is not shared among devices.
    passes = ((_passes_to_add(graph, part, costs), part) for part, _ in chunk.partial_sums)
    copies = 1 if graph.spread.alone else chunk.shards
    added = [count * one.sizes[part] * copies for count, part in passes if count]
    around = costs.iteration(sum(copied) + sum(added), len(copied) + len(added))
    around += costs.gathering(graph, chunk)
    cost = inner.cost * chunk.units / chunk.size + around * chunk.count
    return StepWork(inner.peak + accumulators(graph, chunk), cost)


def _copy_traffic(graph: Graph, one: Graph, v: int, axis: int, costs: CostModel) -> int:
    """The bytes moved to copy `one` slice of a value. Along a minor axis, its runs are short."""
    part, whole = one.values[v], graph.values[v]
    if math.prod(part.shape[:axis]) < 2:
        return 2 * one.sizes[v]
    run, stride = (math.prod(x.shape[axis:]) * x.itemsize for x in (part, whole))
    return 2 * one.sizes[v] + costs.wasted(one.sizes[v], run, stride)


def _passes_to_add(graph: Graph, part: int, costs: CostModel) -> int:
    """How many times a part's bytes are moved to add it to its total, besides making it."""
    node = graph.nodes[graph.producers[part]]
    while node.op in ops.VIEWS and node.ins[0] in graph.producers:
        node = graph.nodes[graph.producers[node.ins[0]]]
    if node.op == "scatter-add" or (costs.fuses_reductions and ops.rule(node.op).unit == "matmul"):
        return 0
    # A loop adds to each row as it writes it. Anything else is read, and its total too.
    return 1 if node.loop else 3


def accumulators(graph: Graph, chunk: Chunk) -> int:
    """The bytes, beyond the sums' own, that it takes to add up half-precision parts in float32."""
    half = [v for v in widened(graph, chunk) if v not in graph.partial_sums]
    return 2 * sum(graph.sizes[v] for v in half) - graph.working_size(half)


def pass_work(
    graph: Graph, node: int, segments: Sequence[Segment], forward: bool, costs: CostModel
) -> StepWork:
    """The work of one direction of a loop. Its scratch memory is on top of all its residuals."""
    scratch, cost, freed = 0, 0.0, 0
    for segment in reversed(segments):
        if segment.inner and not forward:
            there, back = (pass_work(graph, node, segment.inner, f, costs) for f in (True, False))
            peak = residual_size(graph, node, segment.inner, costs)
            each = StepWork(peak + max(there.scratch, back.scratch), there.cost + back.cost)
        else:
            one = _step_work(graph, node, segment, forward, costs)
            each = StepWork(one.scratch, one.cost * segment.stride)
        scratch = max(scratch, each.scratch - freed)
        freed += 0 if forward else residual_size(graph, node, [segment], costs)
        row = _row_size(graph, node, segment, costs)
        # A residual is copied into its stack, and out of it again.
        stacking = costs.iteration(2 * row, len(stacked(graph, node, segment)))
        waiting = costs.exposed(row, each.cost) if costs.offloaded else 0.0
        cost += segment.count * (each.cost + stacking + waiting)
    return StepWork(scratch, cost)


def _peak_without(used: Usage, values: set[int]) -> int:
    timeline = list(used.timeline)
    for buffer in (b for b in used.buffers if b.value in values):
        for time in range(buffer.born, buffer.dies + 1):
            timeline[time] -= buffer.size
    return max(timeline)


def _step_work(
    graph: Graph, node: int, segment: Segment, forward: bool, costs: CostModel
) -> StepWork:
    loop = graph.nodes[node].loop
    assert loop is not None

    def find() -> StepWork:
        kept = [] if segment.inner else stacked(graph, node, segment)
        ports = loop.forward if forward else loop.backward
        # Only a scan copies rows. The others work on the values outside them, in place.
        direct = loop.kind != SCAN
        held = [] if direct else [*(c.enter for c in ports.carries), *(x for _, x in ports.xs)]
        if forward:
            one = usage(graph, segment.forward, costs, held=held, keep=[*loop.body.outputs, *kept])
        else:
            steps, results = segment.backward or (), loop.body.gradients
            one = usage(graph, steps, costs, held=[*held, *kept], keep=results)
        if direct:
            outside = {*kept, *(y for _, y in ports.ys), *(c.leave for c in ports.carries)}
            return StepWork(_peak_without(one, outside), one.cost + costs.iteration(0, 0))
        rows = [2 * graph.sizes[v] for _, v in (*ports.xs, *ports.ys)]
        # A step inside a group is an iteration of a loop of its own.
        free = 0.0 if segment.inner else costs.iteration(0, 0)
        return StepWork(one.peak, one.cost + costs.iteration(sum(rows), len(rows)) - free)

    return graph.remember(find, "step", int(forward), segment.forward, segment.backward, costs)
