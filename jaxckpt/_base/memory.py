"""Memory as the compiler and the system report it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import jax
import psutil

from jaxckpt._base.quirks import quirks_of

_OVERFLOW = re.compile(r"(?:HLO temporaries \(|Used |Core Hbm usage:? )([\d.]+)([BKMGT])")
_ONE_ALLOCATION = re.compile(r"Allocation \(size=(\d+)\) would exceed memory(?!.*space=[^h])")
# For each version of cgroups: the files of its limits and of its usage, and its count of the page
# cache that can be dropped.
_CGROUP_FILES = {
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
    "cgroup2": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
}


class Footprint(NamedTuple):
    """A compiled program's bytes on one device.

    Attributes:
        working: All that it needs besides its arguments and results.
        total: That with the arguments and results, less what is donated.
        host: The same total for host memory. A CPU's compiler reports none.
        temporaries: The one block that each call allocates on the device.
        host_temporaries: The one that it allocates on the host.
    """

    working: int
    total: int
    host: int
    temporaries: int
    host_temporaries: int


def footprint(compiled: jax.stages.Compiled, platform: str | None = None) -> Footprint:
    """Asks the compiler once, which for a deep model takes a twentieth as long as compiling.

    Args:
        compiled: The program.
        platform: What it was compiled for, if not the default backend.
    """
    stats = _analysis(compiled)
    working, on_host = _working(stats, platform), int(stats.host_temp_size_in_bytes)
    total, host = working + _ends(stats), on_host + _ends(stats, "host_")
    return Footprint(working, total, host, int(stats.temp_size_in_bytes), on_host)


def working_memory(compiled: jax.stages.Compiled, platform: str | None = None) -> int:
    """The bytes per device that a compiled program needs besides its arguments and results."""
    return _working(_analysis(compiled), platform)


def total_memory(compiled: jax.stages.Compiled, platform: str | None = None) -> int:
    """`working_memory` with the arguments and results, less what is donated."""
    return footprint(compiled, platform).total


def _analysis(compiled: jax.stages.Compiled) -> Any:
    stats = compiled.memory_analysis()
    if stats is None:
        raise RuntimeError(
            "This backend's compiler reports no memory figures, so a budget can't be verified. "
            "Plan on a CPU, GPU or TPU device."
        )
    return stats


def _working(stats: Any, platform: str | None) -> int:
    temporaries = int(stats.temp_size_in_bytes)
    if not quirks_of(platform).temporaries_omit_buffers:
        return temporaries
    return max(temporaries, int(stats.peak_memory_in_bytes) - _ends(stats))


def _ends(stats: Any, space: str = "") -> int:
    """The bytes of the arguments and results in a memory space, less what is donated."""
    parts = ("argument", "output", "alias")
    arguments, results, shared = (getattr(stats, f"{space}{part}_size_in_bytes") for part in parts)
    return int(arguments + results - shared)


def refused_memory(message: str, ends: int = 0) -> int | None:
    """The bytes, arguments and results included, for which the TPU compiler refused a program.

    Args:
        message: Its error.
        ends: The bytes of the arguments and results. An error that names a single array leaves
            them out, and gives only a lower bound.

    Examples:
        >>> refused_memory("RESOURCE_EXHAUSTED: Used 20.50G of 15.75G hbm.")
        22011707392
    """
    if "RESOURCE_EXHAUSTED" not in message:
        return None
    if one := _ONE_ALLOCATION.search(message):
        return int(one[1]) + ends
    if "hbm" not in message.lower():
        return None
    found = _OVERFLOW.findall(message)
    # TensorCores and SparseCores share the memory, and each has a figure.
    parts = found[: 2 if "SparseCore Hbm usage" in message else 1]
    return sum(math.ceil(float(n) * 1024 ** "BKMGT".index(unit)) for n, unit in parts) or None


def available_host_memory() -> int:
    """The bytes of main memory that can be had without swapping, or passing a cgroup's limit."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """What is left under each limit of this process's cgroup, and of the groups above it."""
    for folder, version in _cgroup_folders(root):
        limits, usage, cache = _CGROUP_FILES[version]
        for limit in (_text(folder / name).strip() for name in limits):
            if limit.isdigit():
                counts = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
                used = int(_text(folder / usage) or 0) - int(counts.get(cache, 0))
                yield max(int(limit) - used, 0)


def _cgroup_folders(root: Path) -> Iterator[tuple[Path, str]]:
    groups = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        top, mount, version = fields[3], fields[4], fields[fields.index("-") + 1]
        if version in groups:
            # A container sees only its own part of the tree, under the mount point.
            group = groups[version]
            inside = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
            for level in (inside, *inside.parents):
                yield root / mount.lstrip("/") / level, version


def _text(path: Path) -> str:
    """A file of the kernel's, or "" where the system has none."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
