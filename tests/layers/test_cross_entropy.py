import functools

import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

from bench import layers_plain as plain
from jaxckpt._base.costs import flops
from jaxckpt.layers import linear_cross_entropy
from tests.layers.checks import assert_close, assert_same, gradient_memory, normal, uniform

HIDDEN, KERNEL, LABELS = normal(6, 4), normal(4, 5), np.array([0, 4, 2, 2, 1, 3])


def labels_for(shape, classes):
    return (uniform(*shape, seed=1) * classes).astype(int)


@pytest.mark.parametrize(
    ("lead", "classes", "chunk_size"),
    [((13,), 7, 4), ((3, 7), 4500, 8), ((12, 2), 3, 8), ((), 5, None), ((2, 2, 2), 1, 1)],
)
def test_matches_autodiff(lead, classes, chunk_size):
    labels = labels_for(lead, classes)
    assert_same(
        lambda h, k: linear_cross_entropy(h, k, labels, chunk_size=chunk_size),
        lambda h, k: plain.linear_cross_entropy(h, k, labels),
        normal(*lead, 4),
        normal(4, classes),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_bias_weights_smoothing_and_ignored_labels(reduction):
    labels = np.array([[0, -100, 2], [4, 1, -100]])

    def ours(hidden, kernel, bias, weights):
        options = {"label_smoothing": 0.2, "reduction": reduction, "chunk_size": 4}
        return linear_cross_entropy(hidden, kernel, labels, bias=bias, weights=weights, **options)

    def reference(hidden, kernel, bias, weights):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 5), 0.2)
        weights = weights * (labels >= 0)
        losses = optax.softmax_cross_entropy(hidden @ kernel + bias, targets) * weights
        return {"mean": losses.sum() / weights.sum(), "sum": losses.sum(), "none": losses}[
            reduction
        ]

    assert_same(ours, reference, normal(2, 3, 4), KERNEL, normal(5), uniform(3))


def test_large_logits_and_forbidden_classes():
    bias = jnp.array([0, 0, 0, 0, 0, -jnp.inf])
    assert_same(
        lambda h, k: linear_cross_entropy(h, k, LABELS, bias=bias),
        lambda h, k: plain.linear_cross_entropy(h, k[:, :5], LABELS),
        HIDDEN * 1e3,
        normal(4, 6),
    )


@pytest.mark.parametrize("labels", [np.full(6, 3), np.zeros(0, int)])
def test_no_tokens_give_zero(labels):
    def loss(hidden, kernel):
        return linear_cross_entropy(hidden, kernel, labels, ignore_index=3)

    assert_same(loss, lambda h, k: jnp.float32(0), HIDDEN[: len(labels)], KERNEL, tolerance=0)


def test_a_label_out_of_range_gives_nan():
    step = jax.jit(jax.value_and_grad(linear_cross_entropy, 1))
    for label in (5, -1):
        loss, grad = step(HIDDEN, KERNEL, np.array([0, 1, label, 2, 3, 4]))
        assert np.isnan(loss) and np.isnan(grad).all()


def test_under_jax_checkpoint():
    ours = jax.checkpoint(lambda h, k: linear_cross_entropy(h, k, LABELS, chunk_size=2))
    assert_same(ours, lambda h, k: plain.linear_cross_entropy(h, k, LABELS), HIDDEN, KERNEL)


def test_small_label_dtypes_do_not_wrap():
    labels, kernel = np.array([156, 255, 0, 1, 2, 3], np.uint8), normal(4, 300)
    expected = jax.jit(plain.linear_cross_entropy)(HIDDEN, kernel, labels.astype(int))
    assert_close(jax.jit(linear_cross_entropy)(HIDDEN, kernel, labels), expected)


def test_float16_keeps_small_gradients_for_a_scaled_loss():
    labels = labels_for((512,), 4000)
    args = normal(512, 8, dtype=np.float16), normal(8, 4000, dtype=np.float16) / 8

    def grads(loss, *args):
        return jax.jit(jax.grad(lambda h, k: 1024 * loss(h, k, labels), (0, 1)))(*args)

    expected = grads(plain.linear_cross_entropy, *(a.astype(np.float32) for a in args))
    assert_close(grads(linear_cross_entropy, *args), expected, 2e-3)


@pytest.mark.parametrize("argnums", [(0, 1), 0, 1])
def test_no_extra_flops(argnums):
    def count(loss):
        step = jax.value_and_grad(loss, argnums)
        return flops(jax.make_jaxpr(step)(normal(77, 4), normal(4, 2500), np.zeros(77, int)).jaxpr)

    assert count(linear_cross_entropy) == count(plain.linear_cross_entropy)


def test_memory_is_a_fifteenth():
    def memory(loss):
        loss = functools.partial(loss, labels=labels_for((8192,), 50257))
        return gradient_memory(loss, (8192, 768), (768, 50257))

    assert 15 * memory(linear_cross_entropy) <= memory(plain.linear_cross_entropy)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"kernel": KERNEL.T}, ValueError),
        ({"kernel": KERNEL[:, :0]}, ValueError),
        ({"hidden": HIDDEN.astype(int)}, TypeError),
        ({"labels": LABELS.astype(float)}, TypeError),
        ({"labels": LABELS[:, None]}, ValueError),
        ({"bias": normal(4)}, ValueError),
        ({"weights": normal(5)}, ValueError),
        ({"label_smoothing": 1.5}, ValueError),
        ({"reduction": "max"}, ValueError),
        ({"chunk_size": 2.0}, TypeError),
    ],
)
def test_errors_name_the_argument(change, error):
    with pytest.raises(error, match=next(iter(change))):
        linear_cross_entropy(**{"hidden": HIDDEN, "kernel": KERNEL, "labels": LABELS, **change})
