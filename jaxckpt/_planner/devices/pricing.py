"""The time of a compiled program, from its kernels in the order that the compiler gave them.

A device has four lanes that can work at once: its cores, the link to its peers, and each direction
of the link to the host. An asynchronous operation occupies its lane from its start, and the cores
wait for it only where the program does. A loop's body is timed once, and counted for each trip.
A transfer that is compiled to a kernel, and not to a copy, occupies the cores as well as the link.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jaxckpt._planner.costs.speeds import Speeds, bytes_sent
from jaxckpt._planner.devices.hlo import Computation, Instruction, Module
from jaxckpt._planner.devices.kernels import KernelWork, kernel_of

# The name scopes that the emitter gives a loop over live rows, before its most trips, and the
# choice between the programs for a full batch and for a padded one.
LIVE_ROWS, FULL_OR_PADDED = "live_rows_", "full_or_padded"
Trips = Callable[[str, int], float]

_CALLS = ("call", "conditional", "while")
_FREE = frozenset({
    "add-dependency", "after-all", "async-update", "bitcast", "constant", "get-tuple-element",
    "opt-barrier", "parameter", "partition-id", "replica-id", "tuple",
})  # fmt: skip
_FREE_CALLS = re.compile(r'custom_call_target="(AllocateBuffer|ConcatBitcast|Pin|Unpin|Assume)')
_COLLECTIVES = frozenset({
    "all-gather", "all-reduce", "all-to-all", "collective-broadcast", "collective-permute",
    "ragged-all-to-all", "reduce-scatter",
})  # fmt: skip


class Timing(NamedTuple):
    """The seconds of a program on one device, and the bytes that it sends.

    Attributes:
        seconds: With only the overlap that the compiled schedule has.
        compute: Of its kernels and loops.
        collectives: Of its collectives.
        to_host: Of its copies to the host.
        to_device: Of its copies from the host.
        sent: The bytes that the device sends in collectives.
        blocked: The part of those copies that is made by kernels, which hold the cores.
    """

    seconds: float = 0.0
    compute: float = 0.0
    collectives: float = 0.0
    to_host: float = 0.0
    to_device: float = 0.0
    sent: float = 0.0
    blocked: float = 0.0

    @property
    def overlapped(self) -> float:
        """The seconds if all lanes always worked at once."""
        return max(self.compute + self.blocked, self.collectives, self.to_host, self.to_device)


class Collective(NamedTuple):
    kind: str
    size: int
    devices: int


class ControlFlow(NamedTuple):
    """The dearest of `bodies`: once, or as a loop of so many `trips`.

    A loop is `tested` if its trips depend on data, so that a card's host waits for each test.
    """

    bodies: tuple["Events", ...]
    trips: float | None = None
    tested: bool = False


class Event(NamedTuple):
    """Work that the cores wait for; or with a `token`, its start, or without work, its end."""

    work: KernelWork | Collective | ControlFlow | None
    token: str | None = None


Events = tuple[Event, ...]


class Workload(NamedTuple):
    """What a compiled program does, and the bytes that each call allocates."""

    body: Events
    allocated: int

    def kernels(self) -> Iterator[KernelWork]:
        """Each kernel once, however often it runs."""
        bodies = [self.body]
        for body in bodies:
            for work, _ in body:
                if isinstance(work, ControlFlow):
                    bodies += work.bodies
                elif isinstance(work, KernelWork):
                    yield work

    def timing(self, speeds: Speeds) -> Timing:
        """Its time at some speeds."""
        found = _time(self.body, speeds)
        paging = speeds.mapping(self.allocated)
        return found._replace(seconds=found.seconds + paging, compute=found.compute + paging)


def price(compiled: jax.stages.Compiled, speeds: Speeds) -> Timing:
    """The modelled time of a compiled program. A loop of unknown length counts as one trip."""
    return workload_of(compiled).timing(speeds)


def workload_of(compiled: jax.stages.Compiled, trips: Trips | None = None) -> Workload:
    """Reads a compiled program, so that it can be timed at several speeds. See `read`."""
    stats = compiled.memory_analysis()
    allocated = stats.temp_size_in_bytes if stats else 0
    return Workload(read(compiled.as_text() or "", trips), allocated)


def read(text: str, trips: Trips | None = None) -> Events:
    """The events of a program in XLA's text format.

    Args:
        text: The program.
        trips: For a padded batch, the trips of each loop over live rows, from its name and the most
            that it can make. By default the batch is full.
    """
    module = Module(text)
    if not module.entry:
        raise RuntimeError(
            "This backend's compiler doesn't show its programs, so their time can't be modelled. "
            "Plan on a CPU, GPU or TPU device."
        )
    return _body(module, module.entry, trips)


def with_attention_share(body: Events, share: float) -> Events:
    """The same events, if fused attention does only a `share` of its arithmetic."""

    def scaled(work: KernelWork | Collective | ControlFlow | None) -> Any:
        if isinstance(work, ControlFlow):
            return work._replace(bodies=tuple(with_attention_share(b, share) for b in work.bodies))
        if isinstance(work, KernelWork) and [p.kind for p in work.products] == ["attention"]:
            flops, *others = (product := work.products[0]).sizes
            return work._replace(products=(product._replace(sizes=(int(share * flops), *others)),))
        return work

    return tuple(event._replace(work=scaled(event.work)) for event in body)


def break_even(text: str, full: Events, speeds: Speeds) -> float:
    """The share of live rows at which a program's branch for padded batches stops being faster.

    If it takes 4 s with no rows and 14 s with all, and the `full` branch takes 10 s, that is 0.6.
    """
    if FULL_OR_PADDED not in text:
        return math.inf

    def seconds(share: float) -> float:
        # A loop's last trip is half empty on average.
        body = read(text, lambda _, most: min(share * most + 0.5, most))
        return _time(with_attention_share(body, share), speeds).seconds

    empty, filled = seconds(0), seconds(1)
    return (_time(full, speeds).seconds - empty) / (filled - empty) if filled > empty else math.inf


def _body(module: Module, name: str, trips: Trips | None) -> Events:
    within, events, channels = module[name], [], set()
    for instruction in within.instructions.values():
        op = instruction.op
        if op in _FREE or (op == "custom-call" and _FREE_CALLS.search(instruction.attributes)):
            continue
        if op == "fusion" and module.devices > 1:
            events += _fused_collectives(module, instruction, channels)
        if op.endswith("-done"):
            events.append(Event(None, instruction.operands[0]))
            continue
        started = op.endswith("-start")
        line = _synchronous(within, instruction) if started else instruction
        work = _call(module, line, trips) if line.op in _CALLS else _work(module, within, line)
        events.append(Event(work, instruction.name if started else None))
    return tuple(events)


def _fused_collectives(module: Module, fusion: Instruction, seen: set[str]) -> Iterator[Event]:
    """The TPU compiler fuses collectives, and repeats one in each fusion that it overlaps."""
    inside = module[fusion.callee("calls")]
    for line in inside.instructions.values():
        if line.op in _COLLECTIVES and (channel := line.find(r"channel_id=(\d+)")) not in seen:
            seen.add(channel)
            # An all-reduce of which each device keeps a slice is run as a reduce-scatter.
            scattered = line.op == "all-reduce" and inside.root.op == "dynamic-slice"
            renamed = line._replace(op="reduce-scatter") if scattered else line
            yield Event(_work(module, inside, renamed))


def _synchronous(within: Computation, start: Instruction) -> Instruction:
    """The operation that an instruction starts, with its own results as its type."""
    op, arrays = start.op.removesuffix("-start"), start.arrays
    given = sum(len(operand.arrays) for operand in within.operands(start))
    if op == "copy":
        arrays = arrays[:1]
    elif op != "all-reduce" or len(arrays) > given:
        # The type lists the operands, the results, and scalars for the runtime's own use. Older
        # compilers list only the results of an all-reduce.
        arrays = arrays[given:]
        arrays = tuple(array for array in arrays if array.shape) or arrays[:1]
    return start._replace(op="call" if op == "async" else op, arrays=arrays)


def _call(module: Module, line: Instruction, trips: Trips | None) -> ControlFlow:
    scope = line.find(r'op_name="([^"]*)"')
    if line.op == "while":
        parts = (_body(module, line.callee(part), trips) for part in ("body", "condition"))
        bodies = (tuple(itertools.chain(*parts)),)
        if most := re.search(rf"{LIVE_ROWS}(\d+)\)*/while$", scope):
            return ControlFlow(
                bodies, trips(scope, int(most[1])) if trips else int(most[1]), tested=True
            )
        return ControlFlow(bodies, _trips(module, line))
    if line.op == "call":
        return ControlFlow((_body(module, line.callee("(?:to_apply|calls)"), trips),))
    listed = line.find(r"branch_computations=\{([^}]*)")
    names = re.findall(r"%([\w.\-]+)", listed) or [
        line.callee(f"{branch}_computation") for branch in ("false", "true")
    ]
    if re.search(rf"{FULL_OR_PADDED}\)*/cond$", scope):
        names = names[1:] if trips else names[:1]
    elif re.search(r"usually_true\)*/cond$", scope):
        names = names[1:]  # The other branch is for data that cuDNN's attention would get wrong.
    return ControlFlow(tuple(_body(module, name, trips) for name in names))


def _work(module: Module, within: Computation, line: Instruction) -> KernelWork | Collective:
    if line.op in _COLLECTIVES:
        size = max(line.size, sum(operand.size for operand in within.operands(line)))
        return Collective(line.op, size, _group_size(line) or module.devices)
    return kernel_of(module, within, line)


def _trips(module: Module, loop: Instruction) -> int:
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    # The TPU compiler leaves the count out. A scan's counter starts at 0, and is compared with it.
    condition = module[loop.callee("condition")]
    bounds = [x.inside for x in condition.operands(condition.root) if x.op == "constant"]
    return int(bounds[0]) if len(bounds) == 1 and bounds[0].isdigit() else 1


def _group_size(collective: Instruction) -> int:
    """How many devices take part, or 0 for all. XLA has three ways to write it."""
    if listed := collective.numbers(r"replica_groups=\{\{([\d,]+)\}"):
        return len(listed)
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    sizes = dict(re.findall(r"'([^']+)'=(\d+)", collective.find(r"replica_groups=mesh\[([^\]]*)")))
    axes = re.findall(r"'([^']+)'(?::\(\d+\)(\d+))?", collective.find(r"=mesh\[[^{]*\{([^}]*)"))
    return math.prod(int(part or sizes[axis]) for axis, part in axes) if axes else 0


def _lanes(cost: Timing) -> tuple[float, ...]:
    """The seconds for which some work occupies each lane."""
    return cost.compute + cost.blocked, cost.collectives, cost.to_host, cost.to_device


def _time(body: Events, speeds: Speeds) -> Timing:
    now, totals = 0.0, [0.0] * len(Timing._fields)
    free = [0.0] * len(_lanes(Timing()))
    ends: dict[str | None, float] = {}
    for work, token in body:
        if work is None:
            now = max(now, ends.get(token, 0.0))
            continue
        cost = _cost(work, speeds)
        totals = [a + b for a, b in zip(totals, cost, strict=True)]
        used = {lane: seconds for lane, seconds in enumerate(_lanes(cost)) if seconds}
        # Each lane works in order, so a loop's first trip queues behind what is under way.
        trips = max(work.trips or 1, 1) if isinstance(work, ControlFlow) else 1
        first = max([now + cost.seconds / trips, *(free[i] + s / trips for i, s in used.items())])
        ends[token] = first + cost.seconds * (trips - 1) / trips
        for lane in used:
            free[lane] = ends[token]
        if token is None:
            now = ends[token]
    return Timing(max(now, *free), *totals[1:])


def _cost(work: KernelWork | Collective | ControlFlow, speeds: Speeds) -> Timing:
    if isinstance(work, ControlFlow):
        once = max(_time(body, speeds) for body in work.bodies)
        if work.trips is None:
            return once
        trip = speeds.trip + (speeds.readback if work.tested else 0.0)
        once = once._replace(seconds=once.seconds + trip, compute=once.compute + trip)
        return Timing(*(work.trips * part for part in once))
    if isinstance(work, Collective):
        seconds = speeds.collective(*work)
        return Timing(seconds, collectives=seconds, sent=bytes_sent(*work))
    if work.to_host or work.to_device:
        seconds = speeds.transfer(work.to_host or work.to_device)
        moved = Timing(seconds, blocked=seconds if work.blocks else 0.0)
        return moved._replace(**{"to_host" if work.to_host else "to_device": seconds})
    seconds = work.seconds(speeds)
    return Timing(seconds, compute=seconds)
