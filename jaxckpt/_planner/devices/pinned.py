"""A card's pool of pinned host memory, which holds offloaded arrays and a step's host temporaries.

XLA gives each card one pool, with a cap that is read when the backend starts. The pool grows by
regions, each a power of two or else all that is left under the cap. It never gives one back, and no
array can lie across two. (`GetGpuHostAllocator` in XLA's `gpu_helpers.cc`, and `Extend` in its
`bfc_allocator.cc`.)

So 34 GiB of state, placed leaf by leaf, take 64 GiB of regions, and 49 GiB of temporaries, which
are one array, take 64 more. To avoid that, one block of 83 GiB is allocated and freed first. Under
a cap of 105 GiB that makes one region of 105, which holds everything.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxckpt._base.memory import available_host_memory
from jaxckpt._base.sizes import format_size
from jaxckpt._planner.devices import runtime

CAP = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_OURS = "JAXCKPT_HOST_MEMORY_LIMIT_SET"
_PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"
_GiB = 1 << 30
_DEFAULT_CAP, _PREALLOCATED_CAP, _FIRST_REGION = 64 * _GiB, 16 * _GiB, 2 << 20
# The allocator leaves up to 128 MiB of a free block unsplit, and small arrays come and go.
_SLACK = 1 / 128


class HostLimit(NamedTuple):
    """The bytes that a step may offload on each host, and a sentence on how to get more, or ""."""

    size: float
    advice: str = ""


def raise_cap() -> None:
    """Sets the cap from the host's free memory, unless the user has or JAX has started.

    An eighth is left for all else, as the pool may pin the whole cap. Several cards share the rest,
    but as a job may use only one of them, none gets less than XLA's default if the host has that.
    """
    # A value that a parent process set in this way may be for another host.
    theirs = CAP in os.environ and os.environ[CAP] != os.environ.get(_OURS)
    if theirs or _preallocates() or runtime.has_started():
        return
    free = available_host_memory() * 7 // 8
    size = max(free // _visible_cards(), min(free, _DEFAULT_CAP), _GiB)
    os.environ[CAP] = os.environ[_OURS] = str(size // _GiB)


def _visible_cards() -> int:
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(listed.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or 1


def _preallocates() -> bool:
    return os.environ.get(_PREALLOCATE, "").lower() in ("1", "true")


def cap() -> int:
    """The most bytes of each card's pool. XLA ignores a value that is not a whole number."""
    text = os.environ.get(CAP, "").strip()
    if text.isdecimal():
        return int(text) * _GiB
    return _PREALLOCATED_CAP if _preallocates() else _DEFAULT_CAP


@dataclasses.dataclass
class _Pool:
    """What is known of a pool, for which XLA keeps no statistics.

    Attributes:
        pinned: The bytes of all its regions.
        coming: The least size of the next, but for the cap.
        reserved: The largest region that was made for a step.
    """

    pinned: int = 0
    coming: int = _FIRST_REGION
    reserved: int = 0

    def grow(self, size: int) -> int:
        """Adds the region that XLA would for an array, and returns its size."""
        region = max(self.coming, 1 << (size - 1).bit_length())
        self.coming = 2 * region if region == self.coming else region
        region = min(region, max(cap() - self.pinned, 0))
        self.pinned += region
        return region

    def largest_new_region(self, free: int) -> int:
        """The largest region that XLA would add without passing `free` bytes of the host."""
        left = max(cap() - self.pinned, 0)
        if left <= free:
            return left
        return 1 << (free.bit_length() - 1) if free >= self.coming else 0


_pools: dict[Any, _Pool] = {}


def _pool_of(device: Any) -> tuple[_Pool, int]:
    """A card's pool, and the bytes of the live arrays in it."""
    live = runtime.live_arrays(device, runtime.HOST)
    if _preallocates():
        return _Pool(pinned=cap(), reserved=cap()), sum(live)
    pool = dataclasses.replace(_pools.get(device, _Pool()))
    # Arrays that no reserved region holds have made regions of their own.
    gaps = [pool.reserved]
    for size in live:
        if not any(gap >= size for gap in gaps):
            gaps.append(pool.grow(size))
        best = min((gap for gap in gaps if gap >= size), default=None)
        if best is not None:
            gaps[gaps.index(best)] -= size
    return pool, sum(live)


def room(device: Any, free: int, present: int) -> int:
    """The bytes that a step can hold in a card's pool.

    Args:
        device: The card.
        free: Its share of the host's free memory.
        present: The bytes of the step's arguments that are in the pool already.
    """
    pool, live = _pool_of(device)
    # Pinned pages can't be swapped or dropped, so the last of the host is left to the system.
    new = pool.largest_new_region(free - min(free // 16, 4 * _GiB))
    return present + int(max(new, pool.reserved - live) / (1 + _SLACK))


def reserve(device: Any, size: int, present: int) -> None:
    """Makes one region hold what a step of `size` bytes needs besides those that are `present`."""
    pool, live = _pool_of(device)
    needed = int((size - present) * (1 + _SLACK))
    # A region that was made for this step may hold its state by now.
    if pool.reserved < int(size * (1 + _SLACK)) and needed > max(pool.reserved - live, 0):
        runtime.touch(device, needed, runtime.HOST)
        pool.reserved = max(pool.reserved, pool.grow(needed))
        _pools[device] = pool


def how_to_get_more(device: Any, free: int) -> str:
    """A sentence on the cap, if another would give more of a card's share, `free`, of the host."""
    pool, _ = _pool_of(device)
    usable = free - min(free // 16, 4 * _GiB)
    best = (pool.pinned + usable) // _GiB
    if cap() < best * _GiB:
        return (
            f"XLA pins at most {format_size(cap())} for each card. For more, set {CAP}={best} "
            "before JAX starts. Importing jaxckpt sets it, if nothing has used a device yet."
        )
    if best and cap() > pool.pinned + usable:
        return (
            f"XLA pins memory in powers of two up to its cap of {format_size(cap())} for each "
            f"card, which this host can't give. For more, set {CAP}={best} before JAX starts."
        )
    return ""
