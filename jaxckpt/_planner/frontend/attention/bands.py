"""From the steps that mask some scores to what a kernel is told: a band, and other conditions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.attention.kernel import Empty
from jaxckpt._planner.frontend.attention.masks import Condition, Prover
from jaxckpt._planner.frontend.attention.views import UnprovenError, View

# A key gets no weight at all from a fill this low, unless its row's scores are nearly as low. The
# mildest in use is -10,000, which may then be divided by the square root of the head's size.
_HIGHEST_FILL = -800.0
# Adding a fill rounds any usual score away if floats are this far apart there, and changes no
# weight by more than half precision does if they are this close.
_ABSORBING, _FAITHFUL = 32.0, 2.0**-8


class Stage(NamedTuple):
    """One step that masks scores.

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


class Band(NamedTuple):
    """Which keys a query sees: none after it if `causal`, only its last `window`, and so on."""

    causal: bool
    window: int | None
    conditions: tuple[Condition, ...]
    empty: Empty | None


class _Fill(NamedTuple):
    value: float
    spacing: float
    added: bool


def band_of(stages: Sequence[Stage], prover: Prover) -> Band:
    """What the stages hide together."""
    conditions, fills, distances = list[Condition](), list[_Fill](), prover.distances
    for stage in stages:
        if stage.fill is None:
            own, fill = _added(stage.view, prover)
        else:
            own, fill = list(prover.conditions(stage.view, stage.kept)), stage.fill
        if own := [c for c in own if c.table is None or not c.table.all()]:
            conditions += own
            fills.append(_fill(fill, stage))
    tables = [c.table for c in conditions if c.table is not None]
    visible = np.logical_and.reduce([np.ones(len(distances), bool), *tables])
    square = distances[0] == -distances[-1]
    sees_itself = square and visible[distances == 0].all() and len(tables) == len(conditions)
    empty = None if sees_itself or not conditions else _empty(fills)
    causal = square and visible.any() and distances[visible][0] >= 0 and empty != Empty.UNMASKED
    if not causal:
        return Band(False, None, tuple(conditions), empty)
    # cuDNN doesn't take a window together with a mask, which then has to hold it.
    reach = int(distances[visible][-1]) + 1
    if not empty and np.array_equal(visible, (distances >= 0) & (distances < reach)):
        return Band(True, reach if reach <= distances[-1] else None, (), None)
    others = (c for c in conditions if c.table is None or not c.table[distances >= 0].all())
    return Band(True, None, tuple(others), empty)


def _added(view: View, prover: Prover) -> tuple[list[Condition], Any]:
    """The conditions for an added term to be 0, and its one other value."""
    known = prover.known(view)
    if known and not known.slope:
        table = np.broadcast_to(known.table, prover.distances.shape)
        if len(set(table[table != 0].tolist())) <= 1:
            return [Condition(view, 0, table == 0)], table[np.argmax(table != 0)]
    elif levels := prover.levels(view):
        source, values = levels
        for kept in (0, 1):
            if values[kept] == 0:
                return list(prover.conditions(source, bool(kept))), values[1 - kept]
    raise UnprovenError("a bias is added to its scores that is not provably a mask")


def _fill(fill: Any, stage: Stage) -> _Fill:
    """The fill as the softmax sees it."""
    value, precision = float(fill), 0.0
    for step in stage.later:
        if isinstance(step, float):
            value *= step
        else:
            with np.errstate(over="ignore"):
                value = float(np.asarray(value).astype(step))
            precision = max(precision, float(jnp.finfo(step).eps))
    if not value <= _HIGHEST_FILL:
        raise UnprovenError(f"its masked scores are {value:g}, which may leave them some weight")
    spacing = precision * 2.0 ** (math.frexp(value)[1] - 1)
    return _Fill(value, spacing, stage.fill is None)


def _empty(fills: Sequence[_Fill]) -> Empty:
    """What the code as written gives a query that sees no key."""
    first, *others = fills
    if all(fill.value == -math.inf for fill in fills):
        return Empty.NAN
    if all(fill.value == first.value and not fill.added for fill in fills):
        return Empty.MEAN
    if not others and first.spacing >= _ABSORBING:
        return Empty.ABSORBED
    if not others and first.spacing <= _FAITHFUL:
        return Empty.UNMASKED
    raise UnprovenError(
        "a query may see no key, and what it then gets depends on how its masks are combined. "
        "Join them with & and apply them in one jnp.where"
    )
