"""What a process can get of an attached card.

Before jax 0.12.1, the allocator's limit is 75% of the card. From then on it is the whole card, part
of which CUDA itself holds. XLA_CLIENT_MEM_FRACTION sets it in every version. None of these limits
knows of other processes, so the driver is asked too.

On an RTX 4090 of 23.5 GiB that gives 17.6 GiB with jax 0.11.2, and 22.5 GiB with 0.12.1.
"""

import os
from typing import Any

import jax

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.devices import runtime
from jaxckpt._planner.devices.cards import (
    CHIPS,
    FRACTION,
    Gpu,
    kind_of,
    memory_fraction,
    reserve_of,
)


def capacity(device: Any) -> int | None:
    """The most bytes that the process's arrays and programs can hold of a device, if known."""
    stats = runtime.statistics(device)
    limit = stats.get("bytes_limit")
    if runtime.platform(device) != "gpu":
        return limit or None
    seen = runtime.occupancy(device)
    if not limit:
        # The "platform" and "vmm" allocators keep no statistics. "cuda_async" may have no limit.
        card = CHIPS.get(kind_of(runtime.title(device)))
        return card.usable_memory if card else seen and seen.total - reserve_of(seen.total)
    grows = quirks_of("gpu").pool_grows and memory_fraction() is None
    if grows:
        total = seen.total if seen else limit
        limit = min(limit, total - reserve_of(total))
    if seen is None or "pool_bytes" not in stats:
        return limit
    if grows or os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") in ("false", "False", "0"):
        return min(limit, _left_by_others(device, seen))
    # The pool is taken in one piece, at the first allocation. If the card hasn't that much free,
    # XLA asks for a tenth less until it has.
    return stats["pool_bytes"] or (limit if limit <= seen.free else int(0.9 * seen.free))


def _left_by_others(device: Any, seen: runtime.Occupancy) -> int:
    """The context is there already. The other half of the reserve is for kernels not yet loaded."""
    ours = runtime.statistics(device).get("pool_bytes") or in_use(device)
    return ours + max(seen.free - reserve_of(seen.total) // 2, 0)


def in_use(device: Any) -> int:
    """The bytes of a device that the process holds now."""
    stats = runtime.statistics(device)
    if stats.get("bytes_limit") or stats.get("bytes_in_use"):
        return stats["bytes_in_use"]
    return sum(runtime.live_arrays(device, runtime.CARD))


def how_to_get(size: int, name: str, device: Any | None) -> str:
    """A sentence on how to get `size` bytes of the card `name`, which is `device` if attached."""
    card, seen = CHIPS.get(kind_of(name)), None
    if device is not None and runtime.platform(device) == "gpu":
        seen = runtime.occupancy(device)
    total = seen.total if seen else card.memory if isinstance(card, Gpu) else 0
    most = total - reserve_of(total)
    if size > most:
        return "More takes a larger device, or sharding over several."
    if seen and _left_by_others(device, seen) < size:
        return "Other processes hold part of the card: nvidia-smi lists them."
    # Rounded up, the share of a size that only just fits would leave CUDA too little.
    share = min(-(-size * 100 // total) / 100, -(-most * 1000 // total) / 1000)
    if memory_fraction() is not None:
        return f"For more, raise {FRACTION} to {share} before JAX starts."
    return (
        f"jax {jax.__version__} takes only 75% of a card by default. For more, set "
        f"{FRACTION}={share} before JAX starts, or upgrade to jax 0.12.1."
    )
