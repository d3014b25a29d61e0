"""The fuzzer's seeded sample, in which each piece and each drawn operation runs once."""

import collections
import itertools
import random

import pytest
from jax import numpy as jnp

from tests.planner.attention import styles
from tests.planner.fuzz import attention, campaign, compare, drawing, schedules
from tests.planner.fuzz.pieces import invariants
from tests.planner.fuzz.programs import WIDTH, pieces, program

LAYERS = random.Random(0).sample(pieces("LAYERS"), len(pieces("LAYERS")))
HEADS = pieces("HEADS")
COUNT = max(len(HEADS), -(-len(LAYERS) // 3))
# The pieces are divided among so many tests, and the operations among so many programs.
PARTS, GROUPS = 4, 7


def assert_equal(programs):
    """Each of these seeds and programs passes its check, and few are ill-conditioned."""
    checks = compare.forced, compare.stock, compare.whole
    verdicts = (checks[seed % len(checks)](drawn, seed) for seed, drawn in programs)
    assert campaign.complaint(collections.Counter(verdicts)) is None


def small(seed, layers):
    return program(seed, layers=layers, head=drawing.mean_square, length=WIDTH)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_forced_rewrites_keep_the_gradients(part):
    assert_equal(
        (seed, program(seed, layers=LAYERS[seed::COUNT], head=HEADS[seed % len(HEADS)]))
        for seed in range(part, COUNT, PARTS)
    )


@pytest.mark.slow
def test_drawn_operations_keep_the_gradients():
    def layers(seed):
        sites = itertools.cycle(random.Random(seed).sample(drawing.SITES, len(drawing.SITES)))
        first, *others = (
            drawing.layer_of(operation, next(sites), seed)
            for operation in drawing.PURE[seed::GROUPS]
        )
        return [drawing.inside(list(dict.fromkeys(drawing.CONTEXTS))[seed], first, seed), *others]

    assert_equal((seed, small(seed, layers(seed))) for seed in range(GROUPS))


@pytest.mark.slow
def test_attention_keeps_a_changed_derivative():
    changes = itertools.product(["scores", "weights", "values"], ["stopped", "clipped"])
    drawn = [attention.drawn(20, dict([change])) for change in changes]
    fused = schedules.met[schedules.FUSES]
    assert_equal((seed, small(seed, [attention.layer_of(*x)])) for seed, x in enumerate(drawn))
    assert schedules.met[schedules.FUSES] > fused


@pytest.mark.slow
def test_scores_that_are_masked_whole_and_then_scaled_can_be_recomputed():
    def attend(q, k, v, real):
        visible = real[:, None, None] & real[:, None, :, None]
        scores = jnp.where(visible, jnp.einsum("bqhd,bkhd->bhqk", q, *styles.repeated(q, k)), -1e30)
        scores += jnp.where(real[:, None, None], 0, -1e9)
        return styles.mixed(scores * 0.4, q, v)

    # The first is fused, and the second is recomputed as it is written.
    for drawn in ("scaled last", attend), attention.drawn(4, {"values": "stopped"}):
        # Once compiled, plain JAX may be NaN here too.
        with compare.against_uncompiled_jax():
            assert compare.stock(small(4, [attention.layer_of(*drawn)]), 4) == compare.EQUAL


@pytest.mark.slow
@pytest.mark.parametrize("check", [compare.forced, compare.stock])
def test_effects_happen_as_in_plain_jax(check):
    layers = [drawing.layer_of(each, drawing.on_activations, 1) for each in drawing.rules.EFFECTS]
    assert check(small(1, layers), 1) == compare.EQUAL


@pytest.mark.slow
def test_a_form_that_is_built_anew_has_the_step_s_effects_once():
    writes = drawing.layer_of(drawing.rules.EFFECTS[0], drawing.on_activations, 1)
    drawn = program(980, layers=[invariants.edges_shared_by_nested_loops, writes], length=24)
    assert compare.whole(drawn, 980) == compare.EQUAL


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_budget_is_kept_with_the_same_gradients(seed):
    drawn = program(seed, modules=("dense", "loops"), length=192)
    assert compare.budgeted(drawn, seed) == compare.EQUAL


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_plan_for_some_weights_keeps_the_gradients(seed):
    assert compare.partly(small(seed, LAYERS[:1]), seed) == compare.EQUAL


@pytest.mark.parametrize(
    "verdict", [compare.ILL_CONDITIONED, campaign.REFUSED, campaign.MISCOMPILED]
)
def test_a_run_fails_if_it_compares_too_little(verdict):
    assert campaign.complaint(collections.Counter({compare.EQUAL: 96, verdict: 4})) is None
    assert verdict in campaign.complaint(collections.Counter({compare.EQUAL: 80, verdict: 20}))
