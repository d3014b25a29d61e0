"""The fuzzer's quick mode, in which each piece runs once."""

import random

import pytest

from tests.planner.fuzz import compare
from tests.planner.fuzz.programs import pieces, program

LAYERS = random.Random(0).sample(pieces("LAYERS"), len(pieces("LAYERS")))
HEADS = pieces("HEADS")
COUNT = max(len(HEADS), -(-len(LAYERS) // 3))


@pytest.mark.parametrize("seed", range(COUNT))
def test_forced_rewrites_keep_the_gradients(seed):
    drawn = program(seed, layers=LAYERS[seed::COUNT], head=HEADS[seed % len(HEADS)])
    assert compare.forced(drawn, seed) in (compare.EQUAL, compare.ILL_CONDITIONED)


@pytest.mark.parametrize("seed", range(3))
def test_a_budget_is_kept_with_the_same_gradients(seed):
    drawn = program(seed, modules=("dense", "loops"), length=192)
    assert compare.budgeted(drawn, seed) == compare.EQUAL
