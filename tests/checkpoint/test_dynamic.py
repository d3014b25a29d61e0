"""dynamic=True checkpoints eager code whose shapes and branches depend on its data."""

import contextlib
import contextvars
import gc
import itertools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from jaxckpt import checkpoint
from tests.checkpoint.compare import assert_same, identity

X = jnp.array([0.5, -1.0, 2.0, 0.5])
dynamic = checkpoint(dynamic=True)
square = jax.jit(lambda x: x * x)


def masked(x):
    return jnp.sin(square(x[x > 0]))


DATA_DEPENDENT = [
    masked,
    lambda x: x[jnp.nonzero(x > 0)] ** 3,
    lambda x: x[jnp.unique((x > 0).astype(int))] ** 2,
    lambda x: jnp.sin(x) if x.sum() > 0 else x,
    lambda x: x[: (x > 0).sum()] ** 2,
    lambda x: x ** int((x > 0).sum()),
    lambda x: jnp.ones((x > 0).sum()) * x[0],
    lambda x: x * np.asarray(x > 0),
]


@pytest.mark.parametrize("fun", DATA_DEPENDENT)
def test_same_as_without(fun):
    def run(fun):
        return fun(X), jax.value_and_grad(lambda x: (fun(x) ** 2).sum())(X)

    assert_same(run(dynamic(fun)), run(fun))


@pytest.mark.parametrize("fun", DATA_DEPENDENT)
def test_the_error_without_the_option_names_it(fun):
    with pytest.raises((TypeError, IndexError)) as error:
        checkpoint(checkpoint(fun))(X)
    assert str(error.value).count("dynamic=True") == 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
        lambda f: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1]),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
    ],
)
def test_other_derivatives(transform):
    def run(wrap):
        return transform(wrap(lambda x: wrap(masked)(2 * x).sum()))(X)

    assert_same(run(dynamic), run(identity))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.grad(f)),
        lambda f: jax.vmap(jax.grad(f)),
        lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
    ],
)
def test_code_with_static_shapes_still_composes(transform):
    def fun(x):
        return jnp.sin(x).sum()

    assert_same(transform(dynamic(fun))(X), transform(fun)(X))


def test_any_values_in_and_out():
    def run(wrap):
        def loss(x, w):
            box = types.SimpleNamespace(w=(w, "w"))

            @wrap
            def fun(pair, *, power):
                kept = pair[0][pair[0] > 0] ** power * box.w[0]
                frozen = jax.lax.stop_gradient(pair[0])
                return {
                    "z": kept,
                    "n": (kept > 1).sum(),
                    "x": pair,
                    "f": frozen,
                    "u": jnp.sqrt(0 * w),
                }

            out = fun((x, None), power=2)
            assert out["x"][0] is x and box.w[0] is w and list(out) == ["z", "n", "x", "f", "u"]
            return out["z"].sum() * out["n"] + (out["f"] * out["x"][0]).sum()

        return jax.value_and_grad(loss, (0, 1))(X, 3.0)

    assert_same(run(dynamic), run(identity))


def test_the_second_run_sees_the_objects_as_they_were():
    def run(wrap):
        settings = {}

        def loss(x):
            for k in (1, 2, 3):
                settings["k"], w = k, x[k]
                x = wrap(lambda x: jnp.sin(x * w) * settings["k"])(x)  # noqa: B023
            return x.sum()

        return jax.grad(loss)(X), settings

    assert_same(run(dynamic), run(identity))


def test_only_the_inputs_are_kept():
    def fun(x):
        return jnp.sin(jnp.outer(x[x > 0], jnp.arange(777.0))).sum(1)

    def kept(fun):
        _, pull_back = jax.vjp(fun, X)
        gc.collect()
        return [a.shape for a in jax.live_arrays() if 777 in a.shape], pull_back(jnp.ones(3))

    (shapes, grad), (plain_shapes, plain_grad) = kept(dynamic(fun)), kept(fun)
    assert shapes == [] and (3, 777) in plain_shapes
    assert_same(grad, plain_grad)


def test_a_mutation_is_an_error_and_is_undone():
    state = {"cache": []}
    with pytest.raises(ValueError, match=r"changes args\[1\]\['cache'\].*dynamic=True"):
        jax.grad(dynamic(lambda x, state: state["cache"].append(x) or x.sum()))(X, state)
    assert state == {"cache": []}


