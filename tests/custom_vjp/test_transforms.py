"""A layer's rule holds under every transform, and at every order."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from numpy.testing import assert_allclose

import jaxckpt
from jaxckpt._base.costs import flops

X = jnp.array([0.3, 1.4, -0.7])


@jaxckpt.custom_vjp
def straight(ctx, x):
    return jnp.round(x)


@straight.backward
def _(ctx, grad):
    return grad


def make(save, with_jvp):
    """`exp(x * w)`, whose rule reads an input, the output, an intermediate or a closure."""

    @jaxckpt.custom_vjp
    def f(ctx, x, w, k=1.0):
        z = x * w
        y = jnp.exp(z)
        choices = {"input": x, "output": y, "intermediate": z, "closure": lambda: jnp.exp(z)}
        ctx.save(x=x, w=w, value=jax.vjp(jnp.exp, z)[1] if save == "vjp" else choices[save])
        return y

    def slope(s):
        return {
            "input": lambda: jnp.exp(s.x * s.w),
            "output": lambda: s.value,
            "intermediate": lambda: jnp.exp(s.value),
            "closure": s.value,
            "vjp": lambda: s.value(jnp.ones_like(s.x))[0],
        }[save]()

    @f.backward
    def _(ctx, g):
        s = ctx.saved
        return g * slope(s) * s.w, g * slope(s) * s.x

    if with_jvp:
        f.jvp(lambda c, t: slope(c.saved) * (t["x"] * c.saved.w + c.saved.x * t["w"] + t["k"]))
    return f


def scanned(f):
    return lambda x, w: lax.scan(lambda h, _: (f(h, w) / 3, None), x, length=2)[0]


WRAPS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, x / 2], 1), w),
    "scan": scanned,
    "cond": lambda f: lambda x, w: lax.cond(x[0] > 0, f, jnp.add, x, w),
    "remat": jax.checkpoint,
    "checkpoint": jaxckpt.checkpoint,
}


def derivatives(f, wrap, hessian):
    def loss(x):
        return jnp.sin(wrap(f)(x, jnp.cos(x))).sum()

    def run():
        gradient = jax.grad(loss)
        found = [gradient(X), jax.grad(lambda x: gradient(x) @ X)(X)]
        return [*found, jax.jvp(gradient, (X,), (X,))[1]] if hessian else found

    return run() if wrap is WRAPS["eager"] else jax.jit(run)()


@functools.cache
def plain_derivatives(wrap):
    return derivatives(lambda x, w: jnp.exp(x * w), wrap, True)


def assert_two_orders(f, wrap, hessian=True):
    found = derivatives(f, wrap, hessian)
    assert_allclose(found, plain_derivatives(wrap)[: len(found)], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("with_jvp", [False, True])
@pytest.mark.parametrize("wrap", WRAPS)
def test_two_orders_under_each_transform(wrap, with_jvp):
    # With JAX_REMAT3=1, a Hessian takes a checkpoint's own forward-mode derivative.
    hessian = with_jvp or wrap not in ("remat", "checkpoint")
    f = make("output" if with_jvp else "intermediate", with_jvp)
    assert_two_orders(f, WRAPS[wrap], hessian)


@pytest.mark.parametrize("wrap", ["eager", "jit"])
@pytest.mark.parametrize("save", ["input", "output", "closure", "vjp"])
def test_two_orders_through_whatever_is_saved(save, wrap):
    assert_two_orders(make(save, False), WRAPS[wrap])


@pytest.mark.parametrize("wrap", ["eager", "jit", "remat"])
def test_the_rule_defines_every_order(wrap):
    cube = WRAPS[wrap](lambda x: straight(x) ** 3)
    assert jax.grad(jax.grad(cube))(1.8) == 12
    assert jax.grad(jax.grad(jax.grad(cube)))(1.8) == 6


def test_a_hessian_needs_no_forward_mode_rule():
    assert jax.hessian(lambda x: straight(x) ** 3)(1.8) == 12


def test_the_rule_survives_hoisting_out_of_a_scan():
    def loss(a, w):
        return lax.scan(lambda h, x: (h * straight(w * x), None), a, jnp.ones(2))[0]

    assert jax.grad(jax.grad(loss), 1)(1.0, 2.8) == 6


def test_the_forward_function_runs_once():
    calls = []
    f = jaxckpt.custom_vjp(lambda ctx, x: calls.append(1) or 2 * x)
    f.backward(lambda ctx, g: 3 * g)
    assert jax.value_and_grad(jax.jit(f))(1.0) == (2, 3)
    assert calls == [1]


@pytest.mark.parametrize("wrap", ["jit", "vmap", "scan"])
def test_forward_mode(wrap):
    ours, expected = (
        jax.jit(jax.jacfwd(WRAPS[wrap](f)))(X, X)
        for f in (make("output", True), lambda x, w: jnp.exp(x * w))
    )
    assert_allclose(ours, expected, rtol=1e-5)


def test_each_mode_uses_its_own_rule():
    f = jaxckpt.custom_vjp(lambda ctx, x: x)
    f.backward(lambda ctx, g: 2 * g)
    f.jvp(lambda ctx, t: 3 * t["x"])
    assert (jax.jacrev(f)(1.0), jax.jacfwd(f)(1.0)) == (2, 3)


def test_forward_mode_without_a_rule_is_an_error():
    with pytest.raises(TypeError, match=r"@straight\.jvp"):
        jax.jvp(straight, (1.0,), (1.0,))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(jax.jit(straight))(1.0)
    clip = jaxckpt.custom_vjp(lambda ctx, x: x)
    clip.backward(lambda ctx, g: jnp.clip(g, -1, 1))
    with pytest.raises(TypeError, match="can't be transposed"):
        jax.hessian(lambda x: clip(x) ** 2)(1.0)


@pytest.mark.parametrize("with_jvp", [False, True])
def test_collectives_in_a_rule(with_jvp):
    f = jaxckpt.custom_vjp(lambda ctx, x: x)
    f.backward(lambda ctx, g: lax.psum(g, "i"))
    if with_jvp:
        f.jvp(lambda ctx, t: t["x"])
    assert_allclose(jax.grad(lambda x: jax.vmap(f, axis_name="i")(x) @ X)(X), [1] * 3, rtol=1e-6)


def test_a_shared_parameter_under_shard_map():
    f = jaxckpt.custom_vjp(lambda ctx, x, w: ctx.save(x=x, w=w) or x * w)
    f.backward(lambda ctx, g: (g * ctx.saved.w, (g * ctx.saved.x).sum()))
    mesh = jax.make_mesh((1,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P())
    def loss(x, w):
        return lax.psum(f(x, w).sum(), "i")

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(X, 2.0)
    assert_allclose([*dx, dw], [2, 2, 2, 1], rtol=1e-6)


def test_no_tracer_leaks():
    f = make("intermediate", False)
    with jax.check_tracer_leaks():
        grad = jax.grad(jax.jit(lambda x: f(x, x).sum()))(X)
    assert_allclose(grad, 2 * X * jnp.exp(X * X), rtol=1e-5)


def test_only_what_is_saved_is_kept():
    assert not jax.tree.leaves(jax.vjp(straight, X)[1])


@pytest.mark.parametrize(
    ("policy", "inside", "outside", "matmuls"),
    [
        (jaxckpt.policies.nothing, "a", "b", 3),
        (jaxckpt.policies.dots, "a", "b", 2),
        (jaxckpt.policies.names("y"), "y", "b", 2),
    ],
)
def test_a_saved_output_is_not_computed_again(policy, inside, outside, matmuls):
    w = np.eye(3, dtype=np.float32)

    @jaxckpt.custom_vjp
    def f(ctx, x):
        y = jaxckpt.name(jnp.exp(x @ w), inside)
        ctx.save(y=y)
        return y

    f.backward(lambda ctx, g: (g * ctx.saved.y) @ w.T)
    loss = jaxckpt.checkpoint(lambda x: jnp.sin(jaxckpt.name(f(x), outside)).sum(), policy=policy)
    assert_allclose(jax.grad(loss)(X), jnp.cos(jnp.exp(X)) * jnp.exp(X), rtol=1e-5)
    assert flops(jax.make_jaxpr(jax.value_and_grad(loss))(X).jaxpr) == 18 * matmuls
