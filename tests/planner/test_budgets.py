"""Budgets on whole models, by the compiler's figures."""

import jax
import pytest

import jaxckpt
from bench import zoo
from jaxckpt._base.costs import flops
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir.schedule import Chunk
from jaxckpt._planner.solve.bodies import SolvedBody
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import (
    assert_close,
    compiled_step,
    forced_front,
    memory,
    normal,
    run_schedule,
)

DECODER = {"length": 128, "width": 32, "layers": 3, "heads": 2, "vocab": 128}
MODELS = {
    "transformer": zoo.decoder(batch=2, **DECODER),
    "scanned transformer": zoo.decoder(batch=2, scanned=True, **DECODER),
    "mlp": zoo.mlp(batch=256, width=32, layers=6),
    "unet": zoo.unet(batch=2, size=32, width=8, levels=2),
    "lstm": zoo.lstm(batch=8, length=101, width=32, vocab=16),
}


def step_flops(loss, *args):
    return flops(jax.make_jaxpr(jax.value_and_grad(loss))(*args).jaxpr)


@pytest.mark.parametrize("name", MODELS)
def test_from_the_plain_step_down_to_a_checkpoint_per_block(name):
    model = MODELS[name]
    args, by_hand = model.arguments(), model.wrapped(jaxckpt.checkpoint)
    plain = compiled_step(model.loss, *args)
    expected, plain_flops = plain(*args), step_flops(model.loss, *args)
    per_block = memory(compiled_step(by_hand, *args))
    assert per_block < memory(plain)

    whole = jaxckpt.plan(model.loss, *args, budget="100%")
    assert whole.memory == whole.baseline_memory == memory(plain)
    assert whole.extra_flops == 0 and step_flops(whole.apply(model.loss), *args) == plain_flops

    extra = 0
    for budget in ((memory(plain) + per_block) // 2, per_block):
        plan = jaxckpt.plan(model.loss, *model.shapes, budget=budget, objective="flops")
        planned = compiled_step(plan.apply(model.loss), *args)
        assert plan.memory == memory(planned) <= budget
        assert_close(planned(*args), expected)
        counted = step_flops(plan.apply(model.loss), *args) / plain_flops - 1
        assert extra <= plan.extra_flops == pytest.approx(counted)
        extra = plan.extra_flops
    assert extra <= (step_flops(by_hand, *args) / plain_flops - 1) / 2


@pytest.mark.parametrize("batch, length", [(1, 4096), (16, 512)])
def test_a_transformer_takes_a_tenth_of_the_memory_for_a_fifth_more_flops(batch, length):
    model = zoo.decoder(
        batch=batch, length=length, width=256, layers=8, heads=4, vocab=8192, scanned=True
    )
    plan = jaxckpt.plan(model.loss, *model.shapes, budget="10%")
    assert plan.memory <= plan.baseline_memory / 10
    assert plan.extra_flops <= 0.2


def test_a_long_recurrence_takes_a_tenth_of_a_checkpoint_per_step():
    model = zoo.lstm(batch=1, length=9973, width=64, vocab=8)
    per_step = memory(compiled_step(model.wrapped(jax.checkpoint), *model.shapes))
    assert jaxckpt.plan(model.loss, *model.shapes, budget=per_step // 10).memory <= per_step / 10


def test_the_frontier_trades_memory_for_flops():
    model = zoo.decoder(batch=1, length=256, width=16, layers=2, heads=2, vocab=64, scanned=True)
    plans = jaxckpt.frontier(model.loss, *model.shapes, points=4)
    memories, costs = [p.memory for p in plans], [p.extra_flops for p in plans]
    assert len(plans) >= 3
    assert memories == sorted(set(memories)) and costs == sorted(costs, reverse=True)
    assert costs[0] > 0 == costs[-1] and memories[-1] == plans[0].baseline_memory
    assert memories[0] == jaxckpt.plan(model.loss, *model.shapes, budget="min").memory
    assert memories[1] == memory(compiled_step(plans[1].apply(model.loss), *model.shapes))


def test_repeated_blocks_are_solved_once():
    def distinct(layers):
        model = zoo.decoder(batch=1, **DECODER | {"layers": layers})
        graph = prepare(model.loss, model.shapes, None, 0, False, None)[0].program.graph
        return SolvedBody(graph, graph.step, Settings()).distinct_blocks

    assert distinct(4) == distinct(12) <= 8


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_micro_batches_in_half_precision_hold_no_copy_of_scanned_weights(stored):
    def loss(weights, x):
        def layer(x, w):
            return x + jax.nn.gelu(x @ w) @ w.T, None

        x, _ = jax.lax.scan(layer, x.astype("bfloat16"), weights.astype("bfloat16"))
        return (x.astype("float32") ** 2).mean()

    args = (normal(0, 16, 64, 512) / 50).astype(stored), normal(1, 8, 16, 64)
    graph, candidates = forced_front(loss, *args)
    in_eight = next(
        candidate
        for candidate in candidates
        if any(isinstance(s, Chunk) and s.count == 8 for s in candidate.build().forward)
    )
    assert candidates[-1].memory < args[0].size
    found = run_schedule(graph, in_eight.build(), *args)
    assert_close(found, compiled_step(loss, *args)(*args), 2e-2)