def printing(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    "effect",
    [
        printing,
        jax.jit(printing),
        lambda x: x * jax.pure_callback(lambda: np.float32(2), X[0]),
        lambda x: x * io_callback(lambda: np.float32(2), X[0]),
        lambda x, rng=np.random.default_rng(0): x * rng.normal(),  # noqa: B008
        lambda x, rng=random.Random(0): x * rng.random(),  # noqa: B008
        lambda x: x * np.random.default_rng().normal(size=4),
        lambda x, count=itertools.count(): x * next(count),  # noqa: B008
        lambda x, ref=jax.new_ref(0.0): jax.ref.set(ref, ..., 1.0) or x,  # noqa: B008
    ],
)
def test_an_effect_is_an_error(effect):
    effect(X)
    with pytest.raises(ValueError, match="must be pure"):
        jax.grad(lambda x: dynamic(effect)(x).sum())(X)


def seeded(x):
    np.random.seed(5)
    return x * np.random.random(x.shape)


@pytest.mark.parametrize(
    "draw",
    [lambda x: x * (np.random.random(x.shape) < 0.9), lambda x: x * random.random(), seeded],
    ids=["numpy", "python", "seeded inside"],
)
def test_global_generators_give_the_same_draws_and_end_where_they_would(draw):
    def run(wrap):
        np.random.seed(0)
        random.seed(0)

        def loss(x):
            return wrap(lambda x: jnp.mean(draw(x) ** 2))(wrap(draw)(x)) * np.random.random()

        return 5000 * jax.grad(loss)(jnp.linspace(1, 2, 5000)), np.random.random(), random.random()

    assert_same(run(dynamic), run(identity))


@pytest.mark.parametrize(
    ("transform", "x"),
    [
        (jax.grad, jnp.linspace(1, 2, 50_000)),
        (jax.grad, jnp.zeros(64)),
        (lambda f: jax.vmap(jax.grad(f)), jnp.ones((2, 64))),
        (lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()), jnp.ones(64)),
        (lambda f: lambda x: jax.jvp(f, (x,), (x,)), jnp.ones(64)),
    ],
    ids=["the mean hardly moves", "the output is the same", "vmap", "second order", "jvp"],
)
def test_draws_that_cannot_be_repeated_are_an_error(transform, x):
    def block(x):
        return jnp.mean(jnp.sin(x) * (np.random.default_rng().random(x.shape) < 0.7))

    with pytest.raises(ValueError, match="computed other values"):
        transform(dynamic(block))(x)


@contextlib.contextmanager
def flag(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    yield
    jax.config.update(name, before)


@contextlib.contextmanager
def variable_set():
    token = VARIABLE.set(3.0)
    yield
    VARIABLE.reset(token)


VARIABLE = contextvars.ContextVar("variable", default=1.0)
SETTING = jax.make_user_context(1.0)


@pytest.mark.parametrize("around", ["the call", "the backward pass"])
@pytest.mark.parametrize(
    "context",
    [
        lambda: jax.default_matmul_precision("F16_F16_F16"),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.threefry_partitionable(False),
        lambda: flag("jax_random_seed_offset", 1),
        lambda: SETTING(2.0),
        lambda: jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("x",))),
        variable_set,
    ],
    ids=["precision", "prng", "threefry", "flag", "user", "mesh", "contextvar"],
)
def test_the_second_run_has_the_settings_of_the_first(context, around):
    seen = []

    def block(x):
        noise = jax.random.normal(jax.random.key(0), (4, 4))
        scale = SETTING.value * VARIABLE.get() + len(jax.sharding.get_abstract_mesh().axis_names)
        return jnp.sin(9 * x @ noise) * scale

    def run(wrap):
        with context() if around == "the call" else contextlib.nullcontext():
            y, pull_back = jax.vjp(wrap(block), X)
        with context() if around != "the call" else contextlib.nullcontext():
            before = dict(jax.config.values), jax.sharding.get_abstract_mesh()
            seen.append(pull_back(y))
            assert before == (jax.config.values, jax.sharding.get_abstract_mesh())

    run(dynamic), run(identity)
    assert_same(*seen)


def refilled(wrap, buffer, view):
    def loss(w):
        total = 0
        for start in (0, 1):
            buffer[:] = 0
            buffer[start::2] = 1
            total += wrap(lambda w, data: jnp.mean((w * data[:4].copy()) ** 2))(w, view)
        return total

    return jax.grad(loss)(X)


def test_a_small_numpy_array_is_read_as_it_was():
    buffer = np.zeros(4, np.float32)
    assert_same(refilled(dynamic, buffer, buffer), refilled(identity, buffer, buffer))
    with pytest.raises(ValueError, match="has changed since the call"):
        refilled(dynamic, buffer, np.broadcast_to(buffer, (4,)))


def test_a_change_to_a_large_numpy_array_is_an_error():
    buffer = np.zeros(2**20 + 1, np.float32)
    with pytest.raises(ValueError, match=r"reads args\[1\], a NumPy array that has changed"):
        refilled(dynamic, buffer, buffer)
    with pytest.raises(ValueError, match=r"changes args\[1\]"):
        dynamic(lambda x, buffer: buffer.fill(7))(X, buffer)
