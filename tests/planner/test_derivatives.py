"""Derivatives of a planned gradient: those of the plain one, in the plan's share of the memory."""

import jax
import optax
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.planner.checks import assert_close, memory, normal, quickly

WEIGHTS = [normal(0, 16, 256), normal(1, 256, 16)]
DIRECTION = [normal(2, 16, 256), normal(3, 256, 16)]
X = 30 * normal(4, 1024, 16)


def regression(weights, x):
    return jnp.square(jnp.tanh(x @ weights[0]) @ weights[1] - x).mean()


def forward_over_reverse(gradient):
    return lambda w, x: jax.jvp(lambda w: gradient(w, x), (w,), (DIRECTION,))[1]


def reverse_over_reverse(gradient):
    return jax.grad(lambda w, x: optax.tree.vdot(gradient(w, x), DIRECTION))


@pytest.mark.parametrize(
    "product, applied",
    [(forward_over_reverse, False), (forward_over_reverse, True), (reverse_over_reverse, False)],
)
def test_a_hessian_vector_product_keeps_the_plans_share(product, applied):
    gradient = jaxckpt.grad(regression, budget="10%")
    if applied:
        gradient = jax.grad(jaxckpt.plan(regression, WEIGHTS, X, budget="10%").apply(regression))
    ours, plain = (quickly(product(f), WEIGHTS, X) for f in (gradient, jax.grad(regression)))
    assert memory(ours) <= 0.15 * memory(plain)
    assert_close(ours(WEIGHTS, X), plain(WEIGHTS, X))


def test_third_derivatives_and_batches_keep_stopped_gradients():
    def loss(scale, x):
        h = jnp.tanh(x @ WEIGHTS[0] * scale[0])
        return jnp.mean(h**3 * lax.stop_gradient(h) * scale[1]), (h > 0).sum()

    def third(gradient):
        return jax.jit(jax.jacfwd(jax.jacrev(lambda s, x: gradient(s, x)[0])))(jnp.ones(2), X)

    ours = jaxckpt.grad(loss, has_aux=True, budget="50%")
    assert_close(third(ours), third(jax.grad(loss, has_aux=True)))


@pytest.mark.parametrize("inside", [False, True])
def test_a_second_derivative_beside_a_ref_keeps_stopped_gradients(inside):
    def second(grad):
        calls = jax.new_ref(0)

        def loss(weights, x):
            counter = jax.new_ref(0) if inside else calls
            counter[...] += 1
            x = x * counter[...]
            return regression([weights[0] * lax.stop_gradient(weights[0]), weights[1]], x)

        return jax.jit(forward_over_reverse(grad(loss)))(WEIGHTS, X), calls[...]

    assert_close(second(lambda loss: jaxckpt.grad(loss, budget="min")), second(jax.grad))
