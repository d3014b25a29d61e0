"""Finding the kept values that a recomputed comparison must not read.

A recomputed value may differ from the original in its last bits, as XLA fuses the two differently.
Arithmetic carries that on as rounding, but a comparison of values that should be equal turns it
into another decision: with `h.max()` kept and `h` recomputed, `h == h.max()` may hold nowhere.

So a comparison may not read both a recomputed value and a kept one that was made from its original.
Such a kept value is recomputed too, which is cheap, as its source is at hand. A sum leaves no tie
between its terms and its result, so the search stops at each matmul, convolution and sum.

One pass carries sets of values forward as the bits of integers. It is repeated until none is found.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxckpt._base.private.equations import inner_jaxprs

# Their derivatives look for the operands that equal the result.
FIND_THEIR_RESULT = frozenset(
    {"max", "min", "reduce_max", "reduce_min", "scatter-max", "scatter-min"}
)
# Their results are some of their operands' elements, chosen by value.
_PICKS = FIND_THEIR_RESULT | {
    *("clamp", "cummax", "cummin", "pmax", "pmin", "reduce_window_max", "reduce_window_min"),
    *("approx_top_k", "sort", "top_k"),
}
# They compare, though their results are floats.
_DECIDES = _PICKS | {"abs", "ceil", "floor", "rem", "round", "sign"}
# Their derivatives are the user's code, which may compare.
_RULES = frozenset({"attach_rule", "custom_jvp_call", "custom_vjp_call"})
_SUMS = frozenset(
    {"conv_general_dilated", "dot_general", "ragged_dot_general", "reduce_sum", "reduce_window_sum"}
)
# They round nothing, so they repeat exactly if their operands do.
_EXACT = _PICKS | {
    *("broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "gather", "name", "pad"),
    *("reshape", "rev", "select_n", "slice", "split", "squeeze", "stop_gradient", "transpose"),
}

# From an equation, one of its results and the calls around it, to whether that result is kept.
Keeps = Callable[[JaxprEqn, Var, Sequence[JaxprEqn]], bool]


class _Lineage(NamedTuple):
    """Where a value comes from, since the last sum. A bit stands for one value.

    Attributes:
        sources: The rounded values that it is made from.
        picked: Those of them that reach it through a maximum or the like.
        fresh: Those of them that are recomputed for it.
        kept: The kept values from which its recomputation starts.
    """

    sources: int = 0
    picked: int = 0
    fresh: int = 0
    kept: int = 0


def unsafe_to_keep(jaxpr: Jaxpr, keeps: Keeps) -> frozenset[Var]:
    """The values, at any depth, that must be recomputed although `keeps` says otherwise."""
    unsafe: set[Var] = set()

    def still_keeps(eqn: JaxprEqn, var: Var, around: Sequence[JaxprEqn]) -> bool:
        return var not in unsafe and keeps(eqn, var, around)

    while True:
        search = _TieSearch(still_keeps)
        search.run(jaxpr, [], ())
        if not search.found:
            return frozenset(unsafe)
        unsafe |= search.found


class _TieSearch:
    def __init__(self, keeps: Keeps) -> None:
        self.found: set[Var] = set()
        self._keeps = keeps
        self._kept: list[tuple[Var, _Lineage]] = []
        self._rounded = 0

    def run(
        self, jaxpr: Jaxpr, given: Sequence[_Lineage], around: Sequence[JaxprEqn]
    ) -> list[_Lineage]:
        # A call's own operands, such as a cond's index, come first.
        known: dict[Any, _Lineage] = dict(zip(jaxpr.invars[::-1], given[::-1], strict=False))

        def read(atoms: Iterable[Any]) -> list[_Lineage]:
            return [known.get(x, _Lineage()) if _is_float(x) else _Lineage() for x in atoms]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, read(eqn.invars), around)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _equation(
        self, eqn: JaxprEqn, operands: list[_Lineage], around: Sequence[JaxprEqn]
    ) -> list[_Lineage]:
        name, every, bodies = eqn.primitive.name, _join(operands), inner_jaxprs(eqn)
        if name in _RULES:
            self._compare(every, picked_only=True)
        if name == "attach_rule":
            results = operands[: len(eqn.outvars)]
        elif bodies and name != "while" and not name.startswith(("scatter", "reduce")):
            found = [self.run(body, operands, [*around, eqn]) for body in bodies]
            aligned = all(len(each) == len(eqn.outvars) for each in found)
            results = [*map(_join, zip(*found, strict=True))] if aligned else None
        else:
            results = None
        opaque = results is None
        kept = [self._keeps(eqn, var, around) for var in eqn.outvars]
        if results is None:
            undecided = any(not (_is_float(v) or k) for v, k in zip(eqn.outvars, kept, strict=True))
            if undecided or name in _DECIDES or name == "while":
                self._compare(every, picked_only=False)
            results = [_Lineage() if name in _SUMS else every] * len(eqn.outvars)
        if opaque and name in _PICKS:
            results = [x._replace(picked=x.sources) for x in results]
        rounds = opaque and name not in _EXACT
        return [
            self._result(var, x, keep, rounds)
            for var, x, keep in zip(eqn.outvars, results, kept, strict=True)
        ]

    def _result(self, var: Var, lineage: _Lineage, kept: bool, rounds: bool) -> _Lineage:
        if not _is_float(var):
            return _Lineage()
        if kept:
            self._kept.append((var, lineage))
            return lineage._replace(fresh=0, kept=1 << len(self._kept) - 1)
        if not rounds:
            return lineage
        self._rounded += 1
        bit = 1 << self._rounded
        return lineage._replace(sources=lineage.sources | bit, fresh=lineage.fresh | bit)

    def _compare(self, operands: _Lineage, *, picked_only: bool) -> None:
        remaining = operands.kept if operands.fresh else 0
        while remaining:
            index = remaining.bit_length() - 1
            remaining ^= 1 << index
            var, lineage = self._kept[index]
            if operands.fresh & (lineage.picked if picked_only else lineage.sources):
                self.found.add(var)


def _join(lineages: Iterable[_Lineage]) -> _Lineage:
    return _Lineage(*(functools.reduce(operator.or_, bits) for bits in zip(*lineages, strict=True)))


def _is_float(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(atom, Var) and dtype is not None and jnp.issubdtype(dtype, jnp.inexact)
