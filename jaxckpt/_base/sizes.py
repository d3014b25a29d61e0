"""Byte counts, read as people type them and written as people read them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Any

_SIZE = re.compile(
    r"(?P<number>[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)\s*"
    r"(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?"
)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3}){2,}(?![\d,])|\d+(?:_\d+)+")
# XLA counts bytes in signed integers of 64 bits.
LARGEST_SIZE = 2**63 - 1


def parse_size(size: object, *, argument: str) -> int:
    """Returns `size` in bytes. "GB" and "g" are powers of 1000, "GiB" and "Gi" of 1024.

    Examples:
        >>> parse_size("1.5g", argument="budget"), parse_size("2 KiB", argument="budget")
        (1500000000, 2048)
    """
    fix = 'Give a number of bytes, or a size such as "2GiB" or "500 MB".'
    if isinstance(size, str):
        # "1,500 MB" is 1.5 MB in much of the world, so only unambiguous grouping is read.
        text = _GROUPED.sub(lambda m: re.sub("[,_]", "", m[0]), size.strip().lower())
        match = _SIZE.fullmatch(text)
        if match is None:
            raise ValueError(f"{argument}={size!r} can't be read. {fix}")
        power = "kmgt".index(match["prefix"]) + 1 if match["prefix"] else 0
        value = Fraction(match["number"]) * (1024 if match["binary"] else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        if not isinstance(size, numbers.Integral) and not math.isfinite(size):
            raise ValueError(f"{argument}={size!r} is not a finite size. {fix}")
        value = Fraction(int(size)) if isinstance(size, numbers.Integral) else Fraction(float(size))
    else:
        raise TypeError(f"{argument}={size!r} is a {type(size).__name__}, not a size. {fix}")
    if value < 0:
        raise ValueError(f"{argument}={size!r} is negative. {fix}")
    if 0 < value < 1:
        raise ValueError(f"{argument}={size!r} is less than one byte. {fix}")
    if value > LARGEST_SIZE:
        raise ValueError(f"{argument}={size!r} is 8 EiB or more, which no device has. {fix}")
    return int(value)


def format_size(size: float) -> str:
    """Writes a byte count in binary units.

    Examples:
        >>> format_size(66_270_003), format_size(512)
        ('63.2 MiB', '512 B')
    """
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{int(size)} B"


def format_seconds(seconds: float) -> str:
    """Writes a time to three digits.

    Examples:
        >>> format_seconds(0.56789), format_seconds(49.04), format_seconds(2.5e-5)
        ('568 ms', '49 s', '25 µs')
    """
    rounded = float(f"{seconds:.3g}")
    for size, unit in ((1, "s"), (1e-3, "ms")):
        if rounded >= size:
            return f"{rounded / size:g} {unit}"
    return f"{rounded / 1e-6:g} µs"


def nbytes(aval: Any) -> int:
    """The size of an array or abstract value; 0 for one with no storage, such as a token."""
    if not hasattr(aval, "shape") or not hasattr(aval, "dtype"):
        return 0
    return math.prod(aval.shape) * aval.dtype.itemsize
