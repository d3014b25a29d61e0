"""Running one command in several processes, with jax.distributed."""

import argparse
import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxckpt._cli.layout import alias

_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
# The bytes that pass through each device at a time, when the weights are collected.
_GATHERED = 64 << 20


def join(args: argparse.Namespace) -> list[Any]:
    """Meets the other processes, if there are any, and returns the devices to train on."""
    given = [option is not None for option in (args.coordinator, args.processes, args.process_id)]
    if any(given):
        if not all(given):
            raise ValueError("--coordinator, --processes and --process-id go together. Give all.")
        _connect(args.coordinator, args.processes, args.process_id)
    hosts, devices = jax.process_count(), jax.devices()
    count = args.devices or len(devices)
    if count > len(devices):
        raise ValueError(f"--devices {count} is more than the {len(devices)} that JAX finds.")
    if count == len(devices):
        return devices
    if count % hosts:
        raise ValueError(f"--devices {count} must be a multiple of the {hosts} processes.")
    return [d for host in range(hosts) for d in jax.local_devices(host)[: count // hosts]]


def _connect(address: str, processes: int, index: int) -> None:
    parts = re.fullmatch(r"(\S+):(\d{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise ValueError(f"--coordinator {address} must be HOST:PORT, such as node0:1234.")
    if index >= processes:
        raise ValueError(f"--process-id {index} must be less than --processes {processes}.")
    # JAX listens on every interface, which processes on one machine have no need of.
    local = parts[1] in ("localhost", "127.0.0.1", "[::1]")
    bind = address if local else None
    # Under Slurm or Open MPI, JAX would give a process only the GPU with its number on the node.
    # That is right only where a node has several processes.
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", processes))
    alone = nodes >= processes and os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1") == "1"
    # Processes on one machine would each open every GPU. Unless the user has shared them out, each
    # takes the one with its number. This has no effect on a CPU or a TPU.
    takes_one = local and alone and processes > 1 and not any(map(os.environ.get, _VISIBLE_GPUS))
    jax.distributed.initialize(
        address,
        processes,
        index,
        local_device_ids=[index] if takes_one else None,
        cluster_detection_method="deactivate" if alone else None,
        coordinator_bind_address=bind,
    )


@contextlib.contextmanager
def in_agreement() -> Iterator[dict[str, Any]]:
    """Fails in every process if the block fails in one, or records other values there.

    Otherwise the rest would wait for it, or train on a mixture without a word.
    """
    facts: dict[str, Any] = {}
    if jax.process_count() == 1:
        yield facts
        return
    try:
        yield facts
    except Exception:
        _from_each_process(1)
        raise
    if (failed := _from_each_process(0)).any():
        raise ValueError(f"Process {failed.argmax()} could not start. See its own error.")
    found = _from_each_process([_checksum(value) for value in facts.values()])
    for name, sums in zip(facts, found.T, strict=True):
        if (other := sums != sums[0]).any():
            raise ValueError(
                f"Processes 0 and {other.argmax()} differ in {name}. Give every process the same "
                "options and files, but for --process-id."
            )


def greatest(number: int) -> int:
    """The greatest of the numbers that the processes give."""
    return number if jax.process_count() == 1 else int(_from_each_process(number).max())


def all_have(value: Any) -> bool:
    """Whether every process gives the same value."""
    return jax.process_count() == 1 or not np.ptp(_from_each_process(_checksum(value)))


def wait_for_all() -> None:
    """Returns once every process has called it."""
    greatest(0)


def _checksum(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:4]) >> 1


def _from_each_process(numbers: int | list[int]) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(np.asarray(numbers, np.int32)))


def fetch(tree: Any) -> Any:
    """Whole copies of sharded arrays, in the first process's main memory. Every one must call it.

    The others get None for each array, as several of them may share a host.
    """

    def whole(x: jax.Array) -> np.ndarray | None:
        if not x.is_fully_addressable and not x.is_fully_replicated:
            return _gathered(alias(x))
        return np.asarray(x) if jax.process_index() == 0 else None

    return jax.tree.map(whole, tree)


def _gathered(x: jax.Array) -> np.ndarray | None:
    """Sends each shard in small pieces, from NumPy.

    Gathering `x` itself would put all of it on every card or, if it is on the host, in every
    card's pinned memory.
    """
    places = x.sharding.devices_indices_map(x.shape)
    devices = sorted(places, key=lambda device: (device.process_index, device.id))
    # For each of a process's shards, the devices that hold the one of that rank in each process.
    ranks = np.reshape(np.array(devices), (jax.process_count(), -1)).T
    shards = sorted(x.addressable_shards, key=lambda shard: shard.device.id)
    whole = np.empty(x.shape, x.dtype) if jax.process_index() == 0 else None
    size = max(_GATHERED // (x.dtype.itemsize * jax.process_count()), 1)
    for shard, holders in zip(shards, ranks, strict=True):
        ours = np.asarray(shard.data).reshape(-1)
        for at in range(0, len(ours), size):
            pieces = multihost_utils.process_allgather(ours[at : at + size])
            if whole is not None:
                for device, piece in zip(holders, pieces, strict=True):
                    whole[places[device]].flat[at : at + size] = piece
    return whole
