"""What works under `jax.checkpoint` works under ours."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxckpt import checkpoint
from tests.checkpoint.compare import assert_same, identity

X = jnp.linspace(-1, 2, 8)


def test_a_rule_with_a_ref_residual():
    @jax.custom_vjp
    def record(ref, x):
        return x

    def backward(ref, g):
        ref[...] = g
        return None, g

    record.defvjp(lambda ref, x: (x, ref), backward)

    def gradients(wrap):
        def step(x):
            ref = jax.new_ref(jnp.zeros_like(x))
            block = wrap(lambda x: jnp.sin(record(ref, jnp.sin(x))).sum())
            return jax.grad(block)(x), ref[...]

        return jax.jit(step)(X)

    assert_same(gradients(checkpoint), gradients(identity))


def test_a_cotangent_wider_than_its_input():
    @jax.custom_vjp
    def square(x):
        return x.astype(jnp.float32) ** 2

    square.defvjp(lambda x: (square(x), x), lambda x, g: (2 * g * x,))

    def block(x):
        return square(x).sum()

    x = X.astype(jnp.bfloat16)
    assert_same(*(jax.jit(jax.grad(f))(x) for f in (checkpoint(block), jax.checkpoint(block))))


def test_eager_checkpoints_take_a_primitive_with_no_lowering():
    double = Primitive("double")
    double.def_impl(lambda x: 2 * x)
    double.def_abstract_eval(lambda x: x)
    ad.deflinear2(double, lambda g, x: [double.bind(g)])

    def gradient(wrap):
        inner = wrap(lambda x: jnp.sin(double.bind(x)))
        return jax.grad(wrap(lambda x: inner(x).sum()))(X)

    assert_same(gradient(checkpoint), gradient(identity))
