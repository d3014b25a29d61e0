"""A deferred forward function knows which gradients are needed, under any transform."""

import jax
import pytest
from jax import numpy as jnp
from numpy.testing import assert_allclose

import jaxckpt
from tests.custom_vjp.test_transforms import WRAPS, X, assert_two_orders


def make(seen):
    """`exp(x * w)`, whose forward function works out the slopes that are needed, and no others."""

    @jaxckpt.custom_vjp.deferred
    def f(ctx, x, w):
        y, others = jnp.exp(x * w), {"x": w, "w": x}
        ctx.save(**{name: y * other for name, other in others.items() if ctx.needs_grad[name]})
        seen.append("".join(vars(ctx.saved)))
        return y

    f.backward(lambda ctx, g: {name: g * slope for name, slope in vars(ctx.saved).items()})
    return f


@pytest.mark.parametrize(("argnums", "needs"), [(0, "x"), (1, "w"), ((0, 1), "xw")])
def test_needs_grad_is_exact_inside_a_jit(argnums, needs):
    seen = []
    f = jax.jit(make(seen))
    f(1.0, 2.0)
    assert seen == [""]
    found = jax.grad(f, argnums)(1.0, 2.0)
    assert set(seen) == {"", needs}
    assert_allclose(found, jax.grad(lambda x, w: jnp.exp(x * w), argnums)(1.0, 2.0), rtol=1e-6)


@pytest.mark.parametrize("wrap", WRAPS)
def test_two_orders_under_each_transform(wrap):
    assert_two_orders(make([]), WRAPS[wrap])


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("wrap", ["eager", "jit"])
def test_an_outer_derivative_by_another_argument(wrap, outer):
    def mixed(f):
        return outer(jax.value_and_grad(lambda x, w: jnp.sin(WRAPS[wrap](f)(x, w))), 1)(0.5, 0.7)

    assert_allclose(mixed(make([])), mixed(lambda x, w: jnp.exp(x * w)), rtol=1e-5)


def test_the_rule_defines_every_order_by_every_argument():
    f = jaxckpt.custom_vjp.deferred(lambda ctx, x, w: {"y": jnp.round(x + w), "label": "sum"})
    f.backward(lambda ctx, g: (g["y"], g["y"]))
    assert jax.jit(lambda x: f(x, x)["y"] * len(f(x, x)["label"]))(0.9) == 6
    assert jax.grad(jax.grad(lambda x, w: f(x, w)["y"] ** 3), 1)(0.9, 0.9) == 12


def test_a_traced_array_in_a_closure_is_refused():
    def loss(x):
        return jaxckpt.custom_vjp.deferred(lambda ctx, y: x * y)(x).sum()

    with pytest.raises(TypeError, match="Pass that array as an argument"):
        jax.grad(loss)(X)
