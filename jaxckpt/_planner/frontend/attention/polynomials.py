"""What is computed from a softmax's exponentials, as a polynomial, which can be compared.

JAX writes a softmax's derivative in several ways, and a custom rule may write anything. So no
pattern is matched. With P for the weights and Z for their denominator, an exponential is P Z, and
the sum of P over the keys is 1. If G is the weights' cotangent, JAX's rule for `e / e.sum()` gives

    (G / Z - sum(G P Z / Z**2)) P Z  =  P G - P sum(P G)

which is the softmax's derivative. The part that goes through an unstopped maximum is a multiple of
the sum of that over the keys, `sum(P G) - 1 * sum(P G)`, and so vanishes.
"""

import collections
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxckpt._planner.frontend.attention.masks import Prover
from jaxckpt._planner.frontend.attention.scores import VALUE_FEATURES, factors_of, is_where
from jaxckpt._planner.frontend.attention.views import (
    Digits,
    UnprovenError,
    View,
    extent_of,
    identity,
    plain,
)

# No derivative of a softmax is deeper, or has more terms on the way.
_DEEPEST, _MOST_TERMS = 32, 16


class Symbol(NamedTuple):
    """An array that is not looked into.

    Attributes:
        kind: "weights", "sum" over the keys, "product" of a cotangent and values, "mask" of ones
            and zeros, or "other".
        key: What tells it from the others of its kind.
    """

    kind: str
    key: Hashable = None


# Each symbol with its power, and each such product with its coefficient.
Monomial = frozenset[tuple[Symbol, int]]
Polynomial = dict[Monomial, float]
_WEIGHTS, _DENOMINATOR = Symbol("weights"), Symbol("sum")


def constant(value: float) -> Polynomial:
    return {frozenset(): value} if value else {}


def symbol(name: Symbol) -> Polynomial:
    return {frozenset({(name, 1)}): 1.0}


def mask(predicate: View, value: bool) -> Polynomial:
    """1 where a predicate has this value, and 0 elsewhere."""
    return symbol(Symbol("mask", (identity(predicate), value)))


def plus(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = collections.defaultdict(float)
    for monomial, coefficient in terms:
        total[monomial] += coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def times(first: Polynomial, *others: Polynomial) -> Polynomial:
    for other in others:
        first = plus((_product(a, b), x * y) for a, x in first.items() for b, y in other.items())
    return first


def _product(a: Monomial, b: Monomial) -> Monomial:
    powers = collections.Counter(dict(a))
    powers.update(dict(b))
    return frozenset((name, 1 if name.kind == "mask" else n) for name, n in powers.items() if n)


def _power(base: Polynomial, exponent: int) -> Polynomial | None:
    """That of a single term with no mask in it."""
    if len(base) != 1:
        return None
    ((monomial, coefficient),) = base.items()
    if any(name.kind == "mask" for name, _ in monomial):
        return None
    powers = frozenset((name, n * exponent) for name, n in monomial if exponent)
    return {powers: coefficient**exponent}


def _over_keys(terms: Polynomial) -> Polynomial:
    """The sum over the keys, which other such sums move out of."""
    found = []
    for monomial, coefficient in terms.items():
        outside = frozenset(factor for factor in monomial if factor[0].kind == "sum")
        if monomial - outside != {(_WEIGHTS, 1)}:
            outside = _product(outside, frozenset({(Symbol("sum", monomial - outside), 1)}))
        found.append((outside, coefficient))
    return plus(found)


def is_close(a: Polynomial, b: Polynomial) -> bool:
    """Whether they are equal but for the order in which their constants were multiplied."""
    return a.keys() == b.keys() and all(math.isclose(a[m], b[m], rel_tol=1e-9) for m in a)


WEIGHTS = symbol(_WEIGHTS)


def has_changed_weights(found: Polynomial) -> bool:
    """Whether it is the weights times something that has nothing to do with a derivative."""
    if len(found) != 1 or found == WEIGHTS:
        return False
    (monomial,) = found
    return (_WEIGHTS, 1) in monomial and all(name.kind != "product" for name, _ in monomial)


def derivative(product: Symbol) -> Polynomial:
    """The cotangent of a softmax's operand, given that of its weights."""
    weighted = times(WEIGHTS, symbol(product))
    return plus((*weighted.items(), *times(constant(-1.0), WEIGHTS, _over_keys(weighted)).items()))


def is_derivative(found: Polynomial, product: Symbol) -> bool:
    """Whether it is a `derivative`, but for masks and a constant factor."""
    unmasked = (frozenset(factor for factor in m if factor[0].kind != "mask") for m in found)
    return set(unmasked) == derivative(product).keys()


class SoftmaxAlgebra:
    """Gives the polynomial of any view, for the softmax of `exp` over `keys`.

    Attributes:
        products: The cotangent and the values of each symbol of that kind.
    """

    def __init__(self, exp: View, keys: Digits, scalars: Prover) -> None:
        self._exp, self._keys, self._scalars = identity(exp), keys, scalars
        self._found: dict[Hashable, Polynomial] = {self._exp: times(WEIGHTS, symbol(_DENOMINATOR))}
        self.products: dict[Symbol, tuple[View, View]] = {}

    def of(self, view: View, depth: int = 0) -> Polynomial:
        if (value := self._scalars.scalar(view)) is not None and math.isfinite(value):
            return constant(float(value))
        view = plain(view)[0]
        key = identity(view)
        if key not in self._found:
            found = self._evaluate(view, depth + 1) if depth < _DEEPEST else None
            if found is None or len(found) > _MOST_TERMS:
                found = symbol(Symbol("other", key))
            self._found[key] = found
        return self._found[key]

    def _evaluate(self, view: View, depth: int) -> Polynomial | None:
        if "float" not in view.aval.dtype.name:
            return None
        if view.op == "dot_general":
            return self._matmul(view)
        if view.op == "reduce_sum":
            terms = summed_over(view, self._keys)
            return None if terms is None else _over_keys(self.of(terms, depth))
        if is_where(view):
            which, *cases = view.operands()
            parts = (times(mask(which, bool(i)), self.of(x, depth)) for i, x in enumerate(cases))
            return plus(term for part in parts for term in part.items())
        if view.op not in ("add", "add_any", "sub", "neg", "mul", "div", "integer_pow"):
            return None
        first, *others = (self.of(x, depth) for x in view.operands())
        match view.op:
            case "add" | "add_any":
                return plus((*first.items(), *others[0].items()))
            case "sub":
                return plus((*first.items(), *times(constant(-1.0), *others).items()))
            case "neg":
                return times(constant(-1.0), first)
            case "mul":
                return times(first, *others)
            case "div":
                inverse = _power(others[0], -1)
                return first if not first else inverse and times(first, inverse)
        return _power(first, view.params["y"])

    def _matmul(self, view: View) -> Polynomial | None:
        try:
            cotangent, values = factors_of(view, self._keys, VALUE_FEATURES)
        except UnprovenError:
            return None
        name = Symbol("product", (identity(cotangent), identity(values)))
        self.products.setdefault(name, (cotangent, values))
        return symbol(name)


def summed_over(view: View, keys: Digits) -> View | None:
    """The operand of a `reduce_sum`, if it is over all the keys and nothing else."""
    shape, axes, supply = view.shape_of(view.ins[0]), view.params["axes"], iter(view.dims)
    if keys[0].axis in view.axes or [shape[d] for d in axes if shape[d] > 1] != [extent_of(keys)]:
        return None
    dims = [next(supply) if d not in axes else keys if n > 1 else () for d, n in enumerate(shape)]
    return view.at(view.ins[0], dims)
