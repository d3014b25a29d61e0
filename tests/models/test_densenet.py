import jax
import numpy as np
import optax
import pytest
from jax import numpy as jnp

from bench import layers_plain as plain
from jaxckpt import precision
from jaxckpt.models.densenet import DenseNet
from tests.layers.checks import assert_close, assert_same, normal

KEY = jax.random.key(0)


def shapes_of(model, *images):
    return jax.eval_shape(model.init, KEY, jax.ShapeDtypeStruct(images, jnp.float32))


def variables_of(model, images):
    def draw(path, x):
        if path[-1].key == "kernel":
            return normal(*x.shape) / np.sqrt(x.size / x.shape[-1], dtype=np.float32)
        return normal(*x.shape) / 10 + (path[-1].key in ("scale", "var"))

    return jax.tree.map_with_path(draw, shapes_of(model, *images.shape))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "count"), [(DenseNet(), 7_978_856), (DenseNet.bc(), 769_162)])
def test_published_parameter_counts(model, count):
    assert sum(x.size for x in jax.tree.leaves(shapes_of(model, 1, 32, 32, 3)["params"])) == count


@pytest.mark.slow
def test_matches_a_plain_densenet():
    images, sizes = normal(3, 18, 21, 3), (5, (2, 1), 2)

    def run(model):
        return lambda variables, x: model.apply(variables, x, train=True, mutable="batch_stats")

    ours = DenseNet(*sizes)
    variables = variables_of(ours, images)
    assert_same(run(ours), run(plain.DenseNet(*sizes)), variables, images, tolerance=1e-3)


@pytest.mark.slow
def test_half_precision_trains_to_the_full_loss_and_survives_an_overflow():
    labels = np.arange(32) % 4
    images = normal(32, 8, 8, 3) + normal(4, 1, 1, 3)[labels]

    def train(dtype, overflow_at):
        model = DenseNet(4, (1, 1), 4, small_images=True, dtype=dtype)
        variables = variables_of(model, images)
        optimizer = precision.dynamic_loss_scale(optax.adam(0.02), initial_scale=1024)

        @jax.jit
        def step(params, state, boost):
            def scaled(params):
                everything = {**variables, "params": params}
                logits, _ = model.apply(everything, images, train=True, mutable="batch_stats")
                loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
                return precision.scale_loss(loss * boost, state), loss

            grads, loss = jax.grad(scaled, has_aux=True)(params)
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state, loss

        params, state, losses = variables["params"], optimizer.init(variables["params"]), []
        for i in range(20 + (overflow_at is not None)):
            params, state, loss = step(params, state, 1e38 if i == overflow_at else 1.0)
            losses += [] if i == overflow_at else [loss]
        assert state.skipped == (overflow_at is not None)
        return np.array(losses)

    full = train(jnp.float32, None)
    assert full[-1] < full[0] / 3
    for dtype in (jnp.float16, jnp.bfloat16):
        assert_close(train(dtype, 5), full, 0.02)


def test_errors():
    with pytest.raises(ValueError, match="depth=41"):
        DenseNet.bc(41)
    with pytest.raises(ValueError, match="at least 29 x 29"):
        shapes_of(DenseNet(), 1, 3, 224, 224)
    with pytest.raises(ValueError, match="compression"):
        shapes_of(DenseNet(compression=0), 1, 32, 32, 3)
