"""Compiling a program only to learn its memory and its time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._base.costs import flops
from jaxckpt._base.memory import footprint, refused_memory
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices.kernels import KernelWork, Product
from jaxckpt._planner.devices.placement import bytes_per_device
from jaxckpt._planner.devices.pricing import Event, Timing, Workload, break_even, read
from jaxckpt._planner.devices.running import Executable


class Compiled(NamedTuple):
    """The compiler's figures for a program. Bytes are for one device.

    Attributes:
        memory: Its working memory.
        jaxpr: What it was compiled from.
        seconds: Its time at the reference speeds, which is the same on every host.
        sent: The bytes that it sends in collectives.
        total: Its temporaries, arguments and results, less what is donated.
        host: The same for host memory.
        timing: The parts of `seconds`.
        refused: Whether it is too large for the compiler to finish. Its memory is then a lower
            bound, and its time is that of its FLOPs.
        workload: Its kernels, to time them at other speeds.
        calibrate: Gives the speeds for `forecast`.
        executable: The program itself, if it was compiled to run.
        break_even: The share of live rows beyond which its branch for padded batches is the slower.
    """

    memory: int
    jaxpr: Any
    seconds: float
    sent: int
    total: int
    host: int
    timing: Timing
    refused: bool
    workload: Workload
    calibrate: Callable[[], Speeds]
    executable: Executable | None = None
    break_even: float = math.inf

    def forecast(self) -> float:
        """Its time at the attached device's own speeds. The first call may measure those."""
        return self.workload.timing(self.calibrate()).seconds


def trial(
    lowered: jax.stages.Lowered,
    jaxpr: Any,
    arguments: Sequence[Any],
    *,
    platform: str,
    build: Callable[[], jax.stages.Compiled | Executable],
    speeds: Speeds,
    calibrate: Callable[[], Speeds],
    devices: int,
) -> Compiled:
    """Compiles and measures a program, even if it needs more memory than the device has."""
    executable, even = None, math.inf
    try:
        compiled = build()
    except jax.errors.JaxRuntimeError as error:
        ends = _ends(lowered, arguments)
        total = refused_memory(str(error), ends)
        if total is None:
            raise
        memory, host, refused = max(total - ends, 0), 0, True
        arithmetic = Product("convolution", (flops(jaxpr) // devices,), "bfloat16")
        workload = Workload((Event(KernelWork(2 * total, products=(arithmetic,))),), 0)
    else:
        if isinstance(compiled, Executable):
            executable, compiled = compiled, compiled.compiled
        sizes = executable.footprint if executable else footprint(compiled, platform)
        memory, total, host, refused = sizes.working, sizes.total, sizes.host, False
        text = compiled.as_text() or ""
        workload = Workload(read(text), sizes.temporaries)
        # A CPU's arithmetic is so slow that moving rows costs any model little beside it.
        if platform != "cpu":
            even = break_even(text, workload.body, speeds)
    timing = workload.timing(speeds)
    seconds, sent = timing.seconds, round(timing.sent)
    figures = memory, jaxpr, seconds, sent, total, host, timing, refused, workload
    return Compiled(*figures, calibrate, executable, even)


def _ends(lowered: jax.stages.Lowered, arguments: Sequence[Any]) -> int:
    """The bytes of the arguments and results of a program that was not compiled."""
    # A gradient is sharded like its parameter.
    alike = {like.shape: like.sharding for like in reversed(arguments)}

    def size(x: Any) -> int:
        return bytes_per_device(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=alike.get(x.shape)))

    donated = (x for x in jax.tree.leaves(lowered.args_info) if x.donated)
    results = sum(map(size, jax.tree.leaves(lowered.out_info))) - sum(map(size, donated))
    return sum(map(bytes_per_device, arguments)) + max(results, 0)
