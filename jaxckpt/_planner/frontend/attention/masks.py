"""Proving what a mask hides, without making it.

    key = (1, [0 0 0])      query = (1, [-1 0 1])      query >= key is (0, [no yes yes])

Those are (slope, table), for two queries and two keys.

A causal or windowed mask depends only on the distance `query - key`. So each value on the way to it
is evaluated as `slope * key + table[distance]`, in NumPy, in time linear in the length. A part of a
mask that has no such form, such as padding, is a condition that the kernel reads as an array.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.attention.views import (
    PLACEMENTS,
    Digits,
    View,
    arranged,
    extent_of,
    merged,
)

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "log": np.log,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: functools.reduce(
        lambda found, i: np.where(which >= i, cases[i], found), range(len(cases)), cases[0]
    ),
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
# Positions are exact below these.
_EXACT = {"float32": 2**24, "float64": 2**53, "int32": 2**31, "int64": 2**62}
# No mask takes more primitives one after another, and a residual stream is not followed for ever.
_DEEPEST = 64


class Known(NamedTuple):
    """`slope * key + table[query - key + keys - 1]`. The table of a scalar has no axis."""

    slope: int
    table: Any


class Condition(NamedTuple):
    """A key is visible where `view` equals `value`. `table` says so by distance, if it is known."""

    view: View
    value: Any
    table: Any


class Prover:
    """Evaluates views over the scores of these `queries` and `keys`, or with none, as scalars."""

    def __init__(self, queries: Digits = (), keys: Digits = ()) -> None:
        self._queries, self._keys = queries, keys
        self.distances = np.arange(1 - extent_of(keys), extent_of(queries))
        self._known: dict[View, Known | None] = {}

    def scalar(self, view: View) -> Any:
        """Its one value, or None."""
        known = self.known(view)
        return known.table if known and not known.slope and not np.ndim(known.table) else None

    def known(self, view: View, depth: int = 0) -> Known | None:
        if view not in self._known and depth < _DEEPEST:
            with np.errstate(all="ignore"):
                self._known[view] = self._evaluate(bare(view), depth + 1)
        return self._known.get(view)

    def _evaluate(self, view: View, depth: int) -> Known | None:
        name, dtype = view.op, view.aval.dtype
        if not any(jnp.issubdtype(dtype, kind) for kind in (np.bool_, np.integer, jnp.floating)):
            return None
        if (contents := view.values.contents(view.value)) is not None:
            return _pattern_of(contents, view, self._queries, self._keys)
        if name == "iota":
            index = merged(view.dims[view.params["dimension"]])
            forms = {self._queries: Known(1, self.distances), self._keys: Known(1, np.int64(0))}
            return self._typed(forms.get(index) if index else Known(0, np.int64(0)), dtype)
        if name not in _ELEMENTWISE or (name == "div" and jnp.issubdtype(dtype, jnp.integer)):
            return None
        operands = []
        for operand in view.operands():
            if (known := self.known(operand, depth)) is None:
                return None
            operands.append(known)
        return self._typed(_applied(name, operands), dtype)

    def _typed(self, known: Known | None, dtype: Any) -> Known | None:
        if known is None or not known.slope:
            return known and Known(0, np.asarray(known.table).astype(dtype))
        largest = abs(known.slope) * extent_of(self._keys) + int(np.abs(known.table).max())
        return known if largest < _EXACT.get(np.dtype(dtype).name, 0) else None

    def levels(self, view: View, depth: int = 0) -> tuple[View, Any] | None:
        """A boolean that the view is a function of, with its values for False and for True."""
        view = bare(view)
        dtype = view.aval.dtype
        if view.op in _ELEMENTWISE and view.op != "div" and depth < _DEEPEST:
            operands = view.operands()
            values = list(map(self.scalar, operands))
            unknown = [i for i, value in enumerate(values) if value is None]
            if len(unknown) == 1 and (inner := self.levels(operands[unknown[0]], depth + 1)):
                values[unknown[0]] = inner[1]
                with np.errstate(all="ignore"):
                    return inner[0], np.asarray(_ELEMENTWISE[view.op](*values)).astype(dtype)
        return (view, np.array([False, True])) if dtype == np.bool_ else None

    def conditions(self, view: View, value: bool) -> Iterator[Condition]:
        """Conditions that all hold exactly where a boolean has this value."""
        view = bare(view)
        if known := self.known(view):
            yield Condition(
                view, value, np.broadcast_to(known.table == value, self.distances.shape)
            )
            return
        source, values = self.levels(view) or (view, ())
        operands = view.operands() if view.op in ("and", "or", "select_n") else []
        if source != view and values[0] != values[1]:
            yield from self.conditions(source, bool(values[1] == value))
        elif view.op == ("and" if value else "or"):
            for operand in operands:
                yield from self.conditions(operand, value)
        elif view.op == "select_n" and (chosen := self._only_case(operands, value)) is not None:
            yield from self.conditions(operands[0], chosen)
            yield from self.conditions(operands[1 + chosen], value)
        else:
            yield Condition(view, value, None)

    def _only_case(self, operands: list[View], value: bool) -> bool | None:
        """Which of a select's two cases can have the value, if the other is known not to."""
        if operands[0].aval.dtype != bool:
            return None
        return next((not i for i in (0, 1) if self.scalar(operands[1 + i]) == (not value)), None)


def bare(view: View) -> View:
    """The view behind all that leaves the elements of a mask as they are."""
    while True:
        params = view.params
        starts = view.op == "slice" and not any(params["start_indices"])
        if view.op in PLACEMENTS or (starts and set(params["strides"] or [1]) == {1}):
            view = view.at(view.ins[0])
        elif source := view.behind():
            view = source
        else:
            return view


def _applied(name: str, operands: list[Known]) -> Known | None:
    slopes, tables = zip(*operands, strict=True)
    function = _ELEMENTWISE[name]
    if not any(slopes):
        return Known(0, function(*tables))
    with np.errstate(all="ignore"):
        whole = [np.asarray(table).astype(np.int64) for table in tables]
    if not all(map(np.array_equal, whole, tables)):
        return None
    if name in ("add", "convert_element_type", "neg", "sub"):
        return Known(int(function(*slopes)), function(*whole))
    if name in _COMPARISONS and slopes[0] == slopes[1]:
        return Known(0, function(*whole))
    return None


def _pattern_of(contents: Any, view: View, queries: Digits, keys: Digits) -> Known | None:
    """What is known of a constant: that it is a scalar, counts positions, or is a band."""
    if view.aval.size == 1:
        return Known(0, np.asarray(contents, view.aval.dtype).reshape(()))
    used = view.axes
    if not keys or not used <= {digit.axis for digit in queries + keys}:
        return None
    array = np.asarray(contents, view.aval.dtype)
    layout = functools.partial(arranged, array, view.dims, numpy=np)
    for digits in (queries, keys):
        if used == {digits[0].axis} and array.dtype.kind in "if":
            line = layout((digits,))
            with np.errstate(all="ignore"):
                start, count = line[0].astype(np.int64), np.arange(len(line))
            if np.array_equal(line, start + count):
                distances = np.arange(1 - extent_of(keys), extent_of(queries))
                return Known(1, start + distances if digits == queries else start)
    if len(used) < 2:
        return None
    matrix = layout((queries, keys))
    if not np.array_equal(matrix[1:, 1:], matrix[:-1, :-1]):
        return None
    return Known(0, np.concatenate([matrix[0, :0:-1], matrix[:, 0]]))
