"""Following the axes of attention backward through transposes, reshapes and broadcasts.

An index along an axis is written in a mixed radix, and each dimension of an array holds some of the
digits. Eight heads that a reshape made from two groups of four are two digits, and keys that were
repeated for each head of a group lack the second.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxckpt._checkpoint.names import name_given_by
from jaxckpt._planner.frontend.attention.terms import Term


class UnprovenError(Exception):
    """Why some attention stays as it is written."""


class Digit(NamedTuple):
    """`index // stride % extent`, for the index along an axis."""

    axis: int
    stride: int
    extent: int


Digits = tuple[Digit, ...]
Dims = tuple[Digits, ...]


class View(NamedTuple):
    """A term with the digits of each dimension. Of a longer dimension it takes the start."""

    term: Term
    dims: Dims

    @property
    def name(self) -> str:
        """The primitive that makes it, if any."""
        return self.term.op.name if self.term.op else ""

    @property
    def params(self) -> dict[str, Any]:
        return self.term.op.eqn.params if self.term.op else {}

    @property
    def ins(self) -> Sequence[Term]:
        return self.term.op.ins if self.term.op else ()

    @property
    def digits(self) -> Digits:
        """Those that it depends on, in a form that can be compared."""
        return merged(sorted(flat(self.dims), key=lambda digit: (digit.axis, -digit.stride)))

    def operands(self) -> list["View"]:
        """Those of an elementwise primitive."""
        return [_broadcast(term, self.dims[: term.aval.ndim]) for term in self.ins]


def whole(axis: int, extent: int) -> Digits:
    return (Digit(axis, 1, extent),) if extent > 1 else ()


def flat(dims: Iterable[Digits]) -> Digits:
    return tuple(itertools.chain(*dims))


def extent_of(digits: Digits) -> int:
    return math.prod(digit.extent for digit in digits)


def merged(digits: Iterable[Digit]) -> Digits:
    """The same index in as few digits as possible."""
    found: list[Digit] = []
    for axis, stride, extent in digits:
        joins = found and found[-1][:2] == (axis, stride * extent)
        found.append(Digit(axis, stride, extent * (found.pop().extent if joins else 1)))
    return tuple(found)


def _broadcast(term: Term, dims: Iterable[Digits]) -> View:
    pairs = zip(dims, term.aval.shape, strict=True)
    return View(term, tuple(digits if extent > 1 else () for digits, extent in pairs))


def behind(view: View) -> View | None:
    """The operand of a primitive that only lays its elements out anew, or None."""
    name, params, op = view.name, view.params, view.term.op
    if op is None or len(op.ins) != 1:
        return None
    (source,) = op.ins
    if name == "copy" or name_given_by(op.eqn) is not None:
        return View(source, view.dims)
    if name == "transpose":
        order = params["permutation"]
        return View(source, tuple(view.dims[order.index(d)] for d in range(len(order))))
    if name == "broadcast_in_dim":
        return _broadcast(source, (view.dims[d] for d in params["broadcast_dimensions"]))
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        dims = _reshaped(view, source.aval.shape)
        return None if dims is None else View(source, dims)
    return None


def _reshaped(view: View, shape: Sequence[int]) -> Dims | None:
    own = view.term.aval.shape
    if [n for n in own if n != 1] == [n for n in shape if n != 1]:
        supply = (digits for digits, n in zip(view.dims, own, strict=True) if n != 1)
        return tuple(() if n == 1 else next(supply) for n in shape)
    if tuple(map(extent_of, view.dims)) != own:
        return None
    rest, dims = list(merged(flat(view.dims)))[::-1], []
    for needed in shape:
        digits = []
        while needed > 1:
            axis, stride, extent = rest.pop()
            taken = min(extent, needed)
            if extent % taken or needed % taken:
                return None
            digits.append(Digit(axis, stride * extent // taken, taken))
            rest += [Digit(axis, stride, extent // taken)] if taken < extent else []
            needed //= taken
        dims.append(tuple(digits))
    return tuple(dims)


def refined(digits: Digits, others: Iterable[Digit]) -> Digits:
    """`digits`, each cut wherever one of `others` begins or ends."""
    cuts = {(axis, at) for axis, stride, extent in others for at in (stride, stride * extent)}
    found = []
    for axis, stride, extent in digits:
        inside = (at for a, at in cuts if a == axis and stride < at < stride * extent)
        for high, low in itertools.pairwise(sorted({stride, stride * extent, *inside})[::-1]):
            if high % low:
                raise UnprovenError("its heads are grouped in two ways that don't nest")
            found.append(Digit(axis, low, high // low))
    return tuple(found)


def arranged(x: Any, dims: Dims, wanted: Dims, numpy: Any) -> Any:
    """An array with `dims`, laid out as `wanted`, and broadcast along the digits that it lacks."""
    have, want = refined(flat(dims), flat(wanted)), refined(flat(wanted), flat(dims))
    if (taken := tuple(map(extent_of, dims))) != x.shape:
        x = x[tuple(map(slice, taken))]
    x = numpy.reshape(x, [digit.extent for digit in have])
    x = numpy.transpose(x, [have.index(digit) for digit in want if digit in have])
    if len(want) > len(have):
        x = numpy.expand_dims(x, [d for d, digit in enumerate(want) if digit not in have])
        x = numpy.broadcast_to(x, [digit.extent for digit in want])
    return numpy.reshape(x, list(map(extent_of, wanted)))
