"""The seeded sample of the fuzzer for masks, in which each piece runs once."""

from unittest import mock

import pytest

from jaxckpt._planner.emit.masks import Masks
from tests.masks import fuzz, pieces
from tests.planner.fuzz import attention, compare, schedules

COUNT = len(pieces.HEADS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(COUNT))
def test_skipping_keeps_the_results_on_any_padding(seed):
    first, *others = pieces.LAYERS[seed::COUNT]
    layers = [*others, pieces.scanned(first) if seed % 3 == 0 else first]
    program, skipped = (
        fuzz.program(seed, layers, pieces.HEADS[seed], (4, 12)),
        schedules.met[schedules.SKIPS],
    )
    check = compare.stock if seed % 4 > 1 else compare.whole
    assert fuzz.compared(check, program, seed, sliced=seed % 2 == 1, poison=True) == compare.EQUAL
    assert schedules.met[schedules.SKIPS] > skipped


def test_it_would_notice_a_nan_from_a_skipped_row():
    guarded = Masks.guarded

    def results_only(self, n, values, arrays, first):
        return guarded(self, n, values, arrays, first) if first else arrays

    program = fuzz.program(1, [pieces.mlp], pieces.sum_where)
    unguarded = mock.patch.object(Masks, "guarded", results_only)
    with unguarded, pytest.raises(AssertionError, match="off by inf"):
        fuzz.compared(compare.whole, program, 1, sliced=False, poison=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "seed", "fuses"),
    [(pieces.fill_that_is_not_followed, 2, 0), (pieces.fill_in_a_computed_bias, 3, 1)],
)
def test_a_query_that_another_fill_blinds_reads_the_hidden_keys(layer, seed, fuses):
    def first_padding(x, w, batch):
        return pieces.sum_where(x, w, {"scored": ~batch["real"].at[:, 2:].set(True)})

    program, before = fuzz.program(seed, [layer], first_padding), schedules.met[schedules.FUSES]
    assert fuzz.compared(compare.whole, program, seed, sliced=False) == compare.EQUAL
    assert schedules.met[schedules.FUSES] - before == fuses


@pytest.mark.slow
def test_scores_that_are_all_padding_stay_finite_behind_two_scalings():
    layer = attention.layer_of(*attention.drawn(250, {"scores": "halved forward"}))
    program = fuzz.program(243, [fuzz.of_the_main_fuzzer(layer)], pieces.last_token, (1, 24))
    # Once compiled, plain JAX may be NaN here too.
    with compare.against_uncompiled_jax():
        assert fuzz.compared(compare.stock, program, 243) == compare.EQUAL
