"""Derivatives of a planned gradient: those of the plain one, in the plan's share of the memory."""

import jax
import numpy as np
import optax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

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


@pytest.mark.slow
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


@pytest.mark.slow
def test_third_derivatives_and_batches_keep_stopped_gradients():
    def loss(scale, x):
        h = jnp.tanh(x @ WEIGHTS[0] * scale[0])
        return jnp.mean(h**3 * lax.stop_gradient(h) * scale[1]), (h > 0).sum()

    def third(gradient):
        return jax.jit(jax.jacfwd(jax.jacrev(lambda s, x: gradient(s, x)[0])))(jnp.ones(2), X)

    ours = jaxckpt.grad(loss, has_aux=True, budget="50%")
    assert_close(third(ours), third(jax.grad(loss, has_aux=True)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "product, inside",
    [(forward_over_reverse, False), (forward_over_reverse, True), (reverse_over_reverse, False)],
)
def test_a_second_derivative_beside_a_ref_keeps_stopped_gradients(product, inside):
    def second(grad):
        calls = jax.new_ref(0)

        def loss(weights, x):
            counter = jax.new_ref(0) if inside else calls
            counter[...] += 1
            x = x * counter[...]
            return regression([weights[0] * lax.stop_gradient(weights[0]), weights[1]], x)

        return jax.jit(product(grad(loss)))(WEIGHTS, X), calls[...]

    assert_close(second(lambda loss: jaxckpt.grad(loss, budget="50%")), second(jax.grad))


def reporting(kind, calls):
    """A regression with a side effect, which counts itself in `calls`."""

    def note(*_):
        calls.append(kind)

    def loss(weights, x):
        size = lax.stop_gradient(weights[0].sum())
        if kind == "callback":
            jax.debug.callback(note, size)
        elif kind == "io_callback":
            io_callback(note, None, size, ordered=True)
        else:
            lax.scan(lambda c, _: (c, jax.debug.callback(note, c)), size, length=1)
        return regression(weights, x)

    return loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "product, kind, applied",
    [
        (forward_over_reverse, "callback", False),
        (reverse_over_reverse, "io_callback", False),
        (forward_over_reverse, "scan", True),
    ],
)
def test_a_second_derivative_with_an_effect_is_planned_and_has_it_once(product, kind, applied):
    calls = []
    loss = reporting(kind, calls)
    gradient = jaxckpt.grad(loss, budget="30%")
    if applied:
        gradient = jax.grad(jaxckpt.plan(loss, WEIGHTS, X, budget="30%").apply(loss))
    ours, plain = (quickly(product(f), WEIGHTS, X) for f in (gradient, jax.grad(regression)))
    assert memory(ours) <= 0.35 * memory(plain)
    assert_close(ours(WEIGHTS, X), plain(WEIGHTS, X))
    jax.effects_barrier()
    assert calls == [kind]


def test_a_second_derivative_that_would_ask_the_host_again_is_refused():
    def loss(weights, x):
        return regression(weights, x * io_callback(lambda: np.float32(2), jnp.float32(0)))

    with pytest.raises(TypeError, match="would repeat a side effect"):
        jax.eval_shape(forward_over_reverse(jaxckpt.grad(loss, budget="50%")), WEIGHTS, X)


@pytest.mark.slow
def test_a_gradient_that_the_plan_was_not_made_for_keeps_its_budget():
    plan = jaxckpt.plan(regression, WEIGHTS, X, budget="30%")
    ours, plain = (
        quickly(jax.grad(f, (0, 1)), WEIGHTS, X) for f in (plan.apply(regression), regression)
    )
    assert memory(ours) <= plan.budget
    assert_close(ours(WEIGHTS, X), plain(WEIGHTS, X))


@pytest.mark.slow
def test_a_loss_scale_reaches_a_matmul_that_rounds_to_float16():
    def loss(weights, x):
        y = jnp.dot(jnp.tanh(x @ weights[0]), weights[1], precision="F16_F16_F16")
        return 1e-6 * jnp.square(y - x).mean()

    planned = jaxckpt.plan(loss, WEIGHTS, X, budget="50%").apply(loss)
    actual, expected = (
        jax.jit(jax.grad(lambda w, f=f: 2.0**28 * f(w, X)))(WEIGHTS) for f in (planned, loss)
    )
    assert jnp.abs(expected[0]).max() > 0.1
    assert_close(actual, expected, 2e-2)
