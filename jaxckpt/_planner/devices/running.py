"""The chosen program, compiled as it will run, and what to say if it runs out of memory."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxckpt._base.memory import Footprint, footprint
from jaxckpt._base.quirks import quirks_of
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices import capacity, pinned, processes, runtime
from jaxckpt._planner.devices.options import UNTUNED, UNTUNED_CUBLAS
from jaxckpt._planner.devices.pricing import workload_of

_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED|OUT_OF_MEMORY|Out of (host )?memory")
_ON_THE_HOST = re.compile(rf"host memory|host_bfc|pinned host|{pinned.CAP}")
# The tuner holds a matmul's operands and result, and further results to compare with.
_TUNING_COPIES = 3


class OutOfMemoryError(jax.errors.JaxRuntimeError):
    """A planned step could not get its memory. The message has the cause, and what to try next."""


class Executable:
    """A compiled step, which is called as a `jax.stages.Compiled` is.

    Attributes:
        compiled: The program.
        footprint: Its sizes.
        memory: Their total on one device.
        fell_back: Whether it is untuned, and so is not what calling the jitted step would run.
    """

    def __init__(
        self,
        compiled: jax.stages.Compiled,
        sizes: Footprint,
        devices: Sequence[Any],
        *,
        fell_back: bool,
    ) -> None:
        self.compiled, self.footprint, self.memory = compiled, sizes, sizes.total
        self.fell_back = fell_back
        self._devices, self._has_run = devices, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step.

        Raises:
            OutOfMemoryError: The device or the host could not give what it needs.
        """
        try:
            if self._has_run:
                return self.compiled(*args, **kwargs)
            self._prove_room()
            # A card reports some failures only when a result is read.
            result = jax.block_until_ready(self.compiled(*args, **kwargs))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not _EXHAUSTED.search(str(error)):
                raise
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            fate = "No argument was consumed."
            if any(x.is_deleted() for x in arrays):
                fate = "JAX had consumed the donated arguments: restore them before another call."
            needs = f"The step needs {format_size(self.memory)} of each device."
            raise _explained(error, self._devices, f" {needs} {fate}") from error
        self._has_run = True
        return result

    def _prove_room(self) -> None:
        """Allocates blocks like the temporaries, while a failure still consumes no argument."""
        sizes = {
            runtime.CARD: self.footprint.temporaries,
            runtime.HOST: self.footprint.host_temporaries,
        }
        for device in (d for d in self._devices if runtime.platform(d) == "gpu"):
            for memory_kind, size in sizes.items():
                if size:
                    runtime.touch(device, size, memory_kind)


def executable(
    lowered: jax.stages.Lowered, limit: int | None, devices: Sequence[Any], *, alone: bool
) -> Executable:
    """Compiles a step as it will run, and checks its memory again.

    Trials are not tuned, and tuning can choose kernels with workspaces or find no room on the card.
    Then cuBLAS's own choices are tried, and last the very program that was measured.

    Args:
        lowered: The step.
        limit: The most bytes of each device, if any.
        devices: Those of its devices that this process has.
        alone: Whether those are all.

    Returns:
        The first of them that is within the limit, or else the last.
    """
    platform, most = runtime.platform(devices[0]), math.inf if limit is None else limit
    attempts: list[Mapping[str, Any]] = [{}]
    obstacle = ""
    if quirks_of(platform).autotunes:
        attempts += [UNTUNED_CUBLAS, UNTUNED]
        if not alone and not _all_can_tune(lowered, devices):
            attempts, obstacle = attempts[1:], "a card has too little free to tune them"
    for options in attempts:
        try:
            compiled = runtime.build(lowered, options)
        except jax.errors.JaxRuntimeError as error:
            if options is attempts[-1] or not _is_tuning_failure(str(error)):
                raise
            obstacle = f"tuning them on the card failed ({str(error).splitlines()[0][:200]})"
            continue
        sizes = footprint(compiled, platform)
        memory = sizes.total
        if obstacle and memory <= most:
            _warn(obstacle, slow=options is UNTUNED)
        if memory <= most or options is attempts[-1]:
            return Executable(compiled, sizes, devices, fell_back=bool(options))
        obstacle = obstacle or f"the step would need {format_size(memory)} with tuned ones"
    raise AssertionError("The last attempt returns or raises.")


def _is_tuning_failure(message: str) -> bool:
    """If every candidate fails to run, XLA's error doesn't always say that memory was short."""
    return bool(_EXHAUSTED.search(message)) or "autotun" in message.lower()


def _warn(obstacle: str, *, slow: bool) -> None:
    cost = "which may be several times slower" if slow else "as cuBLAS chooses them"
    warnings.warn(
        f"The step runs with untuned kernels, {cost}: {obstacle}. To tune them, name a little "
        "less memory, or free other arrays on the card before the first call.",
        stacklevel=2,
    )


def _all_can_tune(lowered: jax.stages.Lowered, devices: Sequence[Any]) -> bool:
    """Hosts share out the tuning, so if one of them failed, the others would wait for ever."""
    kernels = workload_of(runtime.build(lowered, UNTUNED)).kernels()
    largest = max((kernel.traffic for kernel in kernels if kernel.products), default=0)
    free = min((capacity.capacity(d) or 0) - capacity.in_use(d) for d in devices)
    return _TUNING_COPIES * largest <= processes.least(max(free, 0))


@contextlib.contextmanager
def explaining(devices: Callable[[], Sequence[Any]]) -> Iterator[None]:
    """Turns an allocator's failure into an `OutOfMemoryError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, OutOfMemoryError) or not _EXHAUSTED.search(str(error)):
            raise
        raise _explained(error, devices()) from error


def _explained(error: Exception, devices: Sequence[Any], more: str = "") -> OutOfMemoryError:
    said = str(error).splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ").rstrip(". ")
    cause = _host_cause(devices) if _ON_THE_HOST.search(str(error)) else _card_cause(devices)
    return OutOfMemoryError(f"RESOURCE_EXHAUSTED: {said}.{more} {cause}")


def _host_cause(devices: Sequence[Any]) -> str:
    held = max(sum(runtime.live_arrays(device, runtime.HOST)) for device in devices)
    return (
        f"Arrays hold {format_size(held)} of a card's pinned host memory, whose cap is "
        f"{format_size(pinned.cap())}. Delete pinned arrays that the step doesn't take, name a "
        f"smaller host_memory, or, if the host has more free, raise {pinned.CAP} before JAX starts."
    )


def _card_cause(devices: Sequence[Any]) -> str:
    device = max(devices, key=capacity.in_use)
    most = capacity.capacity(device)
    if most is None:
        return "Delete arrays that the step doesn't take, or name a smaller memory."
    return (
        f"Arrays hold {format_size(capacity.in_use(device))} of the {format_size(most)} that this "
        f"process can get of {runtime.title(device)}, and a step's temporaries must lie in one "
        "piece of the rest. Delete arrays that the step doesn't take. Create its state at "
        "plan.in_shardings, as state that moves off the card leaves holes. If it still fails, name "
        "a smaller memory."
    )
