"""`jaxckpt.equinox.filter_jit` against `equinox.filter_jit`."""

import equinox as eqx
import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from tests.step.steps import assert_same, kinds, total

X = np.random.default_rng(0).standard_normal((512, 4), np.float32)
KEY = jax.random.key(0, impl="unsafe_rbg")


def train(model, x, *, rate=0.5):
    grads = eqx.filter_grad(lambda model: (jax.vmap(model)(x) ** 2).mean())(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -rate * g, grads)), "done"


def mlp():
    return eqx.nn.MLP(4, 4, 64, 1, key=KEY)


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


@pytest.mark.slow
def test_a_step_in_half_the_memory():
    step, model = jaxckpt.equinox.filter_jit(train, memory="50%"), mlp()
    plan = step.plan(eqx.filter_eval_shape(mlp), X, rate=0.1)
    assert plan.memory <= plan.baseline_memory / 2
    expected = arrays(eqx.filter_jit(train)(model, X, rate=0.1))
    compiled = step.lower(model, X, rate=0.1).compile()
    assert total(compiled) == plan.memory
    for found, word in step(model, x=X, rate=0.1), compiled(model, X, rate=0.1):
        assert word == "done" and found.activation is model.activation
        assert_same(arrays(found), expected[0])


def test_state_on_the_host_comes_back_there():
    step, model = jaxckpt.equinox.filter_jit(train, offload=True), mlp()
    assert step.plan(model, X).in_shardings[0].layers[0].weight.memory_kind == "pinned_host"
    assert kinds(step(model, X)[0].layers[0].weight) == {"pinned_host"}


@pytest.mark.parametrize("donate", ["all", "all-except-first", "none"])
def test_donation(donate):
    def deleted(jit):
        x, y, z = jnp.ones(2), jnp.ones(2), jnp.ones(2)
        jit(lambda x, y, *, z: (x + 1, y + 1, z + 1), donate=donate)(x, y, z=z)
        return [each.is_deleted() for each in (x, y, z)]

    assert deleted(jaxckpt.equinox.filter_jit) == deleted(eqx.filter_jit)


def test_modules_and_methods_are_traced_with_their_weights():
    class Scale(eqx.Module):
        by: jax.Array

        @jaxckpt.equinox.filter_jit
        def __call__(self, x, power):
            return self.by * x**power

    assert Scale(jnp.float32(2))(3.0, 2) == 18
    assert Scale(jnp.float32(3))(3.0, 1) == 9
    wrapped = jaxckpt.equinox.filter_jit(Scale(jnp.float32(2)))
    assert jax.tree.leaves(eqx.filter_grad(lambda f: f(3.0, 2))(wrapped)) == [9]


def test_wrapping_a_function_again_traces_nothing():
    traces = []

    def double(x):
        traces.append(1)
        return 2 * x

    assert [jaxckpt.equinox.filter_jit(double)(jnp.int32(i)) for i in (1, 2)] == [2, 4]
    assert len(traces) == 1


def test_errors():
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        jaxckpt.equinox.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))(jnp.int32(-1))
    with pytest.raises(ValueError, match="holds a set"):
        jaxckpt.equinox.filter_jit(len)({1})
    with pytest.raises(ValueError, match="donate='some'"):
        jaxckpt.equinox.filter_jit(train, donate="some")
    with pytest.raises(ValueError, match="takes no static_argnums"):
        jaxckpt.equinox.filter_jit(train, static_argnums=0)
