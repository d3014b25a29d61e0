"""How many rows a batch needs, when its tokens are mixed along the sequence."""

import jax
import numpy as np
import pytest

from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.emit.masks import Masks
from jaxckpt._planner.emit.rows import live_rows
from jaxckpt._planner.masks.skipping import Skipping
from tests.masks import fuzz, mixers, pieces
from tests.masks.test_analysis import named, share

PLACES = np.arange(8)


def first_rows(layer, head, real, scored):
    """The tokens that the model's first matmul must compute, in each of two examples."""
    batch = fuzz.batch_of("full", examples=2, length=len(PLACES))
    batch |= {"real": np.isin([PLACES] * 2, real), "scored": np.isin([PLACES] * 2, scored)}
    arguments = jax.device_put((fuzz.weights(), batch))
    graph = prepare(fuzz.model([layer], head), arguments, None, 0, True, None)[0].program.graph
    skipping = Skipping(graph, cost=1)

    @jax.jit
    def rows(inputs):
        masks = Masks.of(
            skipping, graph.literals | dict(zip(graph.inputs, inputs, strict=True)), quirks_of()
        )
        return live_rows(skipping.work[0].rows, skipping.work[0].wanted, masks)

    return [list(PLACES[each]) for each in np.reshape(rows(jax.tree.leaves(arguments)), (2, -1))]


@pytest.mark.parametrize(
    ("layer", "head", "expected"),
    [
        (mixers.short_convolution, pieces.product, [2, 3, 4]),
        (mixers.dilated_convolution, pieces.product, [1, 3, 4, 5]),
        (mixers.linear_recurrence, pieces.product, [0, 1, 2, 3, 4]),
        (mixers.subtracted_bias, pieces.product, [2, 3, 4, 5]),
        (pieces.added_bias, mixers.first_token, [0, 2, 3, 4, 5]),
        (pieces.causal_and_real, mixers.final_token, [2, 3, 4, 5, 7]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_only_the_rows_that_the_loss_reaches_are_computed(layer, head, expected):
    assert first_rows(layer, head, real=[2, 3, 4, 5], scored=[4]) == [expected] * 2


@pytest.mark.parametrize("head", mixers.HEADS, ids=named)
def test_reading_one_token_is_no_mask(head):
    assert share([pieces.causal, pieces.mlp], head) == 0
