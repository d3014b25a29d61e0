import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from tests.step import steps
from tests.step.steps import assert_same, kinds

X = np.random.default_rng(0).standard_normal((8, 16), np.float32)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.LoRALinear(16, 32, lora_rank=4, use_bias=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.last = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(self.first(x))))


def trained(jit, value_and_grad, wrt, **options):
    model = Model()
    optimizer = nnx.Optimizer(model, optax.adamw(1e-2, eps=1e-3), wrt=wrt)

    @jit(**options)
    def step(model, optimizer, x):
        loss = value_and_grad(lambda model: (model(x) ** 2).mean(), argnums=nnx.DiffState(0, wrt))
        value, grads = loss(model)
        optimizer.update(model, grads)
        return value, model

    for _ in range(3):
        value, returned = step(model, optimizer, X)
    assert returned is model
    return model, (value, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))), step, optimizer


@pytest.mark.slow
@pytest.mark.parametrize(("wrt", "donated"), [(nnx.Param, (0, 1)), (nnx.LoRAParam, ())])
def test_modules_and_optimizers_change_as_under_nnx_jit(wrt, donated):
    _, expected, *_ = trained(nnx.jit, nnx.value_and_grad, wrt)
    options = {"memory": "1GiB", "offload": True, "donate_argnums": donated}
    model, found, step, optimizer = trained(
        jaxckpt.nnx.jit, jaxckpt.nnx.value_and_grad, wrt, **options
    )
    assert_same(found, expected)
    assert kinds(model.first.kernel) == {"pinned_host"}
    places = step.plan(model, optimizer, X).in_shardings[0]
    assert jax.tree.structure(places) == jax.tree.structure(nnx.state(model))
    assert (
        steps.total(step.lower(model, optimizer, X).compile())
        == step.plan(model, optimizer, X).memory
    )


def linear():
    return nnx.Linear(16, 16, rngs=nnx.Rngs(0))


def tied(jit):
    def init():
        model = nnx.Sequential(linear(), linear())
        model.layers[1].kernel = model.layers[0].kernel
        return model

    first, second = jit(init)().layers
    return first.kernel is second.kernel


def replaced(jit):
    model = linear()
    old = model.bias
    jit(lambda model: setattr(model, "bias", nnx.Param(model.bias[...] + 1)))(model)
    return old[...], model.bias[...], model.bias is old


def attributes(jit):
    @dataclasses.dataclass
    class Config:
        scale: int = 2

    def step(model, x):
        model.eval()
        model.seen = nnx.Intermediate(x.sum())
        return model.config.scale * model(x)

    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    model.config, model.sizes = Config(), [1, 2]
    return jit(step)(model, X), model.deterministic, model.seen[...]


def cached(jit):
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    step = nnx.cached_partial(jit(lambda norm, x: norm(x)), norm)
    return [step(X * i) for i in range(4)], norm.mean[...]


def tree_mode(jit):
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    step = jit(lambda norm, x, flag: norm(x) * flag, graph=False, static_argnames="flag")
    return [step(norm, X, flag=2) for _ in range(3)], norm.mean[...]


def compiled(jit):
    norm, step = nnx.BatchNorm(16, rngs=nnx.Rngs(0)), jit(lambda norm, x: norm(x))
    shape = step.eval_shape(norm, X).shape
    return step.trace(norm, X).lower().compile()(norm, X), norm.mean[...], norm.scale[...], shape


def sharded(jit):
    norm, here = nnx.BatchNorm(16, rngs=nnx.Rngs(0)), jax.numpy.ones(1).sharding
    places = nnx.StateSharding({nnx.Param: here, ...: here})
    return jit(lambda norm, x: norm(x), in_shardings=(places, None))(norm, X), norm.mean[...]


def differentiated(jit):
    return nnx.grad(jit(lambda model: model(X).sum()))(linear())


@pytest.mark.parametrize(
    "habit", [tied, replaced, attributes, cached, tree_mode, compiled, sharded, differentiated]
)
def test_it_does_what_nnx_jit_does(habit):
    found, expected = (jax.tree.leaves(habit(jit)) for jit in (jaxckpt.nnx.jit, nnx.jit))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_state_that_is_only_read_is_not_copied():
    model, step = linear(), jaxckpt.nnx.jit(lambda model, x: model(x).sum())
    kernel = model.kernel.get_raw_value()
    step(model, X)
    assert model.kernel.get_raw_value() is kernel
    assert step.lower(model, X).compile().memory_analysis().output_size_in_bytes < kernel.nbytes


def test_in_tree_mode_frozen_weights_stay_where_they_were_moved():
    model = linear()
    gradient = nnx.grad(lambda model: (model(X) ** 2).sum(), graph=False)
    jaxckpt.nnx.jit(gradient, graph=False, offload=True)(model)
    assert kinds(model.kernel) == {"pinned_host"}


def test_plain_jit_refuses_an_update_that_it_would_lose():
    def train(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(x).sum())(model))

    def stacked(models, x):
        return nnx.scan(lambda x, model: model(x), out_axes=nnx.Carry)(x, models)

    model = linear()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"model\.bias in place.*jaxckpt\.nnx\.jit"):
        jaxckpt.jit(train)(model, optimizer, X)
    # Nothing is lost if the module is returned, or only passes through Flax's transforms.
    jaxckpt.jit(lambda *args: train(*args) or args[0]).plan(model, optimizer, X)
    jaxckpt.jit(nnx.jit(nnx.remat(lambda model, x: model(x)))).plan(model, X)
    jaxckpt.jit(stacked).plan(nnx.vmap(linear, in_axes=(), axis_size=2)(), X)


def test_a_plan_names_the_modules_of_a_stock_gradient():
    model = nnx.Sequential(linear(), nnx.tanh, linear())
    step = jaxckpt.nnx.jit(nnx.grad(lambda model, x: (model(x) ** 2).sum()))
    scopes = str(step.trace(model, X).traced.jaxpr.pretty_print(name_stack=True))
    assert "layers/2" in scopes
