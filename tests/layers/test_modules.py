import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import numpy as jnp

from bench import layers_plain as plain
from jaxckpt import linen as our_linen
from jaxckpt import nnx as our_nnx
from tests.layers.checks import assert_close, assert_same, normal

KEY = jax.random.key(0)
PIECES, LABELS = [normal(3, 2), normal(3, 4)], np.array([0, 4, 2])
JOINED = np.concatenate(PIECES, -1)
IMAGES = normal(2, 4, 4, 3)


@jax.jit
def summed_loss(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).sum()


@pytest.mark.parametrize("options", [{"bias_init": nn.initializers.normal(1)}, {"use_bias": False}])
def test_linen_modules_have_the_parameters_of_dense(options):
    logits, variables = nn.Dense(5, **options).init_with_output(KEY, JOINED)
    concat, head = our_linen.ConcatLinear(5, **options), our_linen.LinearCrossEntropy(5, **options)
    assert_close(concat.init_with_output(KEY, PIECES), (logits, variables))
    loss = jax.jit(lambda v: head.apply(v, JOINED, LABELS, reduction="sum"))(variables)
    assert_close(loss, summed_loss(logits))


@pytest.mark.parametrize("options", [{"bias_init": nn.initializers.normal(1)}, {"use_bias": False}])
def test_nnx_modules_have_the_parameters_of_linear(options):
    linear, concat, head = (
        module(6, 5, **options, rngs=nnx.Rngs(0))
        for module in (nnx.Linear, our_nnx.ConcatLinear, our_nnx.LinearCrossEntropy)
    )
    assert_close(concat(PIECES), linear(JOINED))
    loss = nnx.jit(lambda head: head(JOINED, LABELS, reduction="sum"))(head)
    assert_close(loss, summed_loss(linear(JOINED)))


def test_dtype_is_that_of_the_computation():
    half = {"dtype": jnp.bfloat16}
    runs = [
        lambda: our_linen.ConcatLinear(5, **half).init_with_output(KEY, PIECES)[0],
        lambda: our_linen.DenseBlock(1, 2, None, **half).init_with_output(KEY, IMAGES)[0],
        lambda: our_nnx.ConcatLinear(6, 5, **half, rngs=nnx.Rngs(0))(PIECES),
        lambda: our_nnx.DenseBlock(3, 1, 2, **half, rngs=nnx.Rngs(0))(IMAGES),
    ]
    assert [jax.eval_shape(run).dtype for run in runs] == [jnp.bfloat16] * 4


@pytest.mark.parametrize("train", [True, False])
def test_linen_dense_block_matches_flax_layers(train):
    ours, reference = our_linen.DenseBlock(2, 2, momentum=0.9), plain.DenseBlock(2, 2)
    shapes = jax.eval_shape(lambda: ours.init(KEY, IMAGES))
    variables = jax.tree.map(lambda x: 0.3 + normal(*x.shape) / 10, shapes)
    assert_same(
        lambda v: ours.apply(v, IMAGES, train, mutable="batch_stats"),
        lambda v: reference.apply(v, IMAGES, train, mutable="batch_stats"),
        variables,
        tolerance=1e-3,
    )


@pytest.mark.slow
def test_nnx_dense_block_follows_train_and_eval():
    rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))  # It compiles faster than the default.
    block = our_nnx.DenseBlock(3, 2, 2, momentum=0.0, rngs=rngs)
    trained = nnx.jit(lambda m: m(IMAGES))(block)
    assert_close(block.layers[1][0].var[...], trained[..., :5].var((0, 1, 2)))
    viewed = nnx.view(block, use_running_average=True)(IMAGES[:1])
    block.eval()
    assert_close((viewed, block(IMAGES[:1])), (trained[:1], trained[:1]))
