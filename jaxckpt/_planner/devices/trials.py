"""Compiling a program only to learn its memory and its time."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt._base.costs import flops
from jaxckpt._base.memory import refused_memory, working_memory
from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices.kernels import Kernel, Product
from jaxckpt._planner.devices.placement import bytes_per_device
from jaxckpt._planner.devices.pricing import Event, Timing, Workload, workload_of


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
        calibrate: Gives the speeds for `predicted`.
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

    @property
    def predicted(self) -> float:
        """Its time at the attached device's own speeds. The first use may measure those."""
        return self.forecast()

    def forecast(self) -> float:
        """`predicted`, as a function to call later."""
        return self.workload.timing(self.calibrate()).seconds


def trial_options(platform: str, *, attached: bool) -> dict[str, Any]:
    """The compiler's options for a program that never runs."""
    quirks = quirks_of(platform)
    options: dict[str, Any] = {}
    if quirks.assigns_buffers_before_llvm:
        options["xla_backend_optimization_level"] = 0
    if platform == "gpu" and not attached:
        # This saves a third of the time. On a card it would mislead the autotuner.
        options |= {
            "xla_backend_optimization_level": 0,
            "xla_gpu_disable_gpuasm_optimizations": True,
        }
    if quirks.rematerializes:
        # The pass would shrink a step that is too large, by recomputation that no plan counts.
        flags = os.environ.get("XLA_FLAGS", "")
        theirs = re.findall(r"--xla_disable_hlo_passes=[\"']?([^\s\"']+)", flags)
        options["xla_disable_hlo_passes"] = ",".join([*theirs, "rematerialization"])
    if quirks.shards_autotuning:
        # A host that has the plan in its cache compiles no trials, and would be waited for.
        options["xla_gpu_shard_autotuning"] = False
    return options


def trial(
    lowered: jax.stages.Lowered,
    jaxpr: Any,
    arguments: Sequence[Any],
    *,
    platform: str,
    options: dict[str, Any],
    speeds: Speeds,
    calibrate: Callable[[], Speeds],
    devices: int,
) -> Compiled:
    """Compiles and measures a program, even if it needs more memory than the device has."""
    try:
        compiled = lowered.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        ends = _ends(lowered, arguments)
        total = refused_memory(str(error), ends)
        if total is None:
            raise
        memory, host, refused = max(total - ends, 0), 0, True
        arithmetic = Product("convolution", (flops(jaxpr) // devices,), "bfloat16")
        workload = Workload((Event(Kernel(2 * total, products=(arithmetic,))),), 0)
    else:
        memory, refused = working_memory(compiled, platform), False
        total, host = memory + _held(compiled, ""), _held(compiled, "host_", "temp")
        workload = workload_of(compiled)
    timing = workload.timing(speeds)
    seconds, sent = timing.seconds, round(timing.sent)
    return Compiled(memory, jaxpr, seconds, sent, total, host, timing, refused, workload, calibrate)


def _held(compiled: jax.stages.Compiled, space: str, *others: str) -> int:
    """The bytes of a program's arguments and results in a memory space, and of `others`."""
    stats = compiled.memory_analysis()

    def size(part: str) -> int:
        return int(getattr(stats, f"{space}{part}_size_in_bytes"))

    return sum(map(size, ("argument", "output", *others))) - size("alias")


def _ends(lowered: jax.stages.Lowered, arguments: Sequence[Any]) -> int:
    """What `_held` would give, for a program that was not compiled."""
    # A gradient is sharded like its parameter.
    alike = {like.shape: like.sharding for like in reversed(arguments)}

    def size(x: Any) -> int:
        return bytes_per_device(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=alike.get(x.shape)))

    donated = (x for x in jax.tree.leaves(lowered.args_info) if x.donated)
    results = sum(map(size, jax.tree.leaves(lowered.out_info))) - sum(map(size, donated))
    return sum(map(bytes_per_device, arguments)) + max(results, 0)
