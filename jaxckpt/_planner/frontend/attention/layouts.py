"""Telling the axes of some scores apart: the batch, the heads, the queries and the keys."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt._planner.frontend.attention.bands import Band, band_of
from jaxckpt._planner.frontend.attention.masks import Prover
from jaxckpt._planner.frontend.attention.scores import ScoreStage, source_of
from jaxckpt._planner.frontend.attention.views import (
    Digit,
    Digits,
    Dims,
    UnprovenError,
    View,
    extent_of,
    flat,
    refined,
)


class KernelLayout(NamedTuple):
    """A kernel's operands, each with the digits of the four dimensions that the kernel takes."""

    qkv: tuple[View, ...]
    q: Dims
    k: Dims
    v: Dims
    biases: tuple[tuple[View, Dims], ...]
    masks: tuple[tuple[View, Dims], ...]
    band: Band

    @property
    def out(self) -> Dims:
        return *self.q[:3], self.v[3]

    @property
    def views(self) -> list[View]:
        return [*self.qkv, *(view for view, _ in (*self.biases, *self.masks))]


def layout_of(
    scores: View, keys: Digits, stages: Sequence[ScoreStage], qkv: Sequence[View]
) -> KernelLayout | None:
    """None if each query has keys or values of its own, as with the gates of experts."""
    q, k, v = qkv
    others = tuple(digit for digit in flat(scores.dims) if digit not in keys)
    if not (free := tuple(digit for digit in others if digit.axis not in k.axes | v.axes)):
        return None
    queries, band = _queries_axis(free, keys, stages)
    if any(_is_sharded(view, queries + keys) for view in qkv):
        raise UnprovenError("its sequence is spread over devices")
    batch, shared, group = _roles([d for d in others if d not in queries], queries, q, (k, v))
    features, value_features = (tuple(d for d in x.digits if d.axis < 0) for x in (q, v))
    if not features or not value_features:
        raise UnprovenError("its queries or its values are the same in every feature")

    def like_scores(view: View) -> tuple[View, Dims]:
        """A kernel broadcasts along whole dimensions only."""
        dims = batch, shared + group, queries, keys
        return view, tuple(dim if view.axes & {d.axis for d in dim} else () for dim in dims)

    layout = KernelLayout(
        tuple(qkv),
        (batch, queries, shared + group, features),
        (batch, keys, shared, features),
        (batch, keys, shared, value_features),
        tuple(like_scores(source_of(stages[i].view, None)[0]) for i in band.biases),
        tuple(like_scores(condition.view) for condition in band.conditions),
        band,
    )
    # This raises if some array can't be laid out as the kernel needs.
    refined(others + keys, flat(flat(view.dims) for view in layout.views))
    return layout


def _is_sharded(view: View, digits: Digits) -> bool:
    axes = {digit.axis for digit in digits}
    pairs = zip(view.aval.sharding.spec, view.dims, strict=False)
    return any(names and digit.axis in axes for names, dim in pairs for digit in dim)


def _queries_axis(axes: Digits, keys: Digits, stages: Sequence[ScoreStage]) -> tuple[Digits, Band]:
    """Of the axes that keys and values lack, the one along which most of the mask is proved."""
    found, errors = list[tuple[Digits, Band]](), list[UnprovenError]()
    for digit in axes:
        try:
            found.append(((digit,), band_of(stages, Prover((digit,), keys))))
        except UnprovenError as error:
            errors.append(error)
    if not found:
        raise errors[-1]

    def merit(choice: tuple[Digits, Band]) -> tuple[bool, int, int]:
        digits, band = choice
        return band.right == 0, -len(band.conditions) - len(band.biases), extent_of(digits)

    return max(found, key=merit)


def _roles(
    axes: Sequence[Digit], queries: Digits, q: View, keyed: Sequence[View]
) -> tuple[Digits, Digits, Digits]:
    """The digits of the batch, of the keys' heads, and of the heads that share a key.

    Any division is right. This one is the user's own, for which nothing has to be transposed.
    """
    theirs = flat(view.digits for view in keyed)
    while source := q.behind():
        q = source
    order = [digit.axis for digit in flat(q.dims)] + [digit.axis for digit in (*axes, *queries)]
    digits = refined(tuple(sorted(axes, key=lambda digit: order.index(digit.axis))), theirs)
    present = refined(theirs, digits)
    shared = tuple(digit for digit in digits if digit in present)
    group = tuple(digit for digit in digits if digit not in present)
    last = shared[-1].axis if shared else queries[0].axis
    is_heads = len({d.axis for d in shared}) > 1 or order.index(last) > order.index(queries[0].axis)
    heads = tuple(digit for digit in shared if is_heads and digit.axis == last)
    return tuple(digit for digit in shared if digit not in heads), heads, group
