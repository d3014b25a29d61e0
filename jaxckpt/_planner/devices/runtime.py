"""All that is asked of an attached device, its driver and its compiler.

Nothing is decided here. The tests put a stand-in card behind these functions, and so run on a CPU
the code that otherwise only a card would.
"""

import contextlib
import ctypes
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.devices.placement import at_top_level, bytes_per_device

HOST, CARD = "pinned_host", "device"
# A block is allocated as rows of this many bytes, as each of its dimensions must fit in 32 bits.
_ROW = 1 << 12


class Occupancy(NamedTuple):
    """The bytes of a card by its driver's count, which takes in every process."""

    free: int
    total: int


def has_started() -> bool:
    """Whether JAX has started its backends, which read their settings then. This starts none."""
    # JAX has no public question for it, but from then on it refuses to change this option.
    option = "jax_num_cpu_devices"
    count = jax.config.values[option]
    try:
        jax.config.update(option, count + 2)
    except RuntimeError:
        return True
    jax.config.update(option, count)
    return False


def platform(device: Any) -> str:
    """One of "cpu", "gpu" and "tpu"."""
    return device.platform


def title(device: Any) -> str:
    """The device's name in its driver."""
    return device.device_kind


def statistics(device: Any) -> Mapping[str, int]:
    """The counts of the device's allocator. Some allocators keep none."""
    return device.memory_stats() or {}


def occupancy(device: Any) -> Occupancy | None:
    """What CUDA's driver says of a card, or None if there is no such driver or it won't say."""
    with contextlib.suppress(OSError, AttributeError):
        return _ask_cuda(ctypes.CDLL("libcuda.so.1"), device.local_hardware_id)
    return None


def _ask_cuda(cuda: Any, ordinal: int) -> Occupancy:
    """XLA uses each card's primary context, so taking that one allocates nothing."""

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(cuda, name)(*arguments):
            raise OSError(f"{name} gave CUDA's error {status}")

    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.ExitStack() as undo:
        call("cuDeviceGet", ctypes.pointer(card), ordinal)
        call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), card)
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", card)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", ctypes.pointer(ctypes.c_void_p()))
        call("cuMemGetInfo_v2", ctypes.pointer(free), ctypes.pointer(total))
    return Occupancy(free.value, total.value)


def live_arrays(device: Any, memory_kind: str) -> list[int]:
    """The bytes that each of the process's arrays holds of a device, or of its pinned pool."""
    return [
        bytes_per_device(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding))
        for x in jax.live_arrays(device.platform)
        if device in x.sharding.device_set and (x.sharding.memory_kind or CARD) == memory_kind
    ]


def build(lowered: jax.stages.Lowered, options: Mapping[str, Any]) -> jax.stages.Compiled:
    """Compiles a program. A card's compiler tunes kernels on the card, unless it is told not to."""
    return lowered.compile(dict(options) or None)


def touch(device: Any, size: int, memory_kind: str) -> None:
    """Allocates one block of at least `size` bytes, and frees it.

    Raises:
        jax.errors.JaxRuntimeError: The allocator has no such block.
    """
    at_top_level(lambda: block_maker(device, size, memory_kind)().block_until_ready().delete())


def block_maker(device: Any, size: int, memory_kind: str) -> Any:
    """A jitted function that returns such a block, and writes nothing to it."""
    space = jax.memory.Space.Host if memory_kind == HOST else jax.memory.Space.Device
    sharding = jax.sharding.make_single_device_sharding(device).with_memory_kind(memory_kind)
    shape = -(-size // _ROW), _ROW
    return jax.jit(
        lambda: jax.device_put(lax.empty(shape, jnp.uint8), space),
        out_shardings=sharding,
        # The other hosts of a job are not compiling this.
        compiler_options={"xla_gpu_shard_autotuning": False},
    )
