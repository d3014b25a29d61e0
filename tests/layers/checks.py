"""Comparisons that the layers' tests share."""

import functools

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._base.memory import working_memory
from jaxckpt.layers import NormConv


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def uniform(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).uniform(size=shape).astype(dtype)


def value_and_vjp(fun, *args):
    """The result, and the gradients of a fixed random weighting of it."""
    return _compiled_vjp(fun)(*args)


@functools.lru_cache(maxsize=16)
def _compiled_vjp(fun):
    @jax.jit
    def run(*args):
        out, pullback = jax.vjp(fun, *args)
        return out, pullback(jax.tree.map(lambda y: normal(*y.shape, seed=9, dtype=y.dtype), out))

    return run


def assert_close(actual, expected, tolerance=2e-5):
    """Each array is finite, and within `tolerance` of its counterpart's largest entry."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        atol = tolerance * max(np.abs(b).max(initial=0), 1e-2)
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False, strict=True)


def assert_same(fun, reference, *args, tolerance=2e-5):
    assert_close(value_and_vjp(fun, *args), value_and_vjp(reference, *args), tolerance)


def gradient_memory(fun, *args):
    """The working memory of the gradient of `fun`'s sum. A tuple of ints stands for an array."""
    args = [jax.ShapeDtypeStruct(a, jnp.float32) if isinstance(a, tuple) else a for a in args]
    step = jax.value_and_grad(lambda *a: fun(*a).sum(), range(len(args)))
    return working_memory(jax.jit(step).lower(*args).compile())


def dense_layers(channels, depth, *, growth=2, bottleneck=3, size=3):
    def step(inputs, outputs, size):
        kernel = normal(size, size, inputs, outputs) / size / inputs**0.5
        return NormConv(1 + normal(inputs, seed=1) / 4, normal(inputs) / 4, kernel)

    widths = range(channels, channels + depth * growth, growth)
    if bottleneck is None:
        return [[step(width, growth, size)] for width in widths]
    return [[step(width, bottleneck, 1), step(bottleneck, growth, size)] for width in widths]
