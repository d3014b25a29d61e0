"""Telling whether weights have diverged, before they are saved.

A step's loss is that of the weights before its update, so the last update is otherwise never seen.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._cli import processes
from jaxckpt._cli.layout import alias

# Norms can turn absurd weights into an ordinary loss. No model has one that float16 can't hold.
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)
# The batches whose losses must all be bad, as one may hold a wrong answer.
JUDGED_BATCHES = 4


class Fault(NamedTuple):
    """What is wrong with some weights, and whether more training could mend it."""

    words: str
    may_pass: bool = False


def find_fault(params: Any, losses: Iterable[float], first_loss: float, vocab: int) -> Fault | None:
    """Judges weights by their size, and by their losses on batches that they were trained on.

    Those are bad if they are a nat above both the run's first loss and that of a blind guess. A
    held-out loss can't tell, as it also rises when a model learns its data by heart.
    """
    shards = (s for x in jax.tree.leaves(params) for s in alias(x).addressable_shards)
    arrays = (np.asarray(shard.data) for shard in shards)
    usual = all(x.min() >= -_LARGEST_WEIGHT and x.max() <= _LARGEST_WEIGHT for x in arrays)
    if processes.greatest(0 if usual else 1):
        return Fault(f"some weights are not finite, or are larger than {_LARGEST_WEIGHT:,.0f}")
    loss = math.nan
    for loss in losses:
        if not math.isfinite(loss):
            return Fault(f"the loss is {loss}")
        if loss <= max(first_loss, math.log(vocab)) + 1:
            return None
    return Fault(f"the loss is {loss:.4g}, which is worse than a blind guess", may_pass=True)
