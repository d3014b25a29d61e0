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
    assert steps.total(step.lower(model, optimizer, X).compile()) == step.plan(model, optimizer, X).memory
