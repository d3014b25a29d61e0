"""The quick mode of the fuzzer for masks, in which each piece runs once."""

from unittest import mock

import pytest

from jaxckpt._planner.emit.masks import Masks
from tests.masks import fuzz, pieces

COUNT = len(pieces.HEADS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(COUNT))
def test_skipping_keeps_the_results_on_any_padding(seed):
    first, *others = pieces.LAYERS[seed::COUNT]
    layers = [*others, pieces.scanned(first) if seed % 3 == 0 else first]
    verdict = fuzz.compared(seed, layers, pieces.HEADS[seed], sliced=seed % 2 == 1, poison=True)
    assert verdict.share > 0
    assert not verdict.ill_conditioned


def test_it_would_notice_a_nan_from_a_skipped_row():
    guarded = Masks.guarded

    def results_only(self, n, values, arrays, first):
        return guarded(self, n, values, arrays, first) if first else arrays

    unguarded = mock.patch.object(Masks, "guarded", results_only)
    with unguarded, pytest.raises(AssertionError, match="inf"):
        fuzz.compared(0, [pieces.mlp, pieces.causal], pieces.product, sliced=False, poison=True)
