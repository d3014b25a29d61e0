import jax
import pytest
from jax import numpy as jnp

from jaxckpt.layers import concat_linear
from tests.layers.checks import assert_same, gradient_memory, normal


def plain(pieces, kernel, bias=None):
    return jnp.concatenate(pieces, -1) @ kernel + (0 if bias is None else bias)


@pytest.mark.parametrize(
    ("lead", "widths"), [((2, 3), (4, 1, 2)), ((), (3,)), ((0,), (2, 2)), ((3,), (2, 0, 1))]
)
def test_matches_the_concatenation(lead, widths):
    pieces = [normal(*lead, width, seed=i) for i, width in enumerate(widths)]
    assert_same(concat_linear, plain, pieces, normal(sum(widths), 5), normal(5))


@pytest.mark.slow
def test_a_dense_stack_takes_under_half_the_memory():
    def memory(layer, depth):
        def chain(x, kernels):
            pieces = [x]
            for kernel in kernels:
                pieces.append(jnp.tanh(layer(pieces, kernel)))
            return pieces[-1]

        kernels = [jax.ShapeDtypeStruct((32 * (i + 1), 32), jnp.float32) for i in range(depth)]
        return gradient_memory(chain, (4096, 32), kernels)

    assert memory(concat_linear, 16) < memory(plain, 16) / 2


def test_only_the_arguments_are_saved():
    pieces, kernel = [jnp.ones((9, 2)), jnp.ones((9, 3))], jnp.ones((5, 4))
    saved = jax.tree.leaves(jax.vjp(concat_linear, pieces, kernel)[1])
    assert sorted(x.size for x in saved) == [8, 12, 18, 27]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([], normal(0, 2)), ValueError, "pieces is empty"),
        ((normal(2, 3), normal(6, 2)), TypeError, "list or tuple"),
        (([normal(2, 3), normal(1, 3)], normal(6, 2)), ValueError, r"pieces\[1\] has shape"),
        (([normal(2, 3), jnp.ones((2, 3), int)], normal(6, 2)), TypeError, r"pieces\[1\] has dt"),
        (([normal(2, 3)], normal(4, 2)), ValueError, r"kernel .* \(3, outputs\)"),
        (([normal(2, 3)], normal(3, 2), normal(3)), ValueError, "bias has shape"),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        concat_linear(*args)
