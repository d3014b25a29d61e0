import functools

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from bench import layers_plain as plain
from jaxckpt.layers import domain_transform
from tests.layers.checks import assert_close, assert_same, gradient_memory, normal, uniform

X = normal(2, 5, 4, 6)


@pytest.mark.parametrize("direction", ["down", "up", "right", "left"])
def test_each_direction_follows_its_formula(direction):
    w = uniform(4, 6)
    expected = X.copy()
    h, links = (expected, w) if direction in ("down", "up") else (expected.swapaxes(2, 3), w.T)
    if direction in ("down", "right"):
        for i in range(1, len(links)):
            h[:, :, i] += links[i] * (h[:, :, i - 1] - h[:, :, i])
    else:
        for i in reversed(range(len(links) - 1)):
            h[:, :, i] += links[i + 1] * (h[:, :, i + 1] - h[:, :, i])
    assert_close(domain_transform(X, w, directions=direction), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "directions", "chunk_size"),
    [
        (uniform(2, 1, 4, 6), ("left", "down", "down", "right"), 2),
        (uniform(2, 5, 4, 6), ("up", "right"), 3),
        (uniform(5, 1, 1), ("left",), 9),
        ((uniform(4, 1), uniform(2, 5, 4, 6)), ("down", "left"), None),
        (uniform(4, 6).round(), ("down", "up", "right", "left"), None),
    ],
)
def test_gradients_match_autodiff(weights, directions, chunk_size):
    assert_same(
        functools.partial(domain_transform, directions=directions, chunk_size=chunk_size),
        functools.partial(plain.domain_transform, directions=directions),
        X,
        weights,
    )


@pytest.mark.parametrize("shape", [(1, 1, 1, 5), (1, 2, 2, 1), (1, 1, 1, 1), (0, 2, 3, 3)])
def test_single_rows_and_empty_batches(shape):
    assert_same(domain_transform, plain.domain_transform, normal(*shape), uniform(*shape[2:]))


def test_nothing_to_filter():
    assert domain_transform(jnp.zeros((1, 2, 0, 3)), 0.5).shape == (1, 2, 0, 3)
    np.testing.assert_array_equal(domain_transform(X, 0.5, directions=()), X)


def test_accelerators_choose_their_own_layouts():
    traced = jax.jit(jax.grad(lambda x: domain_transform(x, 0.5, directions="up").sum())).trace(X)
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("LayoutConstraint" in text) == (platform == "cpu")


def test_memory_is_near_the_input():
    shape = 2, 21, 128, 128

    def loss(x, w):
        return domain_transform(x, w) ** 2

    assert gradient_memory(loss, shape, (shape[0], 1, *shape[2:])) <= 1.5 * 4 * np.prod(shape)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X[0], 0.5), {}, ValueError, r"x has shape \(5, 4, 6\)"),
        ((X.astype(int), 0.5), {}, TypeError, "x has dtype int"),
        ((X, uniform(6, 4)), {}, ValueError, r"weights has shape \(6, 4\)"),
        ((X, uniform(1, 2, 5, 4, 6)), {}, ValueError, "weights has shape"),
        ((X, (0.5, None)), {}, TypeError, r"weights\[1\] must be an array"),
        ((X, (0.5, 0.5, 0.5)), {}, ValueError, "vertical, horizontal"),
        ((X, 0.5), {"directions": ("down", "north")}, ValueError, "north.*left"),
        ((X, 0.5), {"directions": {"down", "up"}}, ValueError, "sequence"),
        ((X, 0.5), {"chunk_size": 0}, ValueError, "chunk_size"),
    ],
)
def test_errors(args, options, error, message):
    with pytest.raises(error, match=message):
        domain_transform(*args, **options)
