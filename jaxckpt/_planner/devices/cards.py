"""The devices that are known by name, and their published figures."""

import dataclasses
import os
import re
from typing import Any

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.costs.speeds import REFERENCE, Speeds

FRACTION = "XLA_CLIENT_MEM_FRACTION"
_GiB = 1 << 30


def memory_fraction() -> float | None:
    """The share of each card that the user has told JAX to take, if any."""
    share = os.environ.get(FRACTION) or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return float(share) if share else None


def reserve_of(total: int) -> int:
    """The bytes of a card that are left to CUDA: its context, kernels, graphs and NCCL."""
    return max(_GiB, total // 32)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA card. `title` is its name in the driver, and sizes are in bytes."""

    title: str
    capability: tuple[int, int]
    cores: int
    clock_ghz: float
    l2_cache: int
    bandwidth: float
    memory: int

    @property
    def usable_memory(self) -> int:
        """What JAX can take of the card, unless XLA_CLIENT_MEM_FRACTION says otherwise."""
        if share := memory_fraction():
            return int(self.memory * share)
        if quirks_of("gpu").pool_grows:
            return self.memory - reserve_of(self.memory)
        return self.memory * 3 // 4


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A TPU generation. Its slices have `rank` dimensions; "megacore" makes a chip one device."""

    generation: str
    rank: int
    usable_memory: int
    cores: str = "default"


CHIPS: dict[str, Gpu | Tpu] = {
    "a10g": Gpu("NVIDIA A10G", (8, 6), 80, 1.71, 6 << 20, 0.6e12, 22 * _GiB),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 40 << 20, 2.039e12, 79 * _GiB),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.41, 40 << 20, 1.555e12, 39 * _GiB),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 1.965, 126 << 20, 7.672e12, 178 * _GiB),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 50 << 20, 3.35e12, 79 * _GiB),
    "h100-nvl": Gpu("NVIDIA H100 NVL", (9, 0), 132, 1.785, 60 << 20, 3.9e12, 93 * _GiB),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", (9, 0), 114, 1.755, 50 << 20, 2.0e12, 79 * _GiB),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 1.98, 60 << 20, 4.8e12, 139 * _GiB),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 2.04, 48 << 20, 0.3e12, 22 * _GiB),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 2.52, 96 << 20, 0.864e12, 44 * _GiB),
    "rtx-4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52, 72 << 20, 1.008e12, 47 << 29),
    "rtx-5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 2.41, 96 << 20, 1.792e12, 31 * _GiB),
    "tpu-v4": Tpu("v4", 3, int(30.75 * _GiB), "megacore"),
    "tpu-v5e": Tpu("v5e", 2, int(15.75 * _GiB)),
    "tpu-v5p": Tpu("v5p", 3, int(95.73 * _GiB), "megacore"),
    "tpu-v6e": Tpu("v6e", 2, int(31.24 * _GiB)),
}

# Other spellings of `device_kind`, for devices with the same chip and at least the same memory.
_SPELLINGS = {
    "a100": r"NVIDIA A100.*80GB( PCIe)?",
    "a100-40gb": r"NVIDIA A100.*40GB",
    "h100": r"NVIDIA H100",
    "h200": r"NVIDIA H200 NVL",
    "tpu-v4": r"TPU v4",
    "tpu-v5e": r"TPU v5 ?(e|lite)",
    "tpu-v5p": r"TPU v5p?",
    "tpu-v6e": r"TPU v6 ?(e|lite)",
}


def kind_of(name: str) -> str:
    """The key in `CHIPS` for a JAX device's `device_kind`, or the name itself if there is none.

    Examples:
        >>> kind_of("NVIDIA H100 80GB HBM3"), kind_of("h100"), kind_of("cpu")
        ('h100', 'h100', 'cpu')
    """
    for key, chip in CHIPS.items():
        titled = isinstance(chip, Gpu) and name == chip.title
        if titled or re.fullmatch(_SPELLINGS.get(key, key), name):
            return key
    return name


def platform_of(name: str) -> str:
    """Whether the device of a `device_kind`, or of a key in `CHIPS`, is a "cpu", "tpu" or "gpu"."""
    kind = kind_of(name)
    return "cpu" if kind == "cpu" else "tpu" if kind.lower().startswith("tpu") else "gpu"


def chip_name(device: str) -> str:
    """The key in `CHIPS` that a user's spelling stands for."""
    plain = {re.sub(r"\W", "", key): key for key in CHIPS}
    name = plain.get(re.sub(r"[\s_-]", "", kind_of(device.strip()).lower()))
    if name is None:
        raise ValueError(
            f"device={device!r} is not a known device. Give a JAX device, such as "
            f"jax.devices()[0], or one of: {', '.join(CHIPS)}."
        )
    return name


def speeds_of(kind: str, device: Any) -> Speeds:
    """The reference speeds of a kind of device, or else those of the nearest that is known."""
    if kind in REFERENCE:
        return REFERENCE[kind]
    if device.platform != "gpu":
        return REFERENCE["tpu-v6e" if device.platform == "tpu" else "cpu"]
    # AMD's cards name an architecture here. Their large ones are most like an H100.
    found = re.match(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    major, minor = map(int, found.groups()) if found else (9, 0)
    cores = getattr(device, "core_count", 132)
    gpus = {key: chip for key, chip in CHIPS.items() if isinstance(chip, Gpu)}

    def distance(key: str) -> list[int]:
        figures = zip((*gpus[key].capability, gpus[key].cores), (major, minor, cores), strict=True)
        return [abs(known - given) for known, given in figures]

    return REFERENCE[min(gpus, key=distance)]
