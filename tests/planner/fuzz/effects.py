"""What a random program does besides returning: its callbacks, and its writes to a ref."""

import functools

import jax
import numpy as np

_calls = []


def note(name, ordered, x):
    """The callback."""
    _calls.append((name, ordered, np.shape(x), np.abs(np.asarray(x, np.float64)).mean()))


@functools.cache
def tally():
    """The ref."""
    with jax.ensure_compile_time_eval():
        return jax.new_ref(np.zeros(2, np.float32))


def observed(function, *args):
    """The two groups of results of a call, and a third with its effects.

    That is a dict whose keys have each callback's name and shape, and its place if it is ordered.
    So two runs have the same structure only if their callbacks agree in number and order.
    """
    _calls.clear()
    tally()[...] = np.zeros(2, np.float32)
    results = jax.block_until_ready(function(*args))
    jax.effects_barrier()
    ordered = [call for call in _calls if call[1]]
    unordered = sorted(call for call in _calls if not call[1])
    seen = {f"{i}: {call[:3]}": call[3] for i, call in enumerate(ordered + unordered)}
    return *results, seen | {"ref": np.asarray(tally()[...])}
