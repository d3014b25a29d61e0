"""jaxckpt.nnx.value_and_grad gives what nnx.value_and_grad does, within the budget."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt.nnx import value_and_grad
from tests.checkpoint.compare import assert_same

X = jnp.linspace(-1, 1, 12).reshape(3, 4)
ROOMY = functools.partial(value_and_grad, budget="1GiB")


class Model(nnx.Module):
    def __init__(self, width=4, depth=2):
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(depth)])
        self.layers[-1].kernel = self.layers[0].kernel
        self.layers[-1].bias[...] = self.layers[0].bias.get_value()  # One array, two parameters.
        self.norm = nnx.BatchNorm(width, epsilon=0.1, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = nnx.gelu(layer(x))
        self.size = nnx.Intermediate((x**2).mean())
        return self.drop(self.norm(x))


def loss(model, x, power=3):
    return (model(x) ** power).sum()


def contents(tree):
    return jax.tree.structure(tree), jax.tree.leaves(tree)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda grad, model: nnx.jit(grad(loss))(model, X),
        lambda grad, model: grad(loss, argnums=(1, 0))(x=X, model=model, power=2),
        lambda grad, m: grad(loss, argnums=nnx.DiffState(0, nnx.PathContains("bias")))(m, X),
        lambda grad, m: grad(lambda d: (loss(d["m"], d["x"]), X), has_aux=True)({"m": m, "x": X}),
    ],
    ids=["jit", "keywords", "filter", "dict and aux"],
)
def test_same_as_nnx(call):
    def run(grad):
        model = Model()
        return contents(call(grad, model)), contents(nnx.state(model))

    assert_same(run(ROOMY), run(nnx.value_and_grad))


@pytest.mark.slow
def test_the_budget_is_kept_and_the_step_is_the_same():
    graph, state = nnx.split(Model(width=32, depth=6))
    x = jnp.linspace(-1, 1, 512 * 32).reshape(512, 32)

    def compiled(grad):
        def step(state, x):
            model = nnx.merge(graph, state)
            return grad(lambda model, x: loss(model, x) / x.size)(model, x), nnx.state(model)

        return jax.jit(step).lower(state, x).compile()

    plain = compiled(nnx.value_and_grad)
    budget = working_memory(plain) * 6 // 10
    planned = compiled(functools.partial(value_and_grad, budget=budget))
    assert working_memory(planned) <= budget
    assert_same(contents(planned(state, x)), contents(plain(state, x)))


@pytest.mark.slow
def test_a_budget_that_cannot_be_kept_leaves_the_model_as_it_was():
    model = Model()
    with pytest.raises(jaxckpt.BudgetError):
        value_and_grad(loss, budget=1)(model, X)
    assert_same(contents(nnx.state(model)), contents(nnx.state(Model())))


def test_the_plain_function_updates_a_module_that_it_does_not_differentiate():
    model, expected = Model(), Model()
    jaxckpt.grad(loss, 1, budget="1GiB")(model, X)
    expected(X)
    assert_same(contents(nnx.state(model)), contents(nnx.state(expected)))


@pytest.mark.parametrize(
    ("argnums", "error", "message"),
    [
        (2, TypeError, "more positional arguments"),
        ((0, -2), ValueError, "twice"),
        (0.5, TypeError, "integers"),
    ],
)
def test_bad_argnums(argnums, error, message):
    with pytest.raises(error, match=message):
        ROOMY(loss, argnums=argnums)(Model(), X)
