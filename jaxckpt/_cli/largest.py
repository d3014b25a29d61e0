"""Finding the largest size that fits, when each try costs a compile."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

_Size = TypeVar("_Size")


def largest(excess: Callable[[int], float], limit: int, *, fits: int = 0) -> int:
    """The n up to `limit` with `excess(n) <= 0 < excess(n + 1)`, or 0 if even 1 is in excess.

    Memory is nearly linear in the batch size, so each try is where the line through the last two
    crosses zero. Bisection takes over whenever that makes too little headway.

    Args:
        excess: By how much a size is too large.
        limit: The largest size to try.
        fits: A size that is known to fit.

    Examples:
        >>> largest(lambda n: 3 * n - 100, 1024)
        33
    """
    low, high = fits, limit + 1
    tries: list[tuple[int, float]] = []
    widths: list[int] = []
    while high - low > 1:
        if len(tries) < 2:
            guess = 4 * low
        elif len(widths) > 3 and 2 * (high - low) > widths[-4]:
            guess = (low + high) // 2
        else:
            (a, at_a), (b, at_b) = tries[-2:]
            slope = (at_b - at_a) / (b - a)
            flat = limit if high > limit else (low + high) // 2
            guess = math.floor(b - at_b / slope) if slope > 0 else flat
        size = min(max(guess, low + 1), high - 1)
        widths.append(high - low)
        tries.append((size, excess(size)))
        low, high = (size, high) if tries[-1][1] <= 0 else (low, size)
    return low


def round_sizes(least: int, limit: int) -> list[int]:
    """Sizes up to `limit`, at most an eighth apart, and with many factors of two to slice by.

    Examples:
        >>> round_sizes(14, 40)
        [14, 15, 16, 18, 20, 22, 24, 26, 28, 30, 32, 36, 40]
    """
    sizes = {digits << shift for digits in range(1, 16) for shift in range(limit.bit_length())}
    return sorted({size for size in sizes if least <= size < limit} | {limit})


def last_that_fits(fits: Callable[[_Size], bool], sizes: Sequence[_Size]) -> _Size | None:
    """Bisects rising sizes. The last is tried first, as slicing often makes any size fit."""
    if fits(sizes[-1]):
        return sizes[-1]
    count = bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda size: not fits(size))
    return sizes[count - 1] if count else None
