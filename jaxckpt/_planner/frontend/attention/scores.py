"""Reading the steps from a product of queries and keys to the operand of a softmax.

    softmax(where(mask, q @ k.T / 8, -1e30) + bias)     a scale of 1/8, a select, and then a term

The walk goes backward. Each node on the way must change the layout or the float dtype, scale by a
constant, add a term, or put a constant in some places. Whatever else touches the scores ends it.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxckpt._planner.frontend.attention.masks import Prover, bare
from jaxckpt._planner.frontend.attention.views import (
    Digits,
    UnprovenError,
    View,
    is_float_cast,
    plain,
    whole,
)

# The axes of the scores are numbered from 0. These are the features of a key and of a value.
KEY_FEATURES, VALUE_FEATURES = -1, -2
# No attention scales and masks its scores in more steps.
_MOST_STEPS = 8


class ScoreStage(NamedTuple):
    """One step that masks the scores, or adds to them.

    Attributes:
        view: The predicate of a select, or else what is added.
        kept: The predicate's value where the score is kept.
        fill: What a select puts elsewhere, or None if this adds.
        later: The factors and dtypes that the result meets on its way to the softmax, in order.
    """

    view: View
    kept: bool
    fill: Any
    later: tuple[Any, ...]


class Scores(NamedTuple):
    """The `product` of `q` and `k`, which is multiplied by `scale` in all, amid some `stages`."""

    product: View
    q: View
    k: View
    scale: float
    stages: tuple[ScoreStage, ...] = ()


def factor_of(later: tuple[Any, ...]) -> float:
    return math.prod((step for step in later if isinstance(step, float)), start=1.0)


def scores_of(exp: View, keys: Digits, scalars: Prover) -> Scores:
    """What a softmax is taken of, from its exponentials."""
    view, later = plain(exp.operands()[0])
    # What is the same for all keys cancels. It is usually their maximum.
    if view.op == "sub" and keys[0].axis not in bare(view.operands()[1]).axes:
        view = view.operands()[0]
    return _scores(view, later, keys, scalars, _MOST_STEPS)


def _scores(
    view: View, later: tuple[Any, ...], keys: Digits, scalars: Prover, steps: int
) -> Scores:
    view, later = plain(view, later)
    if view.op == "dot_general":
        return Scores(view, *factors_of(view, keys, KEY_FEATURES), factor_of(later))
    if steps and (inner := scaled(view, scalars)):
        return _scores(inner[0], (inner[1], *later), keys, scalars, steps - 1)
    if view.op == "tanh":
        raise UnprovenError("its scores have a soft cap")
    errors = []
    if steps:
        for source, stage in _stages(view, later, scalars):
            try:
                found = _scores(source, later, keys, scalars, steps - 1)
            except UnprovenError as error:
                errors.append(error)
            else:
                return found._replace(stages=(*found.stages, stage))
    errors.append(UnprovenError(f"its scores go through {view.op or 'a loop or a call'}"))
    raise errors[0]


def _stages(
    view: View, later: tuple[Any, ...], scalars: Prover
) -> Iterator[tuple[View, ScoreStage]]:
    """Each way to read a node as a stage, with the operand that then holds the scores."""
    if view.op == "add":
        a, b = view.operands()
        yield a, ScoreStage(b, True, None, later)
        yield b, ScoreStage(a, True, None, later)
    elif view.op == "sub":
        a, b = view.operands()
        yield a, ScoreStage(b, True, None, (-1.0, *later))
    elif is_where(view):
        which, *cases = view.operands()
        for kept in (0, 1):
            if (fill := scalars.scalar(cases[1 - kept])) is not None:
                yield cases[kept], ScoreStage(which, bool(kept), fill, later)


def is_where(view: View) -> bool:
    return view.op == "select_n" and len(view.ins) == 3 and view.at(view.ins[0]).aval.dtype == bool


def scaled(view: View, scalars: Prover) -> tuple[View, float] | None:
    """The operand of a product with a positive constant, and that constant."""
    for i in {"mul": (1, 0), "div": (1,)}.get(view.op, ()):
        operands = view.operands()
        value = scalars.scalar(operands[i])
        if value is not None and 0 < (factor := float(value)) < math.inf:
            return operands[1 - i], factor if view.op == "mul" else 1 / factor
    return None


def factors_of(product: View, keys: Digits, features: int) -> tuple[View, View]:
    """The operands of a matmul that gives something like the scores. The keys' comes second."""
    summed, paired = product.params["dimension_numbers"]
    rest, views, own = iter(product.dims[len(paired[0]) :]), [], []
    for v, size, batch in zip(product.ins, summed, paired, strict=True):
        shape = product.shape_of(v)
        if len(size) != 1 or shape[size[0]] < 2:
            raise UnprovenError("its scores are not a sum over one axis of features")
        dims = dict(zip(batch, product.dims, strict=False))
        dims[size[0]] = whole(features, shape[size[0]])
        free = {d: next(rest) for d in range(len(shape)) if d not in dims}
        views.append(product.at(v, ((dims | free)[d] for d in range(len(shape)))))
        own.append(product.at(v, free.values()).digits)
    if keys not in own:
        raise UnprovenError("its softmax is not over the keys alone")
    return views[1 - own.index(keys)], views[own.index(keys)]


def source_of(view: View, scalars: Prover | None, *, repeated: bool = False) -> tuple[View, float]:
    """An operand before it was widened or, unless it stays `repeated`, repeated.

    With `scalars` it is also taken before it was scaled in float32, and the factor is returned.
    """
    best, factor = (view, 1.0), 1.0
    while True:
        if is_float_cast(view.values, view.node) and not view.is_half:
            view = view.at(view.ins[0])
            best = view, factor
        elif source := view.behind():
            if source.digits != view.digits:
                if repeated:
                    return best
                best = source, factor
            view = source
        elif scalars and not view.is_half and (inner := scaled(view, scalars)):
            if inner[0].digits != view.digits:
                return best
            view, factor = inner[0], factor * inner[1]
        else:
            return best
