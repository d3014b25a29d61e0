"""From the stages of some scores to what a kernel is told: a band, masks, one fill and biases.

    where(causal & padding, s, -1e30) + alibi

has the band `right=0`, the mask `padding`, a fill that takes a score's place, and a bias after it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.attention.masks import Condition, Prover, bare
from jaxckpt._planner.frontend.attention.scores import ScoreStage, factor_of
from jaxckpt._planner.frontend.attention.views import UnprovenError, View
from jaxckpt.layers._attention.cudnn import MEANINGLESS, spacing
from jaxckpt.layers._attention.kernel import Addition, Empty, Fill

# A higher fill leaves usual scores some weight, so nothing could be skipped. The mildest in use is
# -10,000, which may then be divided by the square root of the head's size.
_HIGHEST_FILL = -800.0
# Adding a fill rounds small scores away if floats are this far apart there, and changes no weight
# by more than half precision does if they are this close.
_ABSORBING, _FAITHFUL = 32.0, 2.0**-8


class Band(NamedTuple):
    """Which keys a query sees, as in `Kernel`. `biases` has the numbers of their stages."""

    left: int | None
    right: int | None
    conditions: tuple[Condition, ...]
    biases: tuple[int, ...]
    fill: Fill | None
    empty: Empty | None


class _MaskStage(NamedTuple):
    """A stage that hides the keys for which some condition fails."""

    stage: int
    conditions: list[Condition]
    value: float
    addition: Addition | None

    @property
    def is_static(self) -> bool:
        return all(condition.table is not None for condition in self.conditions)


def band_of(stages: Sequence[ScoreStage], prover: Prover) -> Band:
    """What the stages do together."""
    masks, biases = list[_MaskStage](), list[int]()
    for i, stage in enumerate(stages):
        mask = _mask(i, stage, prover)
        if mask is None:
            biases.append(i)
        elif mask.conditions:
            masks.append(mask)
    # A kernel has one fill. An added mask that doesn't agree with the others is a bias like any.
    for kept in (
        masks,
        [mask for mask in masks if mask.is_static or not mask.addition],
        [mask for mask in masks if not mask.addition],
    ):
        others = {mask.stage for mask in masks} - {mask.stage for mask in kept}
        if band := _joined(kept, sorted(others.union(biases)), prover.distances):
            return band
    raise UnprovenError(
        "a query may see no key, and what it then gets depends on how its masks are combined. "
        "Join them with & and apply them in one jnp.where"
    )


def addition_of(stage: ScoreStage) -> Addition:
    dtypes = (step for step in stage.later if not isinstance(step, float))
    narrowest = max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps))
    return Addition(factor_of(stage.later), narrowest if narrowest.itemsize < 4 else None)


def _mask(number: int, stage: ScoreStage, prover: Prover) -> _MaskStage | None:
    """A stage as a mask, or None if it is a bias."""
    if stage.fill is not None:
        found = list(prover.conditions(stage.view, stage.kept)), stage.fill
    elif (found := _added(stage.view, prover)) is None:
        return None
    conditions = [c for c in found[0] if c.table is None or not c.table.all()]
    value = _seen(found[1], stage.later)
    if conditions and not value <= _HIGHEST_FILL:
        if stage.fill is None:
            return None
        raise UnprovenError(f"its masked scores are {value:g}, which may leave them some weight")
    return _MaskStage(number, conditions, value, addition_of(stage) if stage.fill is None else None)


def _added(view: View, prover: Prover) -> tuple[list[Condition], Any] | None:
    """The conditions for an added term to be 0, and its one other value, if it has no more."""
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
    return None


def _seen(fill: Any, later: Sequence[Any]) -> float:
    """A fill as the softmax sees it."""
    value = float(fill)
    with np.errstate(over="ignore"):
        for step in later:
            value = (
                value * step if isinstance(step, float) else float(np.asarray(value).astype(step))
            )
    return value


def _joined(
    masks: Sequence[_MaskStage], biases: Sequence[int], distances: np.ndarray
) -> Band | None:
    """The band of some masks, or None if they don't hide alike."""
    conditions = [c._replace(view=bare(c.view)) for mask in masks for c in mask.conditions]
    tables = [c.table for c in conditions if c.table is not None]
    visible = np.logical_and.reduce([np.ones(len(distances), bool), *tables])
    has_own_key = -distances[0] >= distances[-1] and visible[distances == 0].all()
    all_see = not masks or (has_own_key and all(mask.is_static for mask in masks))

    fills = {Fill(m.value, m.addition, sum(bias < m.stage for bias in biases)) for m in masks}
    highest = max(fills, key=lambda fill: fill.value, default=Fill(-math.inf))
    if highest.value == -math.inf:
        fill, empty = None, Empty.NAN
    elif len(masks) == 1 or (len(fills) == 1 and not highest.addition):
        fill, empty = highest, _empty(highest, len(biases))
    elif all_see and not biases and -highest.value / 4 >= MEANINGLESS:
        fill, empty = None, None
    else:
        return None

    lowest, farthest = distances[visible if visible.any() else slice(None)][[0, -1]].tolist()
    inside = (distances >= lowest) & (distances <= farthest)
    return Band(
        farthest if farthest < distances[-1] else None,
        -lowest if lowest > distances[0] else None,
        tuple(c for c in conditions if c.table is None or not c.table[inside].all()),
        tuple(biases),
        fill,
        None if all_see else empty,
    )


def _empty(fill: Fill, biases: int) -> Empty:
    """What the code as written gives a query that sees no key."""
    if not fill.addition:
        return Empty.MEAN if fill.after == biases else Empty.OTHER
    apart = spacing(fill.value, fill.addition.dtype)
    if biases or _FAITHFUL < apart < _ABSORBING:
        return Empty.OTHER
    return Empty.ABSORBED if apart >= _ABSORBING else Empty.UNMASKED
