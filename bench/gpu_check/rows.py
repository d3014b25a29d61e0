"""What a check is given and what it gives, and the measurements that checks share."""

import resource
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil
from jax import numpy as jnp

from jaxckpt._base.sizes import format_size


class Setting(NamedTuple):
    """Where a check runs. `toy` is set on a CPU, where sizes must be tiny and times mean little."""

    device: Any
    toy: bool


class Row(NamedTuple):
    """One finding. `passed` is None for a figure that is not judged, or a check that is skipped."""

    what: str
    found: str
    limit: str = ""
    passed: bool | None = None


class Check(NamedTuple):
    """Some rows of the table.

    Attributes:
        run: Gives them. An exception becomes a failed row, after those already given.
        alone: Whether it needs the card to itself, for its memory or for timing.
        on_cpu: Whether `--cpu` runs it too.
        seconds: Its deadline on a card, with the start of its process.
    """

    run: Callable[[Setting], Iterable[Row]]
    alone: bool = False
    on_cpu: bool = True
    seconds: float = 90


def error_row(what, ours, theirs, limit):
    """Judges two trees of arrays by the largest relative error of a leaf, in the 2-norm."""

    def error(a, b):
        a, b = (np.asarray(x).astype(np.float32) for x in (a, b))
        return np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)

    worst = np.max(jax.tree.leaves(jax.tree.map(error, ours, theirs)))
    return Row(what, f"{worst:.1e}", f"{limit:.0e}", bool(worst <= limit))


def model_row(plan, seconds, setting):
    """Judges the time that a plan reports by the time that it took."""
    ratio = plan.seconds / seconds
    close = None if setting.toy else 1 / 1.5 <= ratio <= 1.5
    words = f"{ratio:.2f}, of {1e3 * seconds:.1f} ms"
    return Row("`plan.seconds` over the measured time", words, "0.67 to 1.5", close)


def _usage(device):
    """The bytes in use, and their peak so far: the allocator's, or on a CPU the process's."""
    if device.platform == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return psutil.Process().memory_info().rss, peak
    stats = device.memory_stats()
    if not stats:
        raise RuntimeError("The allocator keeps no statistics. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    return stats["bytes_in_use"], stats["peak_bytes_in_use"]


def peak_of(call, device):
    """The most bytes that a call holds at once, besides those held before it."""
    used, peak = _usage(device)
    # A peak can't be reset, so memory is first filled up to it.
    ballast = jax.block_until_ready(jnp.ones(max(peak - used, 0), jnp.uint8, device=device))
    before, _ = _usage(device)
    jax.block_until_ready(call())
    _, peak = _usage(device)
    del ballast
    return peak - before


def peak_row(what, compiled, args, setting):
    """Judges what a compiled step allocates by its compiler's temporaries and results."""
    stats = compiled.memory_analysis()
    promised = stats.temp_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    if setting.toy:
        # The process's figure would count the libraries and threads that a first call loads.
        jax.block_until_ready(compiled(*args))
    found = peak_of(lambda: compiled(*args), setting.device)
    # A CPU's kernels have scratch of their own. A card's allocator hands out a free block whole if
    # less than 128 MiB of it would be left.
    limit = int(1.05 * promised) + ((16 if setting.toy else 128) << 20)
    words = f"{format_size(found)}, compiler {format_size(promised)}"
    return Row(what, words, format_size(limit), found <= limit)
