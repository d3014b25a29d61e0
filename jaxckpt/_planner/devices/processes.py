"""What the processes of a job must agree on. Every process must make the same calls here."""

import functools
import socket
import zlib

import numpy as np
from jax.experimental import multihost_utils

from jaxckpt._planner.devices.placement import at_top_level


def gathered(number: int) -> list[int]:
    """Each process's number, of up to 31 bits, in the order of the processes."""
    return at_top_level(lambda: multihost_utils.process_allgather(np.int32(number))).tolist()


def least(size: int) -> int:
    """The least of the processes' sizes, in whole MiB."""
    return min(gathered(size >> 20)) << 20


@functools.cache
def hosts() -> list[int]:
    """For each process, a number that it shares with the others on its host."""
    return gathered(zlib.crc32(socket.gethostname().encode()) >> 1)
