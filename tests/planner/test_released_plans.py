"""Plans that a release saved: they open whole, and the schedule in the file is what runs."""

import json
import warnings
from pathlib import Path

import jax
import pytest

import jaxckpt
from jaxckpt._planner.driver.planning import Planning
from jaxckpt._planner.store import planfile
from tests.planner.checks import assert_close, compiled_step, memory
from tests.planner.released_models import MODELS

FOLDER = Path(__file__).with_name("released")


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_released_file_opens_whole(path, tmp_path):
    stored, plan = json.loads(path.read_text()), jaxckpt.Plan.load(path)
    for field in ("budget", "memory", "baseline_memory", "extra_flops", "device", "has_aux"):
        assert getattr(plan, field) == stored[field]
    assert list(plan.actions) == stored["actions"]
    assert planfile._encode(plan._schedule) == stored["schedule"]
    plan.save(tmp_path / "again.json")
    assert jaxckpt.Plan.load(tmp_path / "again.json") == plan


@pytest.mark.parametrize("name", MODELS)
def test_the_stored_schedule_runs(name, monkeypatch):
    path = FOLDER / f"{name}.jax-{jax.__version__}.json"
    if not path.exists():
        pytest.skip("Node numbers hold for one version of JAX, and no plan was saved with this.")
    (loss, args, options), plan = MODELS[name], jaxckpt.Plan.load(path)
    ran, step = [], Planning.step
    monkeypatch.setattr(Planning, "step", lambda *args: ran.append(args[1]) or step(*args))
    has_aux = options.get("has_aux", False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled = compiled_step(plan.apply(loss), *args, has_aux=has_aux)
    assert ran and all(schedule == plan._schedule for schedule in ran)
    assert memory(compiled) <= plan.budget
    assert_close(compiled(*args), compiled_step(loss, *args, has_aux=has_aux)(*args))
