"""Devices that are not attached, for which the XLA GPU and TPU compilers can still compile."""

import dataclasses
import functools
import os
from typing import Any

import jax
from jax.experimental import topologies

from jaxckpt._base.errors import import_extra

_GiB = 1 << 30

# Without these, libtpu asks a cloud metadata server what machine it is on.
_TPU_OFFLINE = {
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA card's published figures. Sizes are in bytes."""

    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    clock_ghz: float
    shared_memory: int
    l2_cache: int
    bandwidth: float
    memory: int

    @property
    def usable_memory(self) -> int:
        """What JAX takes of the card, unless XLA_CLIENT_MEM_FRACTION says otherwise."""
        names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
        share = next(filter(None, map(os.environ.get, names)), 0.75)
        return int(self.memory * float(share))

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {"xla_gpu_autotune_level": 0}  # Autotuning runs kernels.

    def devices(self, name: str, count: int) -> list[Any]:
        hosts, rest = divmod(count, 8)
        layout = f"1x1x{count}" if rest else f"1x{hosts}x8"
        describe = functools.partial(
            topologies.get_topology_desc, name, "cuda", target_config=self._config(name)
        )
        try:
            return describe(topology=layout).devices
        except NotImplementedError:
            _load_cuda_compiler(name)
        return describe(topology=layout).devices

    def _config(self, name: str) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        major, minor = self.capability
        features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        return f"""
            platform_name: "CUDA"
            device_description_str: "{name}"
            dnn_version_info {{ major: 9 minor: 10 }}
            runtime_version {{ major: 12 minor: 8 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
                core_count: {self.cores}
                fpus_per_core: {self.fpus_per_core}
                clock_rate_ghz: {self.clock_ghz}
                device_memory_size: {self.memory}
                memory_bandwidth: {int(self.bandwidth)}
                l2_cache_size: {self.l2_cache}
                shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block_optin: {self.shared_memory - 1024}
                shared_memory_per_block: 49152
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                threads_per_warp: 32
                threads_per_block_limit: 1024
                threads_per_core_limit: 2048
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}
        """


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A TPU generation. Its slices have `rank` dimensions; "megacore" makes a chip one device."""

    generation: str
    rank: int
    usable_memory: int
    cores: str = "default"

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    def devices(self, name: str, count: int) -> list[Any]:
        keep_tpu_offline()
        import_extra("libtpu", extra="tpu", needed_by=f'device="{name}"')
        sides = [2, 2, 1][: self.rank]
        for doubling in range(max(count - 1, 3).bit_length() - 2):
            sides[-1 - doubling % self.rank] *= 2
        layout = f"{self.generation}:{'x'.join(map(str, sides))}"
        topology = topologies.get_topology_desc(layout, "tpu", chip_config_name=self.cores)
        return topology.devices[:count]


_H100 = Gpu((9, 0), 132, 128, 1.98, 228 << 10, 50 << 20, 3.35e12, 79 * _GiB)
_A100 = Gpu((8, 0), 108, 64, 1.41, 164 << 10, 40 << 20, 2.039e12, 79 * _GiB)

CHIPS: dict[str, Gpu | Tpu] = {
    "a100": _A100,
    "a100-40gb": dataclasses.replace(_A100, bandwidth=1.555e12, memory=39 * _GiB),
    "h100": _H100,
    "h200": dataclasses.replace(_H100, bandwidth=4.8e12, memory=139 * _GiB),
    "tpu-v4": Tpu("v4", 3, int(30.75 * _GiB), "megacore"),
    "tpu-v5e": Tpu("v5e", 2, int(15.75 * _GiB)),
    "tpu-v5p": Tpu("v5p", 3, int(95.73 * _GiB), "megacore"),
    "tpu-v6e": Tpu("v6e", 2, int(31.24 * _GiB)),
}


def _load_cuda_compiler(name: str) -> None:
    """JAX drops its CUDA plugin when it finds no driver, which compiling doesn't need."""
    plugin = import_extra("jax_plugins.xla_cuda12", extra="gpu", needed_by=f'device="{name}"')
    jax.devices()  # Once its backends have started, JAX won't try to run anything on this one.
    switch = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
    os.environ[switch] = "1"
    try:
        plugin.initialize()
    finally:
        del os.environ[switch]


def keep_tpu_offline() -> None:
    """Tells libtpu, which reads these when it loads, all that it would ask a server for."""
    # JAX sets this when it finds TPUs attached, and their runtime needs the true settings.
    if "tpu" in (jax.config.values["jax_platforms"] or ""):
        return
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    for variable, value in _TPU_OFFLINE.items():
        os.environ[variable] = os.environ.get(variable) or value


def chip_name(device: str) -> str:
    """The key in `CHIPS` that a user's spelling stands for."""
    name = "-".join(device.lower().replace("_", " ").split())
    if name not in CHIPS:
        raise ValueError(
            f"device={device!r} is not a known device. Give a JAX device, such as "
            f"jax.devices()[0], or one of: {', '.join(CHIPS)}."
        )
    return name


@functools.cache
def unattached(name: str, count: int = 1) -> list[Any]:
    """`count` devices of a kind in `CHIPS`. Programs compile for them, but can't run."""
    return CHIPS[name].devices(name, count)
