"""The speeds of an attached device, from a few small programs. No plan depends on them.

Each probe is a program whose time is nearly all one kind of work. The figures for that work are
scaled by the time that the probe should take over the time that it takes. For a card, the first is
its modelled time. The CPU's figures are fitted to whole steps, whose kernels are less tidy than a
probe's, so there it is the probe's time on the machine of that fit.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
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
# Large enough that the start of a copy doesn't count.
_LINK_PROBE = 64 << 20


class _Probe(NamedTuple):
    """`trips` turns of `body` on an array. It corrects some `rates`, and some `delays`.

    `seconds` is its time at the reference speeds, if that was measured.
    """

    body: Callable[[Any], Any]
    shape: tuple[int, ...]
    dtype: Any
    trips: int
    rates: tuple[str, ...] = ()
    delays: tuple[str, ...] = ()
    seconds: float | None = None


def _centred(x: Any) -> Any:
    return x - x.mean(-1, keepdims=True) + 1


_ARITHMETIC = ("half", "single", "double", "eighth")
_STARTS = ("launch", "trip", "library")
_CARD_PROBES = (
    _Probe(lambda x: x @ x, (4096, 4096), jnp.bfloat16, 16, _ARITHMETIC),
    # It is larger than any card's cache.
    _Probe(lambda x: 0.5 * x + 1, (1 << 26,), jnp.float32, 16, ("bandwidth",)),
    _Probe(lambda x: x @ x, (64, 64), jnp.bfloat16, 256, delays=("launch", "trip")),
)
_CPU_PROBES = (
    _Probe(lambda x: x @ x, (512, 512), jnp.float32, 2, _ARITHMETIC, seconds=3.05e-3),
    _Probe(_centred, (8192, 500), jnp.float32, 1, ("bandwidth",), seconds=1.7e-3),
    _Probe(jnp.tanh, (1 << 16,), jnp.float32, 64, ("costly", "cache_bandwidth"), _STARTS, 1.73e-3),
)
# What `_paging` gave on that machine. A step takes less, as its threads share the work.
_PAGING = 0.59e-9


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
    return (probe.seconds or price(compiled, reference).seconds) / _least_time(compiled, x)


def _least_time(function: Callable[[Any], Any], x: Any) -> float:
    """The shortest call of a function that is given its own last result."""
    x = jax.block_until_ready(function(x))
    least, deadline = math.inf, time.perf_counter() + _SECONDS_A_PROBE
    while (start := time.perf_counter()) < deadline or least == math.inf:
        x = jax.block_until_ready(function(x))
        least = min(least, time.perf_counter() - start)
    return least


def _host_link(device: Any) -> float:
    """Bytes a second to pinned memory and back. A narrow slot or an old host gives half or less."""
    card = jax.sharding.make_single_device_sharding(device)
    host = card.with_memory_kind("pinned_host")
    x = jax.device_put(np.zeros(_LINK_PROBE, np.uint8), card)
    return 2 * _LINK_PROBE / _least_time(lambda x: jax.device_put(jax.device_put(x, host), card), x)


def _measure(device: Any, reference: Speeds) -> dict[str, float]:
    figures = {}
    for probe in _CPU_PROBES if device.platform == "cpu" else _CARD_PROBES:
        speedup = _speedup(probe, device, reference)
        figures |= {name: getattr(reference, name) * speedup for name in probe.rates}
        figures |= {name: getattr(reference, name) / speedup for name in probe.delays}
    if device.platform != "cpu":
        figures["host_link"] = _host_link(device)
    if reference.paging:
        figures["paging"] = reference.paging * min(_paging() for _ in range(3)) / _PAGING
    return figures


def _paging(size: int = 1 << 24) -> float:
    """The seconds that the system takes to map a byte, when it is first written."""
    with mmap.mmap(-1, size, access=mmap.ACCESS_COPY) as block:
        start = time.perf_counter()
        np.frombuffer(block, np.uint8)[:: mmap.PAGESIZE] = 1
        return (time.perf_counter() - start) / size


def _key(device: Any, reference: Speeds) -> str:
    """All that bears on the figures. A home folder may be shared by unlike machines."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = platform.node(), platform.machine(), cores, device.device_kind
    parts = machine, jax.__version__, os.environ.get("XLA_FLAGS"), reference
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _is_plausible(name: str, figure: Any, reference: Speeds) -> bool:
    """Whether a stored figure is one that a probe corrects, by a plausible factor."""
    probed = (*_ARITHMETIC, *_STARTS, "bandwidth", "costly", "cache_bandwidth")
    usual = getattr(reference, name) if name in (*probed, "host_link", "paging") else math.nan
    return isinstance(figure, float) and usual / 1e6 <= figure <= usual * 1e6


@functools.cache
def calibrated(device: Any, reference: Speeds) -> Speeds:
    """`reference`, corrected for a device of this process. It is measured once, then cached."""
    folder = cache_folder()
    path = folder and folder / f"speeds-{_key(device, reference)}.json"
    if path:
        # A cache that is damaged, or can't be written, only costs time.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
            stored = json.loads(path.read_bytes())
            if stored and all(_is_plausible(name, x, reference) for name, x in stored.items()):
                return dataclasses.replace(reference, **stored)
    try:
        figures = at_top_level(lambda: _measure(device, reference))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # The card may be full of the step's arguments, and a report is not worth losing its plan.
        logging.getLogger("jaxckpt.planner").info("The device's speeds are not measured: %s", error)
        return reference
    if path:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(figures))
    return dataclasses.replace(reference, **figures)
