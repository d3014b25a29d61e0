"""Following the axes of attention through transposes, reshapes and broadcasts.

An index along an axis is written in a mixed radix, and each dimension of an array holds some of the
digits. Eight heads that a reshape made from two groups of four are two digits, and keys that were
repeated for each head of a group lack the second.
"""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import numpy as jnp

from jaxckpt._planner.ir.graph import Graph, Node

FLOATS = ("bfloat16", "float16", "float32")
# These change how a value lies on the devices, and none of its elements.
PLACEMENTS = ("pvary", "sharding_constraint")


class UnprovenError(Exception):
    """Why some attention stays as it is written."""


@dataclasses.dataclass(frozen=True, eq=False)
class Values:
    """A graph that is being built, with what makes each value, and the inputs that are known."""

    graph: Graph
    producers: Mapping[int, Node]
    constants: Mapping[int, Any]

    def contents(self, v: int) -> Any:
        """The array that a value is known to be, or None."""
        return self.graph.literals.get(v, self.constants.get(v))

    def is_identity(self, node: Node) -> bool:
        """Whether a node gives its operand. A checkpoint rounds what it keeps to its own dtype."""
        if node.op != "reduce_precision":
            return node.op == "same"
        own, params = jnp.finfo(self.graph.avals[node.outs[0]].dtype), node.params
        return params["exponent_bits"] >= own.nexp and params["mantissa_bits"] >= own.nmant


class Digit(NamedTuple):
    """`index // stride % extent`, for the index along an axis."""

    axis: int
    stride: int
    extent: int


Digits = tuple[Digit, ...]
Dims = tuple[Digits, ...]


class View(NamedTuple):
    """A value with the digits of each dimension. Of a longer dimension it takes the start."""

    values: Values
    value: int
    dims: Dims

    @property
    def aval(self) -> Any:
        return self.values.graph.avals[self.value]

    @property
    def node(self) -> Node | None:
        return self.values.producers.get(self.value)

    @property
    def op(self) -> str:
        """What makes it, or "" for an input."""
        return self.node.op if self.node else ""

    @property
    def params(self) -> Mapping[str, Any]:
        return self.node.params if self.node else {}

    @property
    def ins(self) -> Sequence[int]:
        return self.node.ins if self.node else ()

    @property
    def is_half(self) -> bool:
        return self.values.graph.values[self.value].is_half

    @property
    def digits(self) -> Digits:
        """Those that it depends on, in a form that can be compared."""
        return merged(sorted(flat(self.dims), key=lambda digit: (digit.axis, -digit.stride)))

    @property
    def axes(self) -> set[int]:
        return {digit.axis for digit in flat(self.dims)}

    def at(self, value: int, dims: Iterable[Digits] | None = None) -> "View":
        """Another value, with the same digits or with `dims`."""
        return View(self.values, value, self.dims if dims is None else tuple(dims))

    def shape_of(self, value: int) -> tuple[int, ...]:
        return self.values.graph.values[value].shape

    def operands(self) -> list["View"]:
        """Those of an elementwise primitive."""
        return [self._broadcast(v, self.dims[: len(self.shape_of(v))]) for v in self.ins]

    def _broadcast(self, value: int, dims: Iterable[Digits]) -> "View":
        pairs = zip(dims, self.shape_of(value), strict=True)
        return self.at(value, (digits if extent > 1 else () for digits, extent in pairs))

    def behind(self) -> "View | None":
        """The operand of a primitive that only lays its elements out anew, or None."""
        node = self.node
        if node is None or len(node.ins) != 1:
            return None
        (source,) = node.ins
        if self.values.is_identity(node):
            return self.at(source)
        if node.op == "transpose":
            order = node.params["permutation"]
            return self.at(source, (self.dims[order.index(d)] for d in range(len(order))))
        if node.op == "broadcast_in_dim":
            kept = node.params["broadcast_dimensions"]
            return self._broadcast(source, (self.dims[d] for d in kept))
        return self._reshaped(node, source)

    def ahead(self, node: Node) -> "View | None":
        """The result of a reader that only lays its elements out anew, once each; or None."""
        if len(node.ins) != 1 or len(node.outs) != 1:
            return None
        if self.values.is_identity(node) or node.op == "sharding_constraint":
            return self.at(node.outs[0])
        if node.op == "transpose":
            return self.at(node.outs[0], (self.dims[d] for d in node.params["permutation"]))
        return self._reshaped(node, node.outs[0])

    def _reshaped(self, node: Node, other: int) -> "View | None":
        """The other end of a node, if both have the same elements in the same order."""
        own, shape = self.shape_of(self.value), self.shape_of(other)
        if node.op == "broadcast_in_dim":
            kept = list(node.params["broadcast_dimensions"])
            in_order = kept == sorted(kept)
        else:
            in_order = node.op in ("reshape", "squeeze", "reduce_sum")
        if not in_order or math.prod(own) != math.prod(shape):
            return None
        dims = _regrouped(self.dims, own, shape)
        return None if dims is None else self.at(other, dims)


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


def is_float_cast(values: Values, node: Node | None) -> bool:
    if node is None or node.op != "convert_element_type":
        return False
    return all(values.graph.values[v].dtype in FLOATS for v in node.ends)


def plain(view: View, later: tuple[Any, ...] = ()) -> tuple[View, tuple[Any, ...]]:
    """The view behind changes of layout and of float dtype, with those dtypes before `later`."""
    while True:
        dtype: Any = getattr(view.aval, "dtype", None)
        later = later if later and later[0] is dtype else (dtype, *later)
        if is_float_cast(view.values, view.node) or view.op in PLACEMENTS:
            view = view.at(view.ins[0])
        elif source := view.behind():
            view = source
        else:
            return view, later


def identity(view: View) -> Hashable:
    """What views share if they have the same element at each index, up to rounding."""
    view = plain(view)[0]
    return view.value, tuple(map(merged, view.dims))


def is_within(view: View, digits: Digits) -> bool:
    """Whether a view depends on no other digits than these."""
    return set(refined(view.digits, digits)) <= set(refined(digits, view.digits))


def _regrouped(given: Dims, own: tuple[int, ...], shape: Sequence[int]) -> Dims | None:
    """The digits of an array of the shape `own`, once it is reshaped."""
    if [n for n in own if n != 1] == [n for n in shape if n != 1]:
        supply = (digits for digits, n in zip(given, own, strict=True) if n != 1)
        return tuple(() if n == 1 else next(supply) for n in shape)
    if tuple(map(extent_of, given)) != own:
        return None
    rest, dims = list(merged(flat(given)))[::-1], []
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


def summed(x: Any, dims: Dims, wanted: Dims, numpy: Any) -> Any:
    """The transpose of `arranged`: laid out as `wanted`, and summed along the other digits."""
    have, want = refined(flat(dims), flat(wanted)), refined(flat(wanted), flat(dims))
    if lacking := [d for d, digit in enumerate(have) if digit not in want]:
        x = numpy.reshape(x, [digit.extent for digit in have]).sum(lacking)
        dims = tuple((digit,) for digit in have if digit in want)
    return arranged(x, dims, wanted, numpy)
