"""`skip_masked` through the entry points."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.devices import trials
from jaxckpt._planner.devices.pricing import break_even, read
from jaxckpt._planner.emit import machine, rows
from tests.masks import pieces
from tests.masks.fuzz import batch_of, model, weights
from tests.planner.checks import assert_close

SHAPE = 4, 64
with_aux = model([pieces.scanned(pieces.mlp)], pieces.product)


def loss(w, batch):
    return with_aux(w, batch)[0]


def step(w, batch):
    value, gradients = jax.value_and_grad(loss)(w, batch)
    return jax.tree.map(jnp.subtract, w, gradients), value


def skips(plan):
    return any(action.startswith("skips the rows") for action in plan.actions)


@pytest.fixture(autouse=True)
def no_plan_is_dropped(caplog):
    yield
    ours = (r for r in caplog.get_records("call") if r.name.startswith("jaxckpt"))
    assert not [r.getMessage() for r in ours if r.levelno >= logging.WARNING]


@pytest.fixture
def rows_run(monkeypatch):
    """A list that gains the rows of each trip, as a step runs."""
    found, run_rows = [], machine.run_rows

    def counted(graph, loop, env, start, masks, *others):
        live = rows.live_rows(loop.rows, loop.wanted, masks)
        jax.debug.callback(lambda count: found.append(int(count)), live.sum())
        return run_rows(graph, loop, env, start, masks, *others)

    monkeypatch.setattr(machine, "run_rows", counted)
    return found


@pytest.mark.slow
def test_one_program_skips_a_padded_batch_and_runs_a_full_one_whole(rows_run):
    planned, plain = jaxckpt.jit(step, memory="1GiB"), jax.jit(step)
    for padding in "right", "scattered", "empty", "full":
        batch = batch_of(padding, 1, *SHAPE)
        rows_run.clear()
        assert_close(planned(weights(), batch), plain(weights(), batch))
        jax.effects_barrier()
        assert set(rows_run) == (set() if padding == "full" else {int(batch["scored"].sum())})
    said = "\n".join(planned.plan(weights(), batch).actions)
    assert "skips the rows that the mask at pieces.py:" in said


@pytest.mark.slow
def test_a_nan_in_a_live_row_spreads_and_one_in_the_padding_does_not():
    def on_features(w, x, batch):
        return pieces.product(pieces.mlp(x @ w["a"], w, batch), w, batch)

    planned, batch = jaxckpt.jit(jax.grad(on_features)), batch_of("right", 1, *SHAPE)
    x, scored = weights()["embed"][batch["tokens"]], batch["scored"][..., None]
    expected = jax.grad(on_features)(weights(), x, batch)["up"]
    assert_close(planned(weights(), jnp.where(scored, x, np.nan), batch)["up"], expected)
    assert np.isnan(planned(weights(), jnp.where(scored, np.nan, x), batch)["up"]).all()


def test_a_matmul_that_sums_over_the_padded_axis():
    def mixed(w, batch):
        scores = (w["embed"][batch["tokens"]] @ w["a"]).sum(-1) * batch["scored"]
        return jnp.tanh(scores @ jnp.tanh(w["up"].reshape(SHAPE[1], -1)) / 9).var()

    step, args = jax.value_and_grad(mixed), (weights(), batch_of("scattered", 1, *SHAPE))
    assert_close(jaxckpt.jit(step)(*args), jax.jit(step)(*args))


@pytest.mark.slow
def test_it_can_be_turned_off_and_leaves_a_step_with_no_mask_as_it_is():
    def unmasked(w, batch):
        return jax.grad(lambda w: model([pieces.mlp], lambda x, *_: x.var())(w, batch)[0])(w)

    args = weights(), batch_of("right", 0, *SHAPE)
    for planned in jaxckpt.jit(step, skip_masked=False), jaxckpt.jit(unmasked):
        assert planned.plan(*args).actions == ("runs the plain step",)


@pytest.mark.slow
@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["bare", "in a jit"])
def test_a_gradient_s_own_option_holds_inside_a_step(around):
    def plan_with(**options):
        gradient = around(jaxckpt.grad(loss, **options))
        return jaxckpt.jit(gradient).plan(weights(), batch_of("right", 0, *SHAPE))

    # The two programs differ only in a name scope, and must not share a cached plan.
    assert skips(plan_with()) and not skips(plan_with(skip_masked=False))


def test_a_budget_that_the_plain_step_meets_changes_nothing():
    assert not skips(jaxckpt.plan(loss, weights(), batch_of("left", 0, *SHAPE), budget="1GiB"))


@pytest.mark.slow
def test_a_saved_plan_skips_under_any_cotangent_and_under_vmap(tmp_path):
    args = weights(), batch_of("left", 0, 4, 256)
    jaxckpt.plan(loss, *args, budget="60%").save(tmp_path / "plan.json")
    plan = jaxckpt.Plan.load(tmp_path / "plan.json")
    assert skips(plan)

    def scaled(loss):
        return jax.jit(jax.grad(lambda w, batch, scale: scale * loss(w, batch)))

    ours, plain = scaled(plan.apply(loss)), scaled(loss)
    for scale in 3.0, 2.0**-20:
        assert_close(ours(*args, scale), plain(*args, scale))
    batches = jax.tree.map(lambda *xs: jnp.stack(xs), args[1], batch_of("full", 0, 4, 256))
    mapped = (jax.jit(jax.vmap(jax.grad(f), (None, 0))) for f in (plan.apply(loss), loss))
    assert_close(*(each(args[0], batches) for each in mapped))


@pytest.mark.slow
def test_it_composes_with_offloading():
    args = weights(), batch_of("right", 0, 4, 256)
    planned = jaxckpt.jit(step, offload=True, donate_argnums=0)
    plan = planned.plan(*args)
    assert skips(plan)
    assert plan.host_memory > 0
    assert_close(planned(weights(), args[1]), jax.jit(step)(*args))


@pytest.mark.slow
@pytest.mark.parametrize(("even", "skipped"), [(0.9, {0.4, 0.7}), (0.52, {0.4}), (0.1, set())])
def test_no_batch_skips_beyond_the_share_at_which_that_pays(even, skipped, rows_run, monkeypatch):
    def with_break_even(*figures, real=trials.Compiled):
        return real(*figures)._replace(break_even=even)

    monkeypatch.setattr(trials, "Compiled", with_break_even)
    # Another shape for each case, as plans are remembered.
    batch = batch_of("full", 0, 4, 100 + round(100 * even))
    planned, found = jaxckpt.jit(step, memory="1GiB"), set()
    for share in 0.4, 0.7:
        length = batch["scored"].shape[1]
        args = (
            weights(),
            batch | {"scored": batch["scored"] & (jnp.arange(length) < share * length)},
        )
        rows_run.clear()
        assert_close(planned(*args), jax.jit(step)(*args))
        jax.effects_barrier()
        found.update([share] if rows_run else [])
    assert found == skipped


@pytest.mark.slow
def test_skipping_breaks_even_sooner_where_moving_rows_is_dearer():
    args = weights(), batch_of("right", 1, 4, 256)
    text = jaxckpt.jit(step, memory="1GiB").lower(*args).compile().as_text()
    usual = REFERENCE["cpu"]
    slow_sums = dataclasses.replace(usual, single=usual.single / 1e4)
    slow_memory = dataclasses.replace(usual, bandwidth=usual.bandwidth / 1e4)
    late, soon = (break_even(text, read(text), each) for each in (slow_sums, slow_memory))
    assert late == pytest.approx(1, abs=0.15)
    assert 0 < soon < late - 0.1
