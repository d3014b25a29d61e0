"""Slicing happens where it is proved, and changes nothing where examples are coupled."""

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner import tuning
from jaxckpt._planner.ir.decisions import ties
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.solve.blocks import Derived, cut
from jaxckpt._planner.solve.microbatches import separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import (
    assert_close,
    compiled_step,
    forced_front,
    loops_in,
    memory,
    normal,
    run_schedule,
)

ROWS = 14


@jax.custom_vjp
def clip_gradient_norm(x):
    return x


clip_gradient_norm.defvjp(lambda x: (x, None), lambda _, g: (g / (1e-3 + jnp.linalg.norm(g)),))


def mean_loss(logits, y, key):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def masked_mean(logits, y, key):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return jnp.where(y % 3 > 0, losses, 0).sum() / (y % 3 > 0).sum()


def indexed_by_arange(logits, y, key):
    return -jax.nn.log_softmax(logits)[jnp.arange(ROWS), y].mean()


def dropout(logits, y, key):
    return mean_loss(logits * jax.random.bernoulli(key, 0.7, logits.shape), y, key)


def noise_and_positions(logits, y, key):
    rows = lax.broadcasted_iota(jnp.float32, logits.shape, 0)
    return mean_loss(logits * jnp.cos(rows) + jax.random.normal(key, logits.shape), y, key)


def batch_statistics(logits, y, key):
    return mean_loss((logits - logits.mean(0)) / logits.std(0), y, key)


def contrastive(logits, y, key):
    return mean_loss(logits @ jnp.tanh(logits).T, jnp.arange(ROWS), key)


def capacity(logits, y, key):
    chosen = jax.nn.one_hot(logits[:, :2].argmax(-1), 2)
    admitted = (chosen.cumsum(0) * chosen).sum(-1, keepdims=True) <= 4
    return mean_loss(logits * admitted, y, key)


def mean_over_a_learned_mask(logits, y, key):
    mask = logits[:, 0] > 0
    return (optax.softmax_cross_entropy_with_integer_labels(logits, y) * mask).sum() / mask.sum()


def root_of_the_mean(logits, y, key):
    return jnp.sqrt(mean_loss(logits, y, key))


def shifted_rows(logits, y, key):
    return mean_loss(logits + jnp.roll(logits, 1, 0), y, key)


def shuffled_rows(logits, y, key):
    return -jax.nn.log_softmax(logits)[jnp.arange(ROWS)[::-1], y].mean()


def coupled_backward_rule(logits, y, key):
    return mean_loss(clip_gradient_norm(logits), y, key)


def spectrum_of_the_rows(logits, y, key):
    return mean_loss(jnp.fft.fft(logits, axis=0).real, y, key)


def unknown_primitive(logits, y, key):
    fixed = lax.stop_gradient(logits)
    return mean_loss(logits * jax.pure_callback(np.cos, fixed, fixed), y, key)


def dropout_with_a_key_for_each_row(logits, y, key):
    masks = jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, logits.shape[1:]))
    return mean_loss(logits * masks(jax.random.split(key, ROWS)), y, key)


INDEPENDENT = [mean_loss, masked_mean, indexed_by_arange, dropout, noise_and_positions]
# Its gather can wait until the slices are put together.
INDEPENDENT.append(shuffled_rows)
INDEPENDENT.append(dropout_with_a_key_for_each_row)
COUPLED = [
    batch_statistics,
    contrastive,
    capacity,
    mean_over_a_learned_mask,
    root_of_the_mean,
    shifted_rows,
    coupled_backward_rule,
    spectrum_of_the_rows,
    unknown_primitive,
]


