"""`value_and_grad`, `grad` and `Plan.apply` as drop-in replacements."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import numpy as jnp
from jax.experimental import io_callback

import jaxckpt
from jaxckpt._base.quirks import quirks_of
from tests.planner.checks import assert_close, compiled_step, memory, normal

WEIGHTS = [normal(i, 16, 16) for i in range(4)]
X = 20 * normal(9, 512, 16)


def network(weights, x, act=jnp.tanh):
    for w in weights:
        x = act(x @ w)
    return x


def loss(weights, x):
    return jnp.square(network(weights, x)).mean()


def normalized(weights, x):
    """Batch statistics, so that the plan recomputes and does not slice."""
    return jnp.sin(network(weights, x, lambda h: jnp.tanh(h - h.mean(0)) * h)).mean()


@pytest.mark.slow
def test_it_plans_once_for_each_shape_eagerly_and_under_jit(compiles):
    gradient = jaxckpt.value_and_grad(lambda w, x: 3 * loss(w, x), budget="50%")
    expected = jax.value_and_grad(lambda w, x: 3 * loss(w, x))
    assert_close(gradient(WEIGHTS, X), expected(WEIGHTS, X))
    first = len(compiles)
    assert_close(gradient(WEIGHTS, X + 1), expected(WEIGHTS, X + 1))

    def train(gradient):
        optimizer = optax.sgd(0.1, momentum=0.9)

        @jax.jit
        def step(weights, state, x):
            updates, state = optimizer.update(gradient(weights, x)[1], state)
            return optax.apply_updates(weights, updates), state

        return step(*step(WEIGHTS, optimizer.init(WEIGHTS), X), X)

    assert_close(train(gradient), train(expected))
    assert len(compiles) == first > 1
    gradient(WEIGHTS, X[:256])
    assert len(compiles) > first


def test_value_and_grad_keeps_the_budget_under_jit():
    plan = jaxckpt.plan(normalized, WEIGHTS, X, budget="75%")
    step = jax.jit(jaxckpt.value_and_grad(normalized, budget="75%")).lower(WEIGHTS, X).compile()
    assert memory(step) == plan.memory <= 0.75 * plan.baseline_memory


@pytest.mark.slow
def test_argnums_aux_and_python_arguments():
    @dataclasses.dataclass
    class Options:
        act: str
        scale: float

    def function(x, weights, bias, options, log, *, train, mask=None):
        out = network(weights, x, getattr(jnp, options.act)) + bias
        log["calls"] += 1
        log["peak"] = out.max()
        value = (out * mask).mean() * (options.scale if train is True else 0)
        return value, {"out": out, "name": "net", "none": None, "count": (out > 0).sum()}

    def call(transform, **options):
        log = {"calls": 0}
        gradient = transform(function, (1, 2), has_aux=True, **options)
        return *gradient(
            X, WEIGHTS, 0.5, Options("sin", 2.0), log, train=True, mask=np.arange(16) % 2
        ), log

    gradients, aux, log = call(jaxckpt.grad, budget="60%")
    weights, bias = jax.grad(lambda w, b: ((network(w, X, jnp.sin) + b)[:, 1::2]).mean(), (0, 1))(
        WEIGHTS, 0.5
    )
    assert_close(gradients, (weights, bias))
    out = network(WEIGHTS, X, jnp.sin) + 0.5
    assert list(aux) == ["out", "name", "none", "count"] and aux["name"] == "net"
    assert_close((aux["out"], aux["count"], log["peak"]), (out, (out > 0).sum(), out.max()))
    assert log["calls"] == 1


@pytest.mark.slow
def test_a_plan_with_aux_and_keywords_has_the_compilers_figure():
    def function(weights, batch, *, scale):
        out = network(weights, batch["x"][:, :16])
        return scale * jnp.square(out).mean(), {"z": out.sum(1), "a": out.max()}

    batch = {"x": np.asarray(X)}
    plan = jaxckpt.plan(
        function, WEIGHTS, batch, kwargs={"scale": X[0, 0]}, has_aux=True, budget="50%"
    )
    step = jax.value_and_grad(plan.apply(function), has_aux=True)
    assert memory(jax.jit(step).lower(WEIGHTS, batch, scale=X[0, 0]).compile()) == plan.memory
    # NumPy does the slicing here, and the scale is a literal: the same function, traced otherwise.
    expected = jax.value_and_grad(function, has_aux=True)(WEIGHTS, batch, scale=2.0)
    with pytest.warns(UserWarning, match="traces differently"):
        assert_close(step(WEIGHTS, batch, scale=2.0), expected)


def test_closures_and_rules_are_never_stale():
    def scaled(factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (identity(x), None), lambda _, g: (g * factor,))
        return identity

    state = {}
    gradient = jaxckpt.grad(
        lambda w: loss(w, state["x"]) + scaled(state["k"])(w[0]).sum(), budget="60%"
    )
    for state["x"], state["k"] in ((X, 2.0), (-X[::-1], 2.0), (X, 3.0)):
        expected = jax.grad(loss)(WEIGHTS, state["x"])
        assert_close(gradient(WEIGHTS), [expected[0] + state["k"], *expected[1:]])


@pytest.mark.slow
@pytest.mark.parametrize("function", [loss, normalized])
def test_a_planned_loss_composes(function):
    planned = jaxckpt.plan(function, WEIGHTS, X, budget="75%").apply(function)
    assert_close(planned(WEIGHTS, X), function(WEIGHTS, X))

    def uses(f):
        scaled = jax.grad(lambda w: jnp.exp(5 * f(w, X)))(WEIGHTS)
        mapped = jax.vmap(jax.grad(f), (None, 0))(WEIGHTS, jnp.stack([X, X / 2]))
        return scaled, mapped

    assert_close(jax.jit(lambda: uses(planned))(), jax.jit(lambda: uses(function))())


@pytest.mark.slow
def test_second_derivatives_keep_custom_rules_and_stopped_gradients():
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0]))

    def function(weights, x):
        out = network(weights[:2], x)
        return (jnp.square(rounded(4 * out)) * jax.lax.stop_gradient(out)).mean()

    def second(gradient):
        size = jax.grad(lambda w, x: optax.tree.norm(gradient(w, x)), (0, 1))
        return jax.jit(lambda w, x: (size(w, x), jax.jvp(gradient, (w, x), (w, x))))(WEIGHTS[:2], X)

    expected = second(jax.grad(function))
    assert_close(second(jaxckpt.grad(function, budget="60%")), expected)
    plan = jaxckpt.plan(function, WEIGHTS[:2], X, budget="60%")
    assert_close(second(jax.grad(plan.apply(function))), expected)


def test_a_nonlinear_rule_sees_the_true_cotangent():
    clip = jax.custom_vjp(lambda x: x)
    clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-4, 1e-4),))

    def function(weights, x):
        return jnp.square(clip(network(weights, x))).mean()

    planned = jaxckpt.plan(function, WEIGHTS, X, budget="min").apply(function)
    actual, expected = (
        jax.grad(lambda w, f=f: 100 * f(w, X))(WEIGHTS) for f in (planned, function)
    )
    assert_close(actual, expected)


@pytest.mark.slow
def test_a_loss_scale_from_outside_still_protects_float16():
    def function(weights, x):
        half = [w.astype(jnp.float16) for w in weights]
        return 1e-6 * network(half, x.astype(jnp.float16)).astype(jnp.float32).mean()

    planned = jaxckpt.plan(function, WEIGHTS, X, budget="min").apply(function)
    actual, expected = (
        jax.grad(lambda w, f=f: 2.0**24 * f(w, X))(WEIGHTS) for f in (planned, function)
    )
    assert jnp.abs(expected[0]).max() > 0
    assert_close(actual, expected, 1e-2)


def test_gradients_that_were_not_planned_are_right():
    planned = jaxckpt.plan(loss, WEIGHTS, X, budget="75%").apply(loss)
    assert_close(jax.grad(planned, (0, 1))(WEIGHTS, X), jax.grad(loss, (0, 1))(WEIGHTS, X))


@pytest.mark.slow
def test_effects_happen_once():
    seen, counter = [], jax.new_ref(0)

    def draw():
        seen.append("draw")
        return np.float32(len(seen))

    def function(weights, x):
        x = network(weights[:2], x, lambda h: jnp.tanh(h - h.mean(0)) * h)
        jax.debug.callback(lambda top: seen.append("top"), x.max())
        counter[...] += 1
        noise = io_callback(draw, jax.ShapeDtypeStruct((), jnp.float32))
        return normalized(weights, x * jnp.sign(noise))

    expected = jax.jit(jax.value_and_grad(function))(WEIGHTS, X)
    assert_close(jaxckpt.value_and_grad(function, budget="min")(WEIGHTS, X), expected)
    planned = jaxckpt.plan(function, WEIGHTS, X, budget="min").apply(function)
    assert_close(jax.jit(jax.value_and_grad(planned))(WEIGHTS, X), expected)
    jax.effects_barrier()
    assert sorted(seen) == ["draw"] * 3 + ["top"] * 3 and counter[...] == 3


def test_the_users_own_checkpoints_do_not_hold_the_planner_back():
    def function(weights, x):
        return jnp.square(jaxckpt.checkpoint(network)(weights, x)).mean()

    plan = jaxckpt.plan(function, WEIGHTS, X, budget="25%")
    step = compiled_step(plan.apply(function), WEIGHTS, X)
    assert plan.extra_flops == 0
    assert_close(step(WEIGHTS, X), jax.value_and_grad(loss)(WEIGHTS, X))


def test_an_nnx_module_that_updates_itself_is_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.w, self.mean = nnx.Param(jnp.ones(3)), nnx.BatchStat(jnp.zeros(3))

    def function(model, x):
        model.mean[...] = x
        return (model.w * x).sum()

    with pytest.raises(TypeError, match=r"args\[0\].*jaxckpt.nnx.value_and_grad"):
        jaxckpt.grad(function, budget="1MB")(Counter(), jnp.ones(3))


def test_a_loss_is_not_taken_for_its_checkpointed_twin():
    def deep(weights, x, wrap=lambda f: f):
        for _ in range(3):
            x = wrap(network)(weights, x)
        return x.sum()

    def twin(weights, x):
        return deep(weights, x, jaxckpt.checkpoint)

    budget = memory(compiled_step(twin, WEIGHTS, X))
    assert jaxckpt.plan(twin, WEIGHTS, X, budget=budget).baseline_memory == budget
    plan = jaxckpt.plan(deep, WEIGHTS, X, budget=budget)
    assert plan.baseline_memory == memory(compiled_step(deep, WEIGHTS, X)) > budget
    assert memory(compiled_step(plan.apply(deep), WEIGHTS, X)) <= budget


def test_a_cotangent_is_transposed_apart_from_its_arithmetic_only_if_it_is_stored_anyway():
    def barriers(function, *weights):
        plan = jaxckpt.plan(function, weights, x, budget="50%")
        gradient = jax.grad(plan.apply(function))
        assert_close(gradient(weights, x), jax.grad(function)(weights, x))
        text = jax.jit(gradient).lower(weights, x).as_text()
        return len(re.findall(r"optimization_barrier %\w+ : tensor<\d+x96xf32>\n", text))

    x, first, second = normal(0, 512, 8), normal(1, 8, 8), normal(2, 8, 96)
    assert barriers(lambda w, x: jnp.tanh(x @ w[0]).mean(), second) == 0
    quirks = quirks_of()
    found = barriers(lambda w, x: jnp.tanh(jnp.sin(x @ w[0]) @ w[1]).mean(), first, second)
    assert bool(found) == (quirks.slow_fused_transposes and quirks.barriers_hold)


@pytest.mark.parametrize("options", [{}, {"budget": "1GiB"}])
def test_integer_inputs_and_holomorphic_losses(options):
    def loss(p, scale, z):
        return jnp.sin(p["w"] * z).sum() * p["n"] * scale, p["n"] + 1

    def both(*args, **flags):
        ours = jaxckpt.value_and_grad(fun=loss, argnums=(0, 2), has_aux=True, **flags, **options)
        found, expected = ours(*args), jax.value_and_grad(loss, (0, 2), True, **flags)(*args)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert (jnp.shape(a), jnp.result_type(a)) == (jnp.shape(b), jnp.result_type(b))
            if jnp.result_type(a) != jax.dtypes.float0:
                np.testing.assert_allclose(a, b, rtol=1e-5)

    both({"w": jnp.arange(3.0), "n": jnp.int32(2)}, 0.5, 2.0, allow_int=True)
    both({"w": jnp.arange(3.0) * 1j, "n": 1 + 2j}, 0.5, 0.3 - 1j, holomorphic=True)
    with pytest.raises(TypeError, match="complex"):
        jaxckpt.grad(jnp.sin, holomorphic=True, **options)(1.0)


def test_a_ref_that_both_the_loss_and_a_backward_rule_write():
    log = jax.new_ref(jnp.zeros(2))

    def backward(_, cotangent):
        log[1] = log[0] + cotangent.sum()
        return (cotangent,)

    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), backward)

    def loss(w, x):
        log[0] += 1
        return jnp.tanh(jax.checkpoint(lambda x: watched(x @ w))(x) @ w.T).mean()

    def observed(gradient):
        log[...] = jnp.zeros(2)
        return jax.jit(gradient)(normal(0, 4, 32), normal(1, 64, 4)), log[...]

    assert_close(observed(jaxckpt.grad(loss, budget="min")), observed(jax.grad(loss)))
