import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax import numpy as jnp

from jaxckpt import precision


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bf16", "bfloat16"), ("FP16", "float16"), (jnp.float16, "float16"), ("f32", "float32")],
)
def test_policy_reads_dtypes(name, dtype):
    policy = precision.policy(name)
    assert policy == precision.Policy("float32", dtype, "float32")
    assert policy.needs_loss_scaling == (dtype == "float16")


@pytest.mark.parametrize("bad", ["int8", "bf", None, 16, jnp.complex64])
def test_policy_rejects_other_dtypes(bad):
    with pytest.raises(ValueError, match=r"compute_dtype=.*bf16"):
        precision.policy(bad)


def test_casts_touch_only_float_arrays():
    tree = [jnp.ones(2), np.ones(2), jnp.arange(2), jax.random.key(0), 0.5, "relu"]
    cast = precision.policy("bf16").cast_to_compute(tree)
    assert cast[0].dtype == cast[1].dtype == jnp.bfloat16
    assert all(a is b for a, b in zip(cast[2:], tree[2:], strict=True))


def test_apply_computes_in_half_and_returns_full_gradients():
    @precision.policy("fp16").apply
    def loss(w, *, x):
        assert w.dtype == x.dtype == jnp.float16
        return w @ x

    value, grad = jax.value_and_grad(loss)(jnp.ones(2), x=jnp.array([1.0, 2.0]))
    assert value.dtype == grad.dtype == jnp.float32
    np.testing.assert_array_equal(grad, [1, 2])


def test_scaling_rescues_gradients_that_underflow():
    def loss(w):
        return w.astype(jnp.float16).astype(jnp.float32) * 1e-8

    w = jnp.float32(1)
    optimizer = precision.dynamic_loss_scale(optax.sgd(1.0))
    state = optimizer.init(w)
    updates, _ = optimizer.update(
        jax.grad(lambda w: precision.scale_loss(loss(w), state))(w), state
    )
    assert jax.grad(loss)(w) == 0
    np.testing.assert_allclose(updates, -1e-8, rtol=1e-3)


def test_steps_that_are_not_finite_leave_no_trace():
    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    optimizer = precision.dynamic_loss_scale(inner, initial_scale=8, growth_interval=2, min_scale=2)
    w = expected = jnp.ones(2)
    state, inner_state, scales = optimizer.init(w), inner.init(w), []
    update = jax.jit(optimizer.update)
    for g in [0.1, 0.2, 3.0, np.inf, np.nan, -np.inf, np.inf, 0.4, 0.5]:
        grad = jnp.array([g, 0.3])
        updates, state = update(grad * state.scale, state, w)
        w += updates
        scales.append(float(state.scale))
        assert state.last_finite == np.isfinite(g)
        if np.isfinite(g):
            updates, inner_state = jax.jit(inner.update)(grad, inner_state, expected)
            expected += updates
    np.testing.assert_allclose(w, expected, rtol=1e-6)
    assert scales == [8, 16, 16, 8, 4, 2, 2, 2, 4]
    assert state.skipped == 4


def test_the_scale_stays_finite():
    optimizer = precision.dynamic_loss_scale(
        optax.sgd(1.0), initial_scale=2.0**126, growth_interval=1
    )
    _, state = optimizer.update(jnp.zeros(1), optimizer.init(jnp.zeros(1)))
    assert state.scale == 2.0**126


def test_nnx_optimizer():
    model = nnx.Linear(2, 1, dtype=jnp.float16, rngs=nnx.Rngs(0))
    tx = precision.dynamic_loss_scale(optax.sgd(1.0), initial_scale=2.0**16)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        state = precision.loss_scale_state(optimizer.opt_state)
        grads = nnx.grad(lambda m: precision.scale_loss(m(jnp.ones(2))[0], state))(model)
        optimizer.update(model, grads)

    step(model, optimizer)
    step(model, optimizer)
    assert precision.loss_scale_state(optimizer.opt_state).skipped == 1
    np.testing.assert_array_equal(model.bias[...], [-1])


@pytest.mark.parametrize(
    "options", [{"initial_scale": 0}, {"min_scale": 1e9}, {"factor": 0.5}, {"growth_interval": 0}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        precision.dynamic_loss_scale(optax.sgd(1.0), **options)


def test_scale_loss_needs_the_wrapper():
    with pytest.raises(ValueError, match="dynamic_loss_scale"):
        precision.scale_loss(1.0, optax.adam(1.0).init(jnp.ones(1)))
    with pytest.raises(TypeError, match="inner"):
        precision.dynamic_loss_scale(optax.adam)


@pytest.mark.parametrize("given", [True, False], ids=["params", "no params"])
@pytest.mark.parametrize("master", ["float32", "float16"])
def test_small_fp16_gradients_survive_unscaling(master, given):
    optimizer, w = precision.dynamic_loss_scale(optax.sgd(1.0)), jnp.zeros(4, master)
    scaled = jnp.full(4, 1e-8 * 2**15, jnp.float16)
    updates, _ = optimizer.update(scaled, optimizer.init(w), w if given else None)
    np.testing.assert_allclose(updates, -1e-8, rtol=1e-3)


INNER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
inner_update = jax.jit(INNER.update)


@pytest.mark.parametrize("gradient", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("master", ["float16", "bfloat16", "float32"])
def test_any_mix_of_dtypes_follows_the_f32_optimizer(master, gradient):
    optimizer, w = precision.dynamic_loss_scale(INNER), jnp.ones(4, master)
    state, expected_state = optimizer.init(w), INNER.init(jnp.ones(4))
    first, update = state, jax.jit(optimizer.update)
    for g in (2.0**-20, jnp.inf, -(2.0**-19), 2.0**-21):
        updates, state = update(np.full(4, g * float(state.scale), gradient), state, w)
        expected = 0
        if g != jnp.inf:
            expected, expected_state = inner_update(np.full(4, g), expected_state, jnp.ones(4))
        rtol = 3e-2 if "bfloat16" in (master, gradient) else 1e-4
        np.testing.assert_allclose(np.float32(updates), expected, rtol=rtol)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, first)
