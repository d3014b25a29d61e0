"""The fusible gradient of a pool is XLA's own, whatever the windows, ties and NaNs."""

import random

import jax
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import select_and_scatter_add_p

from jaxckpt._base.pooling import can_unpool, unpool


def random_pool(seed):
    rng, draw = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.randint(3, 7) for _ in range(rng.choice([1, 2, 2, 3]))]
    params = {
        "select_prim": rng.choice([lax.ge_p, lax.le_p]),
        "window_dimensions": tuple(rng.randint(1, 3) for _ in shape),
        "window_strides": tuple(rng.choice([1, 2, 2, 3, 4]) for _ in shape),
        "padding": tuple((rng.choice([0, 1, 3]), rng.choice([0, 1, 3])) for _ in shape),
    }
    sides = zip(shape, *(params[key] for key in list(params)[1:]), strict=True)
    pooled = [(n + sum(pads) - window) // stride + 1 for n, window, stride, pads in sides]
    x = draw.choice([0, 0, 1, 1, 2, -1, np.inf, -np.inf, np.nan], shape).astype(np.float32)
    return draw.integers(1, 99, pooled).astype(np.float32), x, params


@pytest.mark.parametrize("seed", range(10))
def test_it_gives_what_the_primitive_gives(seed):
    cotangent, x, params = random_pool(seed)
    assert can_unpool(x, params)
    both = jax.jit(lambda *xs: (unpool(*xs, params), select_and_scatter_add_p.bind(*xs, **params)))
    np.testing.assert_array_equal(*both(cotangent, x))


def test_it_stores_less_than_the_image():
    params = {
        "select_prim": lax.ge_p,
        "window_dimensions": (1, 2, 2, 1),
        "window_strides": (1, 2, 2, 1),
        "padding": ((0, 0),) * 4,
    }
    cotangent, x = (jax.ShapeDtypeStruct((4, n, n, 16), np.float32) for n in (16, 32))
    compiled = jax.jit(lambda *xs: unpool(*xs, params)).lower(cotangent, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size * 4


def test_a_large_window_is_left_to_xla():
    _, x, params = random_pool(0)
    assert not can_unpool(np.zeros([40] * x.ndim), params | {"window_dimensions": (40,) * x.ndim})
