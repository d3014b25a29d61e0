"""What holds for every layer: dtypes, finite differences, and JAX's and our transforms."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.layers.cases import CASES
from tests.layers.checks import assert_close, value_and_vjp

each_layer = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.mark.slow
@each_layer
def test_finite_differences_to_second_order(case):
    assert jaxckpt.gradcheck(jax.jit(case.layer), case.x, case.params, order=2)


@each_layer
def test_forward_mode_agrees_with_reverse_mode_at_two_orders(case):
    def loss(x):
        return jnp.sin(case.layer(x, case.params)).sum()

    @jax.jit
    def products(x, direction):
        gradient, pull_back = jax.vjp(jax.grad(loss), x)
        forward = [jax.jvp(f, (x,), (direction,))[1] for f in (loss, jax.grad(loss))]
        return forward, [(gradient * direction).sum(), *pull_back(direction)]

    assert_close(*products(case.x, case.x[::-1]), 1e-3)


@each_layer
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 4e-2), (jnp.float16, 5e-3)])
def test_half_precision(case, dtype, tolerance):
    args = jax.tree.map(lambda x: x.astype(dtype), (case.x, case.params))
    out, grads = value_and_vjp(case.layer, *args)
    assert {g.dtype for g in jax.tree.leaves(grads)} == {jnp.dtype(dtype)}
    assert out.dtype == (jnp.float32 if case.is_loss else dtype)
    expected = value_and_vjp(case.layer, *jax.tree.map(lambda x: x.astype(np.float32), args))
    assert_close((out, grads), expected, tolerance)


def loss_of(case):
    return lambda params, x: jnp.sin(case.layer(jnp.tanh(x), params)).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense_block", "rips"])
def test_a_budget_on_a_layer_that_cannot_be_sliced(name):
    loss, args = loss_of(CASES[name]), (CASES[name].params, CASES[name].x)
    planned = jax.jit(jaxckpt.value_and_grad(loss, budget="min"))
    assert_close(planned(*args), jax.jit(jax.value_and_grad(loss))(*args), 1e-4)


@each_layer
def test_vmap_scan_and_checkpoint(case):
    xs, loss = np.stack([case.x, case.x[::-1] / 2]), loss_of(case)

    def nested(params, xs):
        mapped = jax.vmap(jaxckpt.checkpoint(loss), (None, 0))
        return lax.map(lambda x: mapped(params, x), jnp.stack([xs, xs])).sum() / 2

    plain = jax.jit(jax.value_and_grad(loss))
    singles = [plain(case.params, x) for x in xs]
    found = jax.jit(jax.value_and_grad(nested))(case.params, xs)
    assert_close(found, jax.tree.map(np.add, *singles), 1e-4)
