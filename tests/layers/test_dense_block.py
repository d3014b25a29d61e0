import jax
import numpy as np
import pytest

from bench import layers_plain as plain
from jaxckpt._base.costs import flops
from jaxckpt.layers import dense_block
from tests.layers.checks import assert_same, dense_layers, gradient_memory, normal, uniform

X, LAYERS = normal(2, 4, 5, 3), dense_layers(3, 2)


@pytest.mark.parametrize("layers", [LAYERS, dense_layers(3, 2, bottleneck=None, size=2), []])
def test_training_matches_autodiff(layers):
    assert_same(dense_block, plain.dense_block, X, layers)


def test_given_statistics_match_autodiff():
    statistics = [[(normal(*s.bias.shape), uniform(*s.bias.shape)) for s in x] for x in LAYERS]
    assert_same(
        lambda x, layers, s: dense_block(x, layers, statistics=s, epsilon=0.1),
        lambda x, layers, s: plain.dense_block(x, layers, statistics=s, epsilon=0.1),
        X,
        LAYERS,
        statistics,
    )


def test_a_single_pixel():
    assert_same(dense_block, plain.dense_block, X[:1, :1, :1], LAYERS[:1], tolerance=1e-2)


def test_an_empty_batch_has_zero_statistics_and_gradients():
    def run(layers):
        features, statistics = dense_block(X[:0], layers)
        assert features.shape == (0, 4, 5, 7)
        return features.sum(), statistics

    assert not any(map(np.any, jax.tree.leaves(jax.jit(jax.grad(run, has_aux=True))(LAYERS))))


def test_no_convolution_is_repeated():
    def count(block):
        step = jax.grad(lambda *args: block(*args)[0].sum(), (0, 1))
        return flops(jax.make_jaxpr(step)(X, LAYERS).jaxpr)

    assert count(dense_block) == count(plain.dense_block)


@pytest.mark.slow
def test_memory_is_linear_in_depth():
    def memory(block, depth):
        layers = dense_layers(16, depth, growth=16, bottleneck=None)
        return gradient_memory(lambda *args: block(*args)[0] ** 2, (8, 32, 32, 16), layers)

    deep = memory(dense_block, 12)
    assert deep < 2.3 * memory(dense_block, 6)
    assert deep < memory(plain.dense_block, 12) / 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": X[0]}, ValueError, "x has shape"),
        ({"layers": LAYERS[0]}, TypeError, r"layers\[0\] must be a list"),
        ({"layers": LAYERS[::-1]}, ValueError, r"layers\[0\]\[0\].scale has shape"),
        ({"layers": [[LAYERS[0][0]._replace(kernel=normal(3, 3))]]}, ValueError, "kernel has"),
        ({"statistics": []}, ValueError, "each step"),
        ({"statistics": [[(normal(3), normal(3))] * 2] * 2}, ValueError, r"statistics\[1\]\[0\]"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        dense_block(**{"x": X, "layers": LAYERS, **change})
