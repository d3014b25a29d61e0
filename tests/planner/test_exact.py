"""Programs on which a plan is easily wrong, or over its budget."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.checks import assert_close


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(scale * np.random.default_rng(seed).standard_normal(shape), jnp.float32)


def memory(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def python(code, *args):
    """Runs `code` in a new process that imports the same jaxckpt."""
    path = [str(Path(jaxckpt.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "JAX_PLATFORMS": "cpu"}
    return subprocess.run([sys.executable, "-c", code, *map(str, args)], env=env, timeout=120)


def mlp(weights, x):
    return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)


WEIGHTS = [normal(0, 8, 128, scale=0.3), normal(1, 128, 8, scale=0.1)]
X = normal(2, 1024, 8)


def planned_and_plain(loss, *args, scale):
    """The gradients of `scale * loss`, with the smallest plan and without one."""
    planned = jaxckpt.plan(loss, *args, budget="min").apply(loss)
    return [jax.jit(jax.grad(lambda *a, f=f: scale * f(*a)))(*args) for f in (planned, loss)]


def test_a_weakly_typed_aux_stays_so_when_a_loop_fills_it():
    def loss(weights, x):
        h = jnp.tanh(x @ weights[0]) @ weights[1]
        return jnp.mean(h**2), jnp.where(h[:, 0] > 0, 1.0, 0.5)

    planned = jaxckpt.value_and_grad(loss, has_aux=True, budget="25%")
    assert jax.eval_shape(loss, WEIGHTS, X)[1].weak_type
    assert jax.eval_shape(planned, WEIGHTS, X)[0][1].weak_type


def assert_plan_is_exact(loss, *args, tolerance=1e-4):
    actual = jax.jit(jaxckpt.value_and_grad(loss, budget="min"))(*args)
    assert_close(actual, jax.jit(jax.value_and_grad(loss))(*args), tolerance)


# The loss's cotangent


def test_tied_weight_follows_the_cotangent():
    def loss(w, x):
        return jnp.mean((jnp.tanh(x @ w) @ w.T - x) ** 2)

    assert_close(*planned_and_plain(loss, WEIGHTS[0], X, scale=3.0))


@pytest.mark.parametrize(
    "narrow",
    [
        lambda h: h.astype(jnp.float8_e5m2).astype(h.dtype),
        lambda h: lax.reduce_precision(h, exponent_bits=5, mantissa_bits=10),
    ],
    ids=["fp8", "reduce_precision"],
)
def test_outer_loss_scale_prevents_underflow(narrow):
    def loss(weights, x):
        return 1e-3 * jnp.mean((narrow(jnp.tanh(x @ weights[0])) @ weights[1]) ** 2)

    assert_close(*planned_and_plain(loss, WEIGHTS, X, scale=2.0**24), tolerance=1e-2)


@pytest.mark.slow
def test_infinite_cotangent_leaves_unused_rows_at_zero():
    def loss(table, ids):
        return jnp.mean(jnp.tanh(table[ids] @ WEIGHTS[0]) ** 2)

    table, ids = normal(3, 16, 8), jnp.arange(1024) % 12
    planned, plain = planned_and_plain(loss, table, ids, scale=jnp.inf)
    np.testing.assert_array_equal(plain[12:], 0)
    np.testing.assert_array_equal(planned[12:], 0)


# What may be done to each slice's part of a sum


def test_fp8_weight_gradient_is_rounded_once():
    def loss(weights, x):
        return 16 * mlp([w.astype(jnp.float8_e4m3fn).astype(w.dtype) for w in weights], x)

    assert_plan_is_exact(loss, WEIGHTS, X, tolerance=1e-2)


def test_gather_fill_value_counts_once():
    def loss(w, x):
        totals = (jnp.tanh(x @ w) ** 2).mean(0)
        return jnp.take(totals, jnp.array([0, 5, 999]), mode="fill", fill_value=1.0).sum()

    assert_plan_is_exact(loss, WEIGHTS[0], X)


def test_uint8_sum_wraps_as_a_whole():
    def loss(w, x):
        h = jnp.tanh(x @ w)
        return jnp.mean(h**2) + jnp.sum(h > 0, axis=0, dtype=jnp.uint8).astype(h.dtype).mean()

    assert_plan_is_exact(loss, WEIGHTS[0], X)


# Recomputed values that meet kept ones


def test_pooling_finds_its_extreme_again():
    """A kept minimum is equal to none of the features, if those are computed again."""

    def loss(weights, points):
        pooled = (points @ weights[0]).min(1) @ weights[1]
        return jnp.mean(jnp.var(pooled, axis=0))

    assert_plan_is_exact(loss, WEIGHTS, X.reshape(16, 64, 8))


# Budgets


def searching(dtype):
    def loss(w, x):
        def body(state):
            i, total = state
            table = (x[:, :1] * x[:, 1] + i).astype(dtype)
            return i + 1, total + jnp.sort(table)[:, 7].astype(x.dtype).mean()

        _, total = lax.while_loop(lambda state: state[0] < 3, body, (0, 0.0))
        return total * jnp.mean((x @ w) ** 2)

    return loss


def test_cached_plan_tells_dtypes_in_a_while_loop_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path))
    args = normal(0, 8, 8), X[:256]
    budget = jaxckpt.plan(searching(jnp.int8), *args, budget="min").memory
    with pytest.raises(jaxckpt.BudgetError):
        memory(jaxckpt.value_and_grad(searching(jnp.int32), budget=budget), *args)


def test_cached_plan_tells_literals_in_a_while_loop_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path))

    def make(exact):
        def loss(w, x):
            def body(total):
                pairs = lambda v: jnp.sort(v[:, None] * v)[:, 7].mean()  # noqa: E731
                return total + 1 + lax.cond(exact, pairs, jnp.mean, x[:, 0] + total) ** 2

            return lax.while_loop(lambda total: total < 3, body, 0.0) * jnp.mean((x @ w) ** 2)

        return loss

    args = normal(0, 8, 8), X[:256]
    budget = jaxckpt.plan(make(False), *args, budget="min").memory
    with pytest.raises(jaxckpt.BudgetError):
        memory(jaxckpt.value_and_grad(make(True), budget=budget), *args)


SAVE_FOR_TWO_DEVICES = """
import sys, jax, jax.numpy as jnp, jaxckpt
from jax.sharding import AxisType, NamedSharding
jax.config.update("jax_num_cpu_devices", 2)
mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
weights = jax.device_put([jnp.ones((8, 128)), jnp.ones((128, 8))], NamedSharding(mesh, jax.P()))
x = jax.device_put(jnp.ones((1024, 8)), NamedSharding(mesh, jax.P("data")))
mlp = lambda weights, x: jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)
jaxckpt.plan(mlp, weights, x, budget="100%").save(sys.argv[1])
"""


@pytest.mark.slow
def test_loaded_plan_checks_the_sharding(tmp_path):
    python(SAVE_FOR_TWO_DEVICES, tmp_path / "plan.json").check_returncode()
    plan = jaxckpt.Plan.load(tmp_path / "plan.json")
    with pytest.raises(ValueError, match="sharded over 2 devices"):
        memory(jax.value_and_grad(plan.apply(mlp)), WEIGHTS, X)


@pytest.mark.slow
def test_printed_maximum_in_each_layer_reaches_a_checkpoint_per_layer():
    def layer(w, x):
        hidden = jnp.tanh(x @ w[0])
        x = x + hidden @ w[1]
        jax.debug.print("largest {}", jnp.abs(hidden).max())
        return x

    def loss(layers, x, layer=layer):
        for w in layers:
            x = layer(w, x)
        return jnp.mean(x**2)

    layers = [[w * (1 + i / 10) for w in WEIGHTS] for i in range(6)]
    budget = memory(jax.value_and_grad(lambda *a: loss(*a, jax.checkpoint(layer))), layers, X)
    step = jaxckpt.value_and_grad(loss, budget=budget)
    assert memory(step, layers, X) <= budget


# Files and the cache


def test_plan_survives_json_tools_that_drop_a_zero_fraction(tmp_path):
    path, plan = tmp_path / "plan.json", jaxckpt.plan(mlp, WEIGHTS, X, budget="100%")
    plan.save(path)
    content = json.loads(
        path.read_text(), parse_float=lambda s: int(float(s)) if float(s) % 1 == 0 else float(s)
    )
    path.write_text(json.dumps(content))
    assert jaxckpt.Plan.load(path) == plan


DIE_WHILE_SAVING = """
import os, sys, jaxckpt
plan = jaxckpt.Plan.load(sys.argv[1])
os.fsync = os.replace = os.rename = lambda *args, **kwargs: os._exit(9)
plan.save(sys.argv[1])
"""


def test_killed_save_leaves_no_scratch_file_for_good(tmp_path):
    path, plan = tmp_path / "plan.json", jaxckpt.plan(mlp, WEIGHTS, X, budget="100%")
    plan.save(path)
    assert python(DIE_WHILE_SAVING, path).returncode == 9
    plan.save(path)
    assert [file.name for file in tmp_path.iterdir()] == ["plan.json"]


def test_cached_plan_cites_its_own_source(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "cache"))
    source = "import jax.numpy as jnp\ndef loss(w, x):\n    return jnp.sin(x @ w).mean()\n"
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
        loss = runpy.run_path(str(tmp_path / name))["loss"]
        actions = " ".join(jaxckpt.plan(loss, WEIGHTS[0], X, budget="min").actions)
        assert name in actions


def test_apply_keeps_its_plan_when_aux_passes_state_through(monkeypatch, tmp_path):
    def loss(weights, state, x):
        return mlp(weights, x - state["mean"]), state

    args = WEIGHTS, {"mean": jnp.ones(8)}, X
    plan = jaxckpt.plan(loss, *args, has_aux=True, budget="50%")
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path))
    assert memory(jax.value_and_grad(plan.apply(loss), has_aux=True), *args) <= plan.budget
    assert not list(tmp_path.iterdir())
