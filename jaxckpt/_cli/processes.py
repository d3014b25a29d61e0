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
    jax.distributed.initialize(
        address,
        processes,
        index,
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
    """Whole copies of sharded arrays, in main memory. Every process must call this."""

    def whole(x: jax.Array) -> np.ndarray:
        if x.is_fully_addressable or x.is_fully_replicated:
            return np.asarray(x)
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(whole, tree)
