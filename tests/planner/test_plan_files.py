"""Saved plans, and the cache on disk."""

import dataclasses
import json
import os
import warnings

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.driver import planning
from jaxckpt._planner.driver.budget import Options, Request
from jaxckpt._planner.ir.choice import PLAIN
from jaxckpt._planner.store import identity, planfile
from jaxckpt._planner.store.hashes import hash_of_package
from tests.planner.checks import assert_close, compiled_step, memory, normal

ARGS = normal(0, 6, 16, 16) / 4, 20 * normal(1, 512, 16)


def loss(weights, x, act=jnp.tanh):
    x, _ = jax.lax.scan(lambda x, w: (x + act(x @ w), None), x, weights)
    return jax.nn.logsumexp(x @ x[:256].T, axis=1).mean()


@pytest.fixture(scope="module")
def plan():
    return jaxckpt.plan(loss, *ARGS, budget="40%")


@pytest.fixture
def saved(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.slow
def test_a_saved_plan_is_used_without_planning(plan, saved, monkeypatch, compiles):
    planning.forget()
    loaded = jaxckpt.Plan.load(saved)
    assert loaded == plan and str(loaded) == str(plan)
    step = compiled_step(loaded.apply(loss), *ARGS)
    assert memory(step) == plan.memory and not compiles
    assert_close(step(*ARGS), jax.value_and_grad(loss)(*ARGS))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"device": "another card"}, {"_toolchain": "jax 0.9"}])
def test_a_plan_from_elsewhere_is_verified_again(plan, change, tmp_path, compiles):
    planning.forget()
    dataclasses.replace(plan, **change).save(tmp_path / "plan.json")
    jax.eval_shape(jaxckpt.Plan.load(tmp_path / "plan.json").apply(loss), *ARGS)
    assert len(compiles) == 1

    # Where it was made, the plain step was within the budget.
    dataclasses.replace(plan, _choice=PLAIN, **change).save(tmp_path / "plan.json")
    with pytest.warns(UserWarning, match="It was made again"):
        step = compiled_step(jaxckpt.Plan.load(tmp_path / "plan.json").apply(loss), *ARGS)
    assert memory(step) <= plan.budget


def test_no_figure_is_trusted_under_another_emitter(plan, saved, monkeypatch, compiles):
    monkeypatch.setattr(identity, "source_hash", lambda: "a later one")
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(jaxckpt.Plan.load(saved).apply(loss), *ARGS)
    assert len(compiles) == 1


def test_a_schedule_that_this_version_cant_read_is_planned_again_and_that_is_said_once(saved):
    fields = json.loads(saved.read_text().replace('"ScanPass"', '"LaterDirective"'))
    del fields["checksum"]
    saved.write_text(json.dumps(fields | {"checksum": planfile._checksum(fields)}))
    loaded = jaxckpt.Plan.load(saved)
    with pytest.warns(UserWarning, match="for another version") as said:
        jax.eval_shape(loaded.apply(loss), *ARGS)
        step = compiled_step(loaded.apply(loss), *ARGS)
    assert len(said) == 1 and memory(step) <= loaded.budget


def test_options_survive_a_file(tmp_path):
    options = {"objective": "flops", "fuse_attention": False, "skip_masked": False}
    jaxckpt.plan(loss, *ARGS, budget="100%", **options).save(tmp_path / "plan.json")
    assert Request.of(jaxckpt.Plan.load(tmp_path / "plan.json")).options == Options(**options)


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda w, x: loss(w, x, jnp.sin), ARGS),
        (loss, (ARGS[0][:5], ARGS[1])),
        (loss, (ARGS[0], ARGS[1][:300])),
        (loss, jax.tree.map(lambda x: x.astype(jnp.bfloat16), ARGS)),
    ],
)
def test_another_function_or_shape_is_refused(plan, function, args):
    with pytest.raises(ValueError, match=r"doesn't match.*jaxckpt.plan"):
        plan.apply(function)(*args)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace('"memory": ', '"memory": 1'), "checksum"),
        (lambda text: text.replace('"format": 3', '"format": 4'), "newer.*Upgrade"),
        (lambda text: "[" * 200_000, "damaged"),
        (lambda text: "[1, 2]", "not a jaxckpt plan"),
    ],
)
def test_a_bad_file_is_refused(saved, damage, message):
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        jaxckpt.Plan.load(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_still_opens(plan, saved, encoding):
    text = json.dumps(json.loads(saved.read_text()), indent=1)
    saved.write_text(text, encoding, newline="\r\n")
    assert jaxckpt.Plan.load(saved) == plan


def test_an_interrupted_save_leaves_the_old_file(plan, saved, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dataclasses.replace(plan, budget=1).save(saved)
    assert list(saved.parent.iterdir()) == [saved] and saved.read_bytes() == before


@pytest.mark.slow
def test_a_restarted_job_does_not_plan_again(tmp_path, monkeypatch, compiles):
    def job(folder):
        planning.forget()
        compiles.clear()
        monkeypatch.setenv("JAXCKPT_CACHE_DIR", folder)
        plan = jaxckpt.plan(lambda w, x: jnp.tanh(x @ w[0]).sum(), *ARGS, budget="50%")
        return plan, len(compiles)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    plan, work = job("")
    assert work > 0 and not list(tmp_path.iterdir())
    assert job(str(tmp_path / "plans")) == (plan, work)
    assert job(str(tmp_path / "plans")) == (plan, 0)
    (entry,) = (tmp_path / "plans").iterdir()
    for damage in (b"{", b"[" * 200_000, b"\xff\xfe\x00"):
        entry.write_bytes(damage)
        assert job(str(tmp_path / "plans")) == (plan, work)


@pytest.mark.parametrize(
    "name", ["_planner/emit/step.py", "layers/_attention/tiles.py", "_sliceable.py"]
)
def test_a_change_to_any_emitter_is_another_version(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("TILE = 64")
    before = hash_of_package(tmp_path)
    path.write_text("TILE = 128")
    assert hash_of_package(tmp_path) != before
