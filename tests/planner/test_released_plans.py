"""Plans that a release saved open whole on any JAX, keep their limit and give right results."""

import json
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jaxckpt
from jaxckpt._planner.driver.planning import forget
from tests.planner import released_models
from tests.planner.checks import assert_close, compiled_step, memory
from tests.planner.released_models import MODELS, STEPS
from tests.step.steps import total

FOLDER = Path(__file__).with_name("released")
FILES = sorted(FOLDER.glob("*/*.json"))
FIELDS = {
    *("budget", "memory", "baseline_memory", "host_memory", "extra_flops", "device", "objective"),
    *("seconds", "baseline_seconds", "overlapped_seconds", "hidden", "argnums", "has_aux"),
}


def model_of(path):
    return path.name.partition(".")[0]


def files_of(models):
    return [
        pytest.param(path, id=f"{path.parent.name}-{path.stem}")
        for path in FILES
        if model_of(path) in models
    ]


@pytest.mark.parametrize("path", files_of([*MODELS, *STEPS, "nnx"]))
def test_a_released_file_opens_whole(path, tmp_path):
    stored, plan = json.loads(path.read_text()), jaxckpt.Plan.load(path)
    assert path.parent.name == f"format_{stored['format']}"
    for field in stored.keys() & FIELDS:
        assert getattr(plan, field) == stored[field]
    assert list(plan.actions) == stored["actions"] and stored["actions"][0][:40] in str(plan)
    assert plan.objective == ("flops" if stored["format"] == 1 else "time")
    plan.save(tmp_path / "again.json")
    again = jaxckpt.Plan.load(tmp_path / "again.json")
    assert (again, str(again)) == (plan, str(plan))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_keeps_its_budget(name):
    (loss, args, options), steps = MODELS[name], {}
    has_aux = options.get("has_aux", False)
    expected = compiled_step(loss, *args, has_aux=has_aux)(*args)
    forget()
    for path in (path for path in FILES if model_of(path) == name):
        plan = jaxckpt.Plan.load(path)
        with pytest.warns(UserWarning, match="It was made again"):
            lowered = jax.jit(jax.value_and_grad(plan.apply(loss), has_aux=has_aux)).lower(*args)
        if (text := lowered.as_text()) not in steps:
            steps[text] = lowered.compile()
            assert_close(steps[text](*args), expected)
        limit = plan.budget
        # Each version of XLA has its own least memory, which is what such a plan asks for.
        if options["budget"] == "min" and jax.__version__ not in path.name:
            limit = jaxckpt.plan(loss, *args, objective=plan.objective, **options).memory
        assert memory(steps[text]) <= limit, path


@pytest.mark.parametrize("path", files_of(["scanned_contrastive", "recurrent"]))
def test_a_gradient_of_another_model_is_refused(path):
    loss, (weights, x), _ = MODELS[model_of(path)]
    with pytest.raises(ValueError, match="doesn't match"):
        jax.eval_shape(jaxckpt.Plan.load(path).apply(loss), weights.astype("bfloat16"), x)


@pytest.mark.slow
@pytest.mark.parametrize("path", files_of(STEPS))
def test_a_whole_step_keeps_its_limits(path):
    (function, args, options), saved = STEPS[model_of(path)], jaxckpt.Plan.load(path)
    args, step = jax.tree.map(np.asarray, args), saved.apply(function)
    with warnings.catch_warnings(record=True, action="always") as said:
        plan, results = step.plan(*args), step(*args)
    # The plain step is the one choice that means the same to every version.
    assert len(said) == (0 if saved.actions == ("runs the plain step",) else 1)
    assert total(step.lower(*args).compile()) == plan.memory <= plan.budget == saved.budget
    assert (0 < plan.host_memory <= 1 << 20) == options.get("offload", False)
    assert_close(jax.device_get(results), jax.jit(function)(*args))
    with pytest.raises(ValueError, match="doesn't match"):
        step(args[0], args[1][:7])


@pytest.mark.slow
@pytest.mark.parametrize("path", files_of(["nnx"]))
def test_a_step_on_modules_keeps_its_limit(path):
    saved = jaxckpt.Plan.load(path)
    ours, theirs = released_models.nnx_arguments(), released_models.nnx_arguments()
    step = jaxckpt.nnx.jit(released_models.nnx_step, plan=saved)
    with pytest.warns(UserWarning, match="It was made again"):
        assert step.plan(*ours).memory <= saved.budget
    step(*ours)
    nnx.jit(released_models.nnx_step)(*theirs)
    assert_close(*(jax.tree.leaves(nnx.state(args[:2])) for args in (ours, theirs)))
