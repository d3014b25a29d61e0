"""A set of devices, attached or only named: what they are, and how much memory they can give."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxckpt._base.errors import BudgetError
from jaxckpt._base.memory import available_host_memory
from jaxckpt._base.private.traces import compile_only
from jaxckpt._base.quirks import Quirks, quirks_of
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices import capacity, pinned, processes, running, runtime
from jaxckpt._planner.devices.calibration import calibrated
from jaxckpt._planner.devices.cards import CHIPS, kind_of, speeds_of
from jaxckpt._planner.devices.cudnn import cudnn_obstacle, unattached_options
from jaxckpt._planner.devices.options import run_options, trial_options

# A host has at most this many of the cards that can be named.
_CARDS_PER_HOST = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Hardware:
    """Devices of one kind, whichever program runs on them.

    Attributes:
        hardware: The devices.
        chip: Their name in `CHIPS`, if they are not attached.
    """

    hardware: tuple[Any, ...]
    chip: str | None

    @property
    def name(self) -> str:
        return self.chip or runtime.title(self.hardware[0])

    @property
    def kind(self) -> str:
        """The same for a card whether it is attached or named: "h100", "tpu-v5e", "cpu"."""
        return kind_of(self.name)

    @property
    def platform(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return runtime.platform(self.hardware[0])

    @property
    def quirks(self) -> Quirks:
        return quirks_of(self.platform)

    @property
    def speeds(self) -> Speeds:
        """The fixed speeds of this kind of device, by which plans are chosen."""
        return speeds_of(self.kind, self.hardware[0])

    def calibrated_speeds(self) -> Speeds:
        """The measured speeds of an attached device, for reports. They differ between hosts."""
        local = self._local()
        return calibrated(local[0], self.speeds) if local else self.speeds

    @property
    def required_options(self) -> dict[str, Any]:
        """The compiler's options without which nothing compiles for this target."""
        return unattached_options(self.chip) if self.chip else {}

    @property
    def compiler_options(self) -> dict[str, Any]:
        """The options of a program that is only measured, and never run."""
        return self.run_options({}) | trial_options(self.platform)

    def run_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a step's `jax.jit`, with those `given`. Its trials have the same."""
        return self.required_options | run_options(self.platform, given)

    def cudnn_obstacle(self) -> str | None:
        """For a named card, why cuDNN's kernels can't be compiled here, with the fix; else None."""
        return cudnn_obstacle(self.chip) if self.chip and self.platform == "gpu" else None

    def _local(self) -> list[Any]:
        ours = [d for d in self.hardware if d.process_index == jax.process_index()]
        return [] if compile_only(self.hardware[0]) else ours

    def unused_memory(self) -> int:
        """The bytes that each device has free now."""
        if self.chip:
            return CHIPS[self.chip].usable_memory
        if not (local := self._local()):
            raise ValueError(
                f'"auto" needs the free memory of {self.name}, which is not attached to this '
                f'process. Give a size, such as "20GiB", or a device among: {", ".join(CHIPS)}.'
            )
        return self._agreed(min(_free(device, len(self.hardware)) for device in local))

    def _agreed(self, size: int) -> int:
        """The least of all processes. Each must arrive at the same plan, from the same limits."""
        return processes.least(max(size, 0)) if self._spans_processes else size

    @property
    def _spans_processes(self) -> bool:
        return 0 < len(self._local()) < len(self.hardware)

    def capacity(self) -> float:
        """The most bytes that a process can get of each device. A CPU sets no limit."""
        if self.chip:
            return CHIPS[self.chip].usable_memory
        if self._spans_processes:
            # Every process comes here. Only those with no cached plan go on to ask for `per_host`.
            processes.hosts()
        known = [size for size in map(capacity.capacity, self._local()) if size is not None]
        return self._agreed(min(known)) if known else math.inf

    def check_memory(self, size: int, asked: str) -> None:
        """Refuses `size` bytes of each device if they can't be had. The user `asked` for them.

        Raises:
            ValueError: They can't. It says how many can, and how to get more.
        """
        if size > (most := self.capacity()):
            advice = capacity.how_to_get(size, self.name, next(iter(self._local()), None))
            raise ValueError(
                f"{asked} is more than {self.name} can give: a process can get "
                f'{format_size(int(most))} of it. Name no more than that, or "auto". {advice}'
            )

    @property
    def per_host(self) -> int:
        """The most devices that one host has, whichever processes they belong to."""
        if self.chip:
            return min(len(self.hardware), _CARDS_PER_HOST)
        owners = [device.process_index for device in self.hardware]
        hosts = [processes.hosts()[i] for i in owners] if self._spans_processes else owners
        return max(collections.Counter(hosts).values())

    def host_limit(self, asked: int | None, present: int) -> pinned.HostLimit:
        """The most that a step may offload on each host.

        Args:
            asked: The user's limit, if any.
            present: The bytes per device of its arguments that are on the host already.
        """
        local, sharers = self._local(), self.per_host
        if not local or (asked is not None and not self.quirks.separate_host_memory):
            return pinned.HostLimit(math.inf if asked is None else asked)
        share, advice = available_host_memory() // sharers, ""
        if self.platform == "gpu":
            most = min(pinned.room(device, share, present) for device in local)
            advice = pinned.how_to_get_more(local[0], share)
        else:
            most = share + present
        most = self._agreed(most * sharers)
        if asked is not None and asked <= most:
            return pinned.HostLimit(asked)
        if asked is not None:
            advice = f"This host can pin only {format_size(most)}. {advice}".strip()
        return pinned.HostLimit(most, advice)

    def reserve_host(self, size: int, present: int) -> None:
        """Pins the `size` bytes of each host that a step needs, in one piece for each card.

        Args:
            size: The plan's host memory.
            present: The bytes per device of its arguments that are on the host already.

        Raises:
            OutOfMemoryError: They can't be had.
        """
        if size and self.platform == "gpu":
            with self.explaining():
                for device in self._local():
                    pinned.reserve(device, size // self.per_host, present)

    def executable(self, lowered: jax.stages.Lowered, limit: int | None) -> running.Executable:
        """A step that was lowered with `run_options`, compiled to run in `limit` bytes.

        Raises:
            BudgetError: It needs more, even as its trial was compiled.
        """
        found = running.executable(lowered, limit, self._local(), alone=not self._spans_processes)
        if limit is not None and found.memory > limit:
            raise BudgetError(
                f"The plan needs {format_size(found.memory)} ({found.memory} bytes) as it is "
                f"compiled to run, which is over its {format_size(limit)}. Plan again with the "
                "XLA_FLAGS and compiler_options of this run, or raise the memory.",
                found.memory,
            )
        return found

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, running out of memory gives an error with the cause and what to try."""
        return running.explaining(self._local)


def _free(device: Any, sharers: int) -> int:
    """The bytes that an attached device has free. CPU devices share the host's."""
    most = capacity.capacity(device)
    if most is not None:
        return most - capacity.in_use(device)
    if runtime.platform(device) == "cpu":
        return available_host_memory() // sharers
    raise ValueError(
        f'"auto" needs the free memory of {runtime.title(device)}, which its allocator does not '
        'report. Give a size, such as "20GiB", or unset XLA_PYTHON_CLIENT_ALLOCATOR.'
    )
