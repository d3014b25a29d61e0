"""Choosing how to nest a loop, on plain numbers.

A loop of `a * b * c` steps can run as `a` blocks of `b` blocks of `c` steps. With a checkpoint
around each block and step, the backward pass holds `a + b + c` carries, and each level costs one
more forward pass. This is the multi-level scheme of Chen et al., "Training Deep Nets with
Sublinear Memory Cost" (2016). Binomial checkpointing needs fewer carries for the same work, but
its loops have no fixed length, so their work can't be counted. `while_loop`, which has none either,
uses it.
"""

import math
import numbers
import warnings
from typing import Literal

Checkpoints = int | Literal["min"] | None
Levels = tuple[int, ...]


def choose_levels(length: int, checkpoints: Checkpoints) -> Levels:
    """The loop lengths, outermost first, of the shallowest nest that holds `checkpoints` carries.

    Their product is `length` if that costs no extra level, and otherwise a little more.

    Examples:
        >>> choose_levels(10_000, None), choose_levels(10_007, None), choose_levels(1000, 30)
        ((100, 100), (101, 100), (10, 10, 10))
    """
    allowed = carries_allowed(length, checkpoints, stacklevel=4)
    nest = next(nest for nest in _nests(length) if sum(nest) <= allowed)
    return _exact(length, len(nest), allowed) or nest


def carries_allowed(length: int, checkpoints: Checkpoints, *, stacklevel: int = 3) -> int:
    """Reads the `checkpoints` argument of a loop of `length` steps."""
    # Each level also has a running carry, so the deepest nests save nothing.
    least = sum(min(_nests(length), key=lambda nest: sum(nest) + len(nest)))
    if checkpoints is None:
        # A tenth more than two even levels need, which often admits an exact split.
        allowed = max(math.ceil(2.2 * math.sqrt(length)), least)
    elif isinstance(checkpoints, str):
        if checkpoints != "min":
            raise ValueError(f'checkpoints={checkpoints!r} must be an integer, "min" or None.')
        allowed = least
    else:
        allowed = check_count(checkpoints, argument="checkpoints", least=1)
        if allowed < least:
            warnings.warn(
                f"checkpoints={allowed} is too few for {length} steps, so {least} are kept. "
                'Pass checkpoints="min" to ask for the fewest possible.',
                stacklevel=stacklevel,
            )
            allowed = least
    return allowed


def check_count(value: object, *, argument: str, least: int) -> int:
    """Returns `value` as an int, if it is a static integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{argument}={value!r} must be a Python integer. Under jit, make it a static argument."
        )
    if value < least:
        raise ValueError(f"{argument}={value} must be at least {least}.")
    return int(value)


def _nests(length: int) -> list[Levels]:
    return [_balanced(length, depth) for depth in range(1, max(length.bit_length(), 1) + 1)]


def _balanced(length: int, depth: int) -> Levels:
    """The `depth` numbers of least sum whose product reaches `length`."""
    levels = [int(length ** (1 / depth))] * depth
    while math.prod(levels) < length:
        levels[levels.index(min(levels))] += 1
    return tuple(levels)


def _exact(length: int, depth: int, allowed: int) -> Levels | None:
    """The `depth` factors of `length` of least sum, if that is at most `allowed`."""
    if sum(_balanced(length, depth)) > allowed:
        return None
    if depth == 1:
        return (length,)
    found = [
        (*rest, factor)
        for factor in range(2, min(_balanced(length, depth)) + 1)
        if length % factor == 0 and (rest := _exact(length // factor, depth - 1, allowed - factor))
    ]
    return min(found, key=sum, default=None)
