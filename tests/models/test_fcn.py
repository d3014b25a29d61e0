import functools

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxckpt._base.memory import working_memory
from jaxckpt.models import FCN
from tests.models.helpers import assert_close, jit, random_like

IMAGES = random_like(np.empty((2, 7, 10, 3)))
MODEL = FCN(3, widths=(4, 6), refine=True)


def shapes(model, images):
    return jax.eval_shape(model.init, jax.random.key(0), images)


def gradient(model):
    def loss(params, stats, images):
        variables = {"params": params, "batch_stats": stats}
        (text, labels), state = model.apply(variables, images, train=True, mutable="batch_stats")
        return jnp.mean(text**2) + jnp.mean(labels**2), state

    return jit(jax.value_and_grad(loss, has_aux=True))


@pytest.fixture(scope="module")
def variables():
    random = random_like(shapes(MODEL, IMAGES))
    return {**random, "batch_stats": jax.tree.map(np.exp, random["batch_stats"])}


@pytest.mark.slow
def test_checkpointing_changes_no_gradient_or_statistic(variables):
    args = variables["params"], variables["batch_stats"], IMAGES
    found = gradient(MODEL.clone(checkpoint=True))(*args)
    assert_close(found, gradient(MODEL)(*args))
    assert np.abs(found[1]["head"]["edges"]["kernel"]).max() > 1e-5


def test_refinement_smooths_except_across_edges(variables):
    @functools.partial(jit, static_argnums=0)
    def labels(refine, edge_logits):
        params = variables["params"]
        edges = {"kernel": np.zeros((3, 3, 4, 2), np.float32), "bias": edge_logits}
        params = {**params, "head": {**params["head"], "edges": edges}}
        return MODEL.clone(refine=refine).apply({**variables, "params": params}, IMAGES)[1]

    raw = labels(False, jnp.zeros(2))
    assert raw.std((1, 2)).min() > 1e-4
    assert_close(labels(True, jnp.array([50.0, 50.0])), raw)
    # With no edge between rows, the top row is copied down.
    assert_close(labels(True, jnp.array([-50.0, 50.0])), np.broadcast_to(raw[:, :1], raw.shape))


@pytest.mark.slow
def test_checkpointing_cuts_the_memory():
    images = jax.ShapeDtypeStruct((4, 256, 256, 3), np.float32)
    variables = shapes(FCN(8), images)

    def memory(model):
        lowered = gradient(model).lower(variables["params"], variables["batch_stats"], images)
        return working_memory(lowered.compile())

    assert 1.4 * memory(FCN(8, checkpoint=True)) <= memory(FCN(8))


@pytest.mark.parametrize("size", [(1, 1), (5, 16)])
def test_any_size_in_half_precision(size):
    model = FCN(5, widths=(2, 2, 2), refine=True, dtype=jnp.bfloat16)
    maps, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), np.zeros((1, *size, 3)))
    assert [(m.shape, m.dtype) for m in maps] == [((1, *size, n), np.float32) for n in (1, 5)]


def test_bad_inputs():
    with pytest.raises(ValueError, match=r"Pass \(N, H, W, channels\)"):
        shapes(MODEL, IMAGES[0])
    with pytest.raises(ValueError, match="widths is empty"):
        shapes(FCN(3, widths=()), IMAGES)
