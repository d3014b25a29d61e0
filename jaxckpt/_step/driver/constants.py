"""The arrays that a step closes over, such as frozen weights. They fill a device like any other."""

from typing import Any

import jax

from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.devices.placement import bytes_per_device, sharding_of
from jaxckpt._planner.store.identity import constants_are_arguments

# Constants of fewer bytes in all are like the program's own code, which no figure counts.
_NEGLIGIBLE = 1 << 16


def closed_over(closed: Any) -> list[tuple[Any, int]]:
    """The type of each of a closed jaxpr's constants, and its bytes on one device."""
    found = []
    for var, x in zip(closed.jaxpr.constvars, closed.consts, strict=True):
        size, sharding = nbytes(var.aval), sharding_of(x)
        if sharding is not None and constants_are_arguments():
            size = bytes_per_device(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding))
        found.append((var.aval, size))
    return found


def closed_over_bytes(closed: Any) -> int:
    """The bytes of them on one device."""
    total = sum(size for _, size in closed_over(closed))
    return total if total >= _NEGLIGIBLE else 0


def embedded_bytes(closed: Any) -> int:
    """The bytes of them that are compiled into the program, and so are in no compiler's figure."""
    if constants_are_arguments():
        return 0
    refs = sum(x.size * x.dtype.itemsize for x in closed.consts if isinstance(x, jax.Ref))
    return max(closed_over_bytes(closed) - refs, 0)


def present_bytes(closed: Any) -> int:
    """The bytes of them that are on a device already, where the program will read them."""
    sizes = zip(closed.consts, closed_over(closed), strict=True)
    total = sum(size for x, (_, size) in sizes if isinstance(x, jax.Array))
    return total if constants_are_arguments() else 0