@pytest.mark.slow
@pytest.mark.parametrize("head", INDEPENDENT + COUPLED, ids=lambda head: head.__name__)
def test_sliced_steps_give_the_whole_steps_result(head):
    def loss(weights, x, y, key):
        return head(jnp.tanh(x @ weights[0]) @ weights[1], y, key)

    weights = [normal(0, 3, 4), normal(1, 4, 48)]
    args = weights, 4 * normal(2, ROWS, 3), jnp.arange(ROWS) * 3 // 2, jax.random.key(0)
    graph, candidates = forced_front(loss, *args)
    region = separable(graph, Settings())
    assert (region is not None and region.chunk.units == ROWS) == (head in INDEPENDENT)

    expected = compiled_step(loss, *args)(*args)
    schedules = [candidate.build() for candidate in candidates]
    sliced = [s for s in schedules if any(loops_in((*s.forward, *s.backward)))]
    assert sliced or head in COUPLED
    for schedule in (sliced or schedules)[:: max(len(sliced) - 1, 1)]:
        assert_close(run_schedule(graph, schedule, *args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [False, True])
def test_two_towers_under_a_contrastive_loss_run_in_two_passes(scanned):
    def tower(weights, x):
        def layer(x, w):
            return x + jnp.tanh(x @ w) @ w.T, None

        if scanned:
            return lax.scan(layer, x, weights)[0].mean(1)
        for w in weights:
            x, _ = layer(x, w)
        return x.mean(1)

    def loss(weights, x, y):
        logits = tower(weights[0], x) @ tower(weights[1], y).T
        return sum(mean_loss(each, jnp.arange(ROWS), None) for each in (logits, logits.T))

    args = (
        [normal(i, 3, 8, 32) / 8 for i in (0, 1)],
        normal(2, ROWS, 512, 8),
        normal(3, ROWS, 384, 8),
    )
    plan = jaxckpt.plan(loss, *args, budget="min")
    planned = compiled_step(plan.apply(loss), *args)
    assert memory(planned) == plan.memory < plan.baseline_memory / 20
    assert_close(planned(*args), compiled_step(loss, *args)(*args))


def test_a_function_of_a_mean_runs_in_two_passes():
    def loss(weights, x):
        return jnp.mean(jax.nn.gelu(x @ weights[0]) @ weights[1]) ** 2

    args = [normal(0, 8, 256), 1 + normal(1, 256, 8)], 30 * normal(2, 1024, 8)
    planned = compiled_step(jaxckpt.plan(loss, *args, budget="20%").apply(loss), *args)
    assert_close(planned(*args), compiled_step(loss, *args)(*args))


@pytest.mark.slow
def test_attention_with_dropout_is_sliced_at_batch_one_with_a_short_last_slice():
    def loss(w, x, key):
        q, k, v = jnp.split(x @ w, 3, -1)
        odds = jax.nn.softmax(jnp.where(jnp.tri(61, dtype=bool), q @ k.T, -jnp.inf))
        return jnp.square((odds * jax.random.bernoulli(key, 0.8, odds.shape)) @ v @ w).mean()

    args = normal(0, 4, 12), 8 * normal(1, 61, 4), jax.random.key(1)
    graph, candidates = forced_front(loss, *args)
    schedules = (candidate.build() for candidate in reversed(candidates))
    schedule = next(
        s for s in schedules if any(c.units == 61 and 61 % c.size for c in loops_in(s.backward))
    )
    assert_close(run_schedule(graph, schedule, *args), compiled_step(loss, *args)(*args))


def test_half_precision_terms_are_added_in_single():
    def loss(w, x):
        return (x @ w).astype(jnp.float32).sum()

    args = jnp.ones((2, 8), jnp.bfloat16), jnp.full((64, 2), 1 + 2**-7, jnp.bfloat16)
    graph, candidates = forced_front(loss, *args)
    schedule = candidates[-1].build()
    assert max(step.count for step in schedule.forward if isinstance(step, Chunk)) >= 32
    assert (run_schedule(graph, schedule, *args)[1] == 64.5).all()


@pytest.mark.parametrize(
    ("layer", "tied"),
    [
        (lambda h: jax.nn.relu(jax.nn.standardize(h, 0)), False),
        (lambda h: abs(h - jnp.maximum(h, 0.5)), True),
        (lambda h: abs(h - jax.lax.stop_gradient(h.max(0))), True),
    ],
    ids=["a clipped variance", "a clip", "a maximum"],
)
def test_only_a_pick_among_elements_ties_a_comparison_to_them(layer, tied):
    graph, _ = forced_front(lambda w, x: layer(x @ w).sum(), normal(0, 3, 4), normal(1, ROWS, 3))
    product = next(node.outs[0] for node in graph.nodes if node.flops)
    found = ties(graph, graph.step.forward)
    assert any(product in tie.forks and len(tie.between) > 1 for tie in found) == tied


@pytest.mark.parametrize("gap", range(1, 9))
def test_the_search_for_a_maximum_is_in_one_block_with_its_count(gap, monkeypatch):
    def loss(w, x):
        return jnp.cos((jnp.tanh(x @ w) @ w.T).mean(-1).max())

    # A long run of light nodes is cut too, and this moves that cut through the maximum.
    monkeypatch.setattr(tuning, "LONGEST_GAP", gap)
    graph, _ = forced_front(loss, normal(0, 8, 32), normal(1, 64, 8))
    (tie,) = ties(graph, graph.step.backward)
    counting = {*map(graph.producers.get, tie.forks), *tie.between.intersection(graph.step.forward)}
    blocks = cut(graph, graph.step, Derived(graph, graph.step))
    assert any(counting <= {*block.forward} for block in blocks)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "batch"), [((2, 32), (512, 16, 2)), ((96, 192), (256, 96))])
def test_a_large_batch_of_long_runs_is_cut_into_single_examples(weight, batch):
    def loss(w, x):
        step = jax.checkpoint(lambda x, _: (jnp.tanh(x @ w) @ w.T / 100, None))
        return jnp.mean(lax.scan(step, x, length=4)[0] ** 2)

    def by_hand(w, x):
        def add(total, row):
            return total + jax.grad(loss)(w, row), None

        return lax.scan(add, jnp.zeros_like(w), x[:, None])[0] / len(x)

    args = normal(0, *weight), normal(1, *batch)
    plan = jaxckpt.plan(loss, *args, budget="min")
    counters = 2048  # Loop counters and padding, which differ between any two programs.
    assert plan.memory <= memory(jax.jit(by_hand).lower(*args).compile()) + counters
    assert_close(compiled_step(plan.apply(loss), *args)(*args), compiled_step(loss, *args)(*args))
