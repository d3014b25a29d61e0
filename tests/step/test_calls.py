"""`jax.jit`'s options, where state lives, and saved plans."""

import functools

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.driver import planning
from jaxckpt._step.driver.search import StepSearch
from tests.step import steps
from tests.step.steps import DONATE, OPTIMIZERS

ADAMW = OPTIMIZERS["adamw"]


def scaled(w, x, power, *, times=1):
    return w - jaxckpt.grad(lambda w: ((x @ w) ** power).sum())(w) * times


def test_static_and_keyword_arguments():
    w, x = np.ones((4, 4), np.float32), np.ones((2, 4), np.float32)
    step = jaxckpt.jit(scaled, static_argnums=2, donate_argnames="w")
    for args, kwargs in [((w, x, 2), {}), ((w, x), {"power": 3, "times": 0.5})]:
        steps.assert_same(step(*args, **kwargs), scaled(*args, **kwargs))
    assert len(step.plan(w, x, 2).in_shardings) == 2
    assert set(step.plan(w, x, power=3, times=0.5).keyword_shardings) == {"times"}
    step(donated := jnp.asarray(w), x, 2)
    assert donated.is_deleted()
    assert step.eval_shape(w, x, 2).shape == (4, 4)


def test_a_change_in_jax_s_options_is_traced_again():
    step = jaxckpt.jit(lambda x: x + jnp.arange(2.0))
    assert step(np.float32(0)).dtype == np.float32
    with jax.enable_x64(True):
        assert step(np.float32(0)).dtype == np.float64


@pytest.mark.slow
def test_effects_happen_once_and_in_order():
    seen, ref = [], jax.new_ref(0.0)

    def loss(params, batch):
        jax.debug.callback(lambda: seen.append("loss"), ordered=True)
        return steps.loss(params, batch)

    def function(params, batch, ref):
        value, grads = jaxckpt.value_and_grad(loss)(params, batch)
        jax.debug.callback(lambda: seen.append("update"), ordered=True)
        ref[...] += value
        return jax.tree.map(jnp.subtract, params, grads)

    params, batch = steps.decoder(scanned=True)
    jaxckpt.jit(function, memory="1GiB", offload=True)(params, batch, ref)
    jax.effects_barrier()
    assert seen == ["loss", "update"]
    steps.assert_same(ref[...], jax.jit(steps.loss)(params, batch))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxckpt.jit(scaled, memory="lots"), ValueError, "memory='lots' can't be read"),
        (lambda: jaxckpt.jit(scaled, host_memory="5%"), ValueError, "host_memory='5%'"),
        (lambda: jaxckpt.jit(scaled, offload="yes"), ValueError, "offload='yes'"),
        (lambda: jaxckpt.jit(scaled, budget=1), TypeError, "no option 'budget'"),
        (lambda: jaxckpt.jit("1GiB"), TypeError, "must be a function"),
        (lambda: jaxckpt.jit(scaled, plan="a.json"), TypeError, "plan is a str"),
        (lambda: jaxckpt.jit(scaled)(1.0, {"a": "b"}, 2), TypeError, r"x\['a'\] is a str"),
        (lambda: jaxckpt.jit(scaled, static_argnums=2)(1, 1, []), ValueError, "argument power"),
        (lambda: jaxckpt.jit(scaled, tune=-1), ValueError, "tune=-1"),
        (lambda: jaxckpt.jit(scaled, skip_masked=0), TypeError, "skip_masked=0"),
        (lambda: jaxckpt.jit(lambda p: p["a"] or 1)({"a": 1}), TypeError, r"argument p\['a'\]"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_state_is_created_saved_and_restored_where_it_lives(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    like, batch = steps.decoder(scanned=True)

    def init(key):
        params = jax.tree.map(lambda x: jax.random.normal(key, x.shape) / 4, like)
        return params, ADAMW.init(params)

    key, function = jax.random.key(0), steps.training(ADAMW)
    shapes = jax.eval_shape(init, key)
    step = jaxckpt.jit(function, memory="1GiB", offload=True, **DONATE)
    plan = step.plan(*shapes, batch)
    places = plan.in_shardings[:2]
    state = jaxckpt.jit(init, offload=True, out_shardings=places)(key)
    assert steps.kinds(state[0]) == {"pinned_host"}
    expected = steps.run(jax.jit(function), (*jax.jit(init)(key), batch), 2)

    *state, _ = step(*state, batch)
    wanted = jax.tree.map(lambda x, place: x.update(sharding=place), shapes, places)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", tuple(state))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", wanted)
    assert steps.kinds(restored[0]) == {"pinned_host"}
    steps.assert_same(step(*restored, batch), expected)
    for part in ("What lives where", "residuals", "Timeline", "backward: loop of 3 at steps.py"):
        assert part in str(plan)
        assert part in plan._repr_html_()


@pytest.mark.slow
def test_plans_are_saved_loaded_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "cache"))
    sgd = OPTIMIZERS["sgd"]
    args = steps.arguments(sgd, *steps.decoder(scanned=True, layers=2))
    function = steps.training(sgd)
    make = functools.partial(jaxckpt.jit, function, memory="2MiB", offload=True, **DONATE)
    plan = make().plan(*args)
    plan.save(tmp_path / "plan.json")
    loaded = jaxckpt.Plan.load(tmp_path / "plan.json")
    assert (loaded, str(loaded)) == (plan, str(plan))
    with pytest.raises(ValueError, match="no devices yet"):
        _ = loaded.in_shardings

    planning.forget()
    with monkeypatch.context() as patch:
        patch.delattr(StepSearch, "within")
        assert make().plan(*args) == plan
        step = loaded.apply(function)
        assert step.plan(*args).in_shardings == plan.in_shardings
        steps.assert_same(step(*args), jax.jit(function)(*args))
        with pytest.raises(ValueError, match="doesn't match the step"):
            step(*args[:2], tuple(x[:2] for x in args[2]))

    other = steps.training(sgd, jaxckpt.value_and_grad(lambda *xs: jnp.sin(steps.loss(*xs))))
    with pytest.warns(UserWarning, match="does not carry over"):
        assert loaded.apply(other).plan(*args) != plan
