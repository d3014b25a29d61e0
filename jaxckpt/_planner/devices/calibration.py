"""The speeds of an attached device, from a few small programs. No plan depends on them.

Each probe is a program whose time is nearly all one kind of work. The figures for that work are
scaled by the probe's modelled time over its measured time, so the model's own bias cancels.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import mmap
import os
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from jaxckpt._base.files import cache_folder, replacing
from jaxckpt._planner.costs.speeds import Speeds
from jaxckpt._planner.devices.placement import at_top_level
from jaxckpt._planner.devices.pricing import price

_SECONDS_A_PROBE = 0.1


class _Probe(NamedTuple):
    """`trips` turns of `body` on an array. It corrects some `rates`, and some `delays`."""

    body: Callable[[Any], Any]
    shape: tuple[int, ...]
    dtype: Any
    trips: int
    rates: tuple[str, ...] = ()
    delays: tuple[str, ...] = ()


def _probes(cpu: bool) -> list[_Probe]:
    side, dtype = (512, jnp.float32) if cpu else (4096, jnp.bfloat16)
    arithmetic = ("half", "single", "double", "eighth")
    probes = [
        _Probe(lambda x: x @ x, (side, side), dtype, 4, arithmetic),
        _Probe(lambda x: 0.5 * x + 1, (1 << (22 if cpu else 24),), jnp.float32, 8, ("bandwidth",)),
    ]
    if cpu:
        rates, delays = ("costly", "cache_bandwidth"), ("launch", "trip", "library")
        return [*probes, _Probe(jnp.tanh, (1 << 16,), jnp.float32, 64, rates, delays)]
    return [*probes, _Probe(lambda x: x @ x, (64, 64), dtype, 256, delays=("launch", "trip"))]


def _speedup(probe: _Probe, device: Any, reference: Speeds) -> float:
    """How much faster than the reference a device runs a probe."""
    # Products of this matrix with itself neither overflow nor become denormal, which is slow.
    x = jax.device_put(np.full(probe.shape, 1 / probe.shape[-1], probe.dtype), device)
    loop = jax.jit(
        lambda x: lax.fori_loop(0, probe.trips, lambda _, x: probe.body(x), x), donate_argnums=0
    )
    # The other hosts of a job are not compiling this.
    options = {"xla_gpu_shard_autotuning": False} if device.platform == "gpu" else None
    compiled = loop.lower(x).compile(options)
    x = jax.block_until_ready(compiled(x))
    least, deadline = math.inf, time.perf_counter() + _SECONDS_A_PROBE
    while (start := time.perf_counter()) < deadline or least == math.inf:
        x = jax.block_until_ready(compiled(x))
        least = min(least, time.perf_counter() - start)
    return price(compiled, dataclasses.replace(reference, paging=0.0)).seconds / least


def _measure(device: Any, reference: Speeds) -> dict[str, float]:
    figures = {}
    for probe in _probes(device.platform == "cpu"):
        speedup = _speedup(probe, device, reference)
        figures |= {name: getattr(reference, name) * speedup for name in probe.rates}
        figures |= {name: getattr(reference, name) / speedup for name in probe.delays}
    if reference.paging:
        figures["paging"] = min(_paging() for _ in range(2))
    return figures


def _paging(size: int = 1 << 24) -> float:
    """The seconds that the system takes to map a byte, when it is first written."""
    with mmap.mmap(-1, size) as block:
        start = time.perf_counter()
        np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 1
        return (time.perf_counter() - start) / size


def _key(device: Any, reference: Speeds) -> str:
    """All that bears on the figures. A home folder may be shared by unlike machines."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = platform.node(), platform.machine(), cores, device.device_kind
    parts = machine, jax.__version__, os.environ.get("XLA_FLAGS"), reference
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def calibrated(device: Any, reference: Speeds) -> Speeds:
    """`reference`, corrected for a device of this process. It is measured once, then cached."""
    folder = cache_folder()
    path = folder and folder / f"speeds-{_key(device, reference)}.json"
    if path:
        # A cache that is damaged, or can't be written, only costs time.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            if stored and all(0 < figure < math.inf for figure in stored.values()):
                return dataclasses.replace(reference, **stored)
    figures = at_top_level(lambda: _measure(device, reference))
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(figures))
    return dataclasses.replace(reference, **figures)
