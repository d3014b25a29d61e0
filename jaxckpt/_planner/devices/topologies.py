"""Devices that are not attached, for which the XLA GPU and TPU compilers can still compile."""

import functools
import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from jaxckpt._base.errors import import_extra
from jaxckpt._planner.devices.cards import CHIPS, Gpu, Tpu, kind_of

# Without these, libtpu asks a cloud metadata server what machine it is on.
_TPU_OFFLINE = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
# XLA looks up a sort's scratch memory by the card's name and the version of CUB. For a card that it
# doesn't know, it would use another sort than on the card itself, which needs far less.
_SORTS_KNOWN = ("NVIDIA H100 80GB HBM3", "NVIDIA B200")
_names: dict[Any, str] = {}


@functools.cache
def unattached(name: str, count: int = 1) -> list[Any]:
    """`count` devices of a kind in `CHIPS`. Programs compile for them, but can't run."""
    chip = CHIPS[name]
    devices = _gpus(name, chip, count) if isinstance(chip, Gpu) else _tpus(name, chip, count)
    _names.update(dict.fromkeys(devices, name))
    return devices


def chip_of(device: Any) -> str | None:
    """The key in `CHIPS` for a device of a topology, if it is known."""
    name = _names.get(device) or kind_of(device.device_kind)
    return name if name in CHIPS else None


def _gpus(name: str, gpu: Gpu, count: int) -> list[Any]:
    hosts, rest = divmod(count, 8)
    layout = f"1x1x{count}" if rest else f"1x{hosts}x8"
    describe = functools.partial(
        topologies.get_topology_desc, name, "cuda", target_config=_config(gpu), topology=layout
    )
    try:
        return describe().devices
    except NotImplementedError:
        _load_cuda_compiler(name)
    return describe().devices


def _config(gpu: Gpu) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # Cards for data centres have more threads and shared memory than the others of their time.
    large = minor == 0 and major < 12
    shared_memory = (100 if not large else 164 if major == 8 else 228) << 10
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.title if gpu.title in _SORTS_KNOWN else _SORTS_KNOWN[0]}"
        dnn_version_info {{ major: 9 minor: 17 }}
        runtime_version {{ major: 12 minor: 8 }}
        gpu_device_info {{
            cub_version: "3.1.2"
            dnn_version: "9.17.1"
            runtime_version: "12.8.0"
            driver_version: "12.8.0"
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {gpu.cores}
            fpus_per_core: {64 if gpu.capability == (8, 0) else 128}
            clock_rate_ghz: {gpu.clock_ghz}
            device_memory_size: {gpu.memory}
            memory_bandwidth: {int(gpu.bandwidth)}
            l2_cache_size: {gpu.l2_cache}
            shared_memory_per_core: {shared_memory}
            shared_memory_per_block_optin: {shared_memory - 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {2048 if large else 1536}
            block_dim_limit_x: 2147483647
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}
    """


def cuda_version() -> int:
    """The CUDA that JAX's plugin is installed for, or else that of the `gpu` extra."""
    return 13 if importlib.util.find_spec("jax_cuda13_plugin") else 12


def _load_cuda_compiler(name: str) -> None:
    """JAX drops its CUDA plugin when it finds no driver, which compiling doesn't need."""
    module = f"jax_plugins.xla_cuda{cuda_version()}"
    plugin = import_extra(module, extra="gpu", needed_by=f'device="{name}"')
    jax.devices()  # Once its backends have started, JAX won't try to run anything on this one.
    switch = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        plugin.initialize()
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


def _tpus(name: str, tpu: Tpu, count: int) -> list[Any]:
    keep_tpu_offline()
    import_extra("libtpu", extra="tpu", needed_by=f'device="{name}"')
    sides = [2, 2, 1][: tpu.rank]
    for doubling in range(max(count - 1, 3).bit_length() - 2):
        sides[-1 - doubling % tpu.rank] *= 2
    layout = f"{tpu.generation}:{'x'.join(map(str, sides))}"
    topology = topologies.get_topology_desc(layout, "tpu", chip_config_name=tpu.cores)
    return topology.devices[:count]


def keep_tpu_offline() -> None:
    """Tells libtpu, which reads these when it loads, all that it would ask a server for."""
    # JAX sets this when it finds TPUs attached, and their runtime needs the true settings.
    if "tpu" in (jax.config.values["jax_platforms"] or ""):
        return
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    for variable, value in _TPU_OFFLINE.items():
        os.environ[variable] = os.environ.get(variable) or value
