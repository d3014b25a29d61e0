"""Memory as the compiler and the system report it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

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


def working_memory(compiled: jax.stages.Compiled, platform: str | None = None) -> int:
    """The bytes per device that a compiled program needs besides its arguments and results.

    Args:
        compiled: The program.
        platform: What it was compiled for, if not the default backend.
    """
    stats = compiled.memory_analysis()
    if stats is None:
        raise RuntimeError(
            "This backend's compiler reports no memory figures, so a budget can't be verified. "
            "Plan on a CPU, GPU or TPU device."
        )
    temporaries = int(stats.temp_size_in_bytes)
    if not quirks_of(platform).temporaries_omit_buffers:
        return temporaries
    ends = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return max(temporaries, int(stats.peak_memory_in_bytes - ends))


def total_memory(compiled: jax.stages.Compiled, platform: str | None = None) -> int:
    """`working_memory` with the arguments and results, less what is donated."""
    working = working_memory(compiled, platform)
    stats: Any = compiled.memory_analysis()
    ends = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return working + int(ends)


def host_memory(compiled: jax.stages.Compiled) -> int:
    """The same total for the host memory of one device. A CPU's compiler reports none."""
    stats: Any = compiled.memory_analysis()
    ends = stats.host_argument_size_in_bytes + stats.host_output_size_in_bytes
    return int(stats.host_temp_size_in_bytes + ends - stats.host_alias_size_in_bytes)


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
