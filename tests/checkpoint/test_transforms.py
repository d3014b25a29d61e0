"""Checkpoints compose with JAX's transforms and with each other, and effects happen once."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

from jaxckpt import checkpoint
from jaxckpt._checkpoint.call import MAX_NESTING
from tests.checkpoint.compare import assert_same, identity

X = jnp.array([0.5, -1.0, 2.0])


def with_a_side_loss(wrap):
    def loss(x):
        extra = []

        @wrap
        def block(x, *, gate):
            extra.append((x**3).sum())
            return {"y": jnp.sin(x) * x if gate else x, "n": (x > 0).sum(), "none": None}

        out = block(x, gate=True)
        return (out["y"] * out["n"]).sum() + extra[0]

    return loss


TRANSFORMS = {
    "eager grad": jax.grad,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, -x])).sum()),
    "scan": lambda f: jax.grad(lambda x: lax.scan(lambda c, y: (f(c * y), c), 0.1, x)[0]),
    "cond": lambda f: jax.grad(lambda x: lax.cond(x[0] > 0, f, jnp.sum, x)),
    "while": lambda f: lambda x: lax.while_loop(lambda x: x[2] < 9, lambda x: x + f(x), x),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "hessian": lambda f: jax.jit(jax.hessian(f)),
    "third order": lambda f: jax.jit(lambda x: jax.grad(jax.grad(jax.grad(f)))(x[0])),
    "jax.checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "disable_jit": lambda f: jax.disable_jit()(jax.grad(f)),
    "checking_leaks": lambda f: jax.checking_leaks()(jax.jit(jax.grad(f))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    def run(wrap):
        return TRANSFORMS[transform](with_a_side_loss(wrap))(X)

    assert_same(run(checkpoint), run(identity))


def test_named_axes():
    def run(wrap):
        f = wrap(lambda x: jnp.sin(x * lax.psum(x, "i")) * lax.axis_index("i"))
        return jax.grad(lambda x: jax.vmap(f, axis_name="i")(x).sum())(X)

    assert_same(run(checkpoint), run(identity))


SHARDED = """
import jax, jax.numpy as jnp, numpy as np, jaxckpt
from jax.sharding import AxisType, PartitionSpec as P

def block(w, x, log):
    x = jax.lax.scan(lambda x, _: (jnp.sin(x @ w) * x, None), x, length=2)[0]
    log.append((x**2).sum())
    return x

def run(wrap):
    def local(w, x):
        log = []
        y = wrap(lambda: jax.lax.psum(wrap(block)(w, x, log).sum(), "i"))()
        return y + jax.lax.pmean(log[0], "i")

    manual = jax.shard_map(local, in_specs=(P(), P("i")), out_specs=P())
    losses = manual, wrap(manual), lambda w, x: wrap(block)(w, x, []).sum()
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (AxisType.Explicit,))):
        x = jax.device_put(np.linspace(0, 1, 8, dtype="f").reshape(4, 2), P("i"))
        return [jax.jit(jax.grad(loss))(jnp.eye(2), x) for loss in losses]

expected = run(lambda f: f)
for policy in (None, ~jaxckpt.policies.dots):
    np.testing.assert_allclose(run(jaxckpt.checkpoint(policy=policy)), expected, rtol=1e-5)
"""


@pytest.mark.slow
def test_shard_map_and_explicit_sharding_on_two_devices():
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", SHARDED], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("outer", [identity, jax.jit])
def test_checkpoints_in_jit_in_checkpoints_with_odd_outputs(outer):
    def run(wrap):
        @wrap
        def inner(x, w):
            y = jnp.sin(x * w)
            return y, y, x, jnp.sqrt(0 * x)  # The last is unused, and its derivative is infinite.

        @wrap
        def middle(x, w):
            a, b, c = jax.jit(lambda x: inner(x, w)[:3])(x)
            return [a * b + c, w, *inner(a, x)]

        return outer(jax.grad(lambda x, w: sum(middle(x, w)[:-1]).sum(), (0, 1)))(X, 2.0)

    assert_same(run(checkpoint), run(identity))


def test_equal_programs_with_different_rules_are_not_confused():
    def scaled(k):
        backward = jax.custom_vjp(lambda x: x)
        backward.defvjp(lambda x: (x, None), lambda _, g: (g * k,))
        forward = jax.custom_jvp(jax.nn.relu)
        forward.defjvps(lambda t, *_: t * k)
        return [jax.grad(checkpoint(f))(1.0).item() for f in (backward, forward)]

    assert [scaled(2.0), scaled(3.0)] == [[2, 2], [3, 3]]


def test_eager_calls_do_not_compile_again(caplog):
    step = jax.grad(checkpoint(lambda x: jax.nn.relu(x * x).sum()))
    step(X)
    with jax.log_compiles():
        step(X)
    assert "Compiling" not in caplog.text


def nested(depth, wrap=checkpoint):
    return wrap(lambda x: jnp.sin(nested(depth - 1, wrap)(x) if depth > 1 else x))


def test_nesting_up_to_the_limit():
    assert_same(*(jax.jit(jax.grad(nested(MAX_NESTING, w)))(0.5) for w in (checkpoint, identity)))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 10**6])
def test_nesting_past_the_limit_is_refused(depth, dynamic):
    with pytest.raises(ValueError, match=f"nested more than {MAX_NESTING} deep"):
        nested(depth, checkpoint(dynamic=dynamic))(X)
    assert_same(nested(1)(X), jnp.sin(X))


PLACES = {
    "directly": identity,
    "in jit": jax.jit,
    "in a checkpoint": checkpoint,
    "in a scan": lambda f: lambda x: lax.scan(lambda x, _: (f(x), None), x, length=2)[0],
    "in a cond": lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.cos, x),
}


@pytest.mark.parametrize(
    ("place", "outer"), [*((place, jax.jit) for place in PLACES), ("directly", identity)]
)
def test_effects_happen_once(place, outer):
    def run(wrap):
        rng, printed, counter = np.random.default_rng(0), [], jax.new_ref(0.0)
        scalar = jax.ShapeDtypeStruct((), jnp.float32)

        def body(x):
            noise = jax.pure_callback(lambda _: rng.random((), "f"), scalar, lax.stop_gradient(x))
            x = jnp.sin(x * noise)
            jax.debug.callback(lambda y: printed.append(round(float(y), 3)), x.sum(), ordered=True)
            counter[...] += 1
            x = jnp.sin(x * counter[...])
            return x * io_callback(
                lambda: np.float32(printed.append("io") or 2), scalar, ordered=True
            )

        inner = body if (wrap, place) == (identity, "in a checkpoint") else PLACES[place](body)
        result = outer(jax.value_and_grad(lambda x: jnp.sin(wrap(inner)(x)).sum()))(X)
        jax.effects_barrier()
        return jax.block_until_ready(result), printed, counter[...], rng.random()

    assert_same(run(checkpoint), run(identity))


def test_gradients_flow_through_refs():
    def run(wrap):
        @wrap
        def add(total, x):
            scratch = jax.new_ref(jnp.sin(x))
            scratch[0] *= x[1]
            total[...] += scratch[...] * total[...]

        def loss(x):
            total = jax.new_ref(x)
            add(total, x)
            add(total, 2 * x)
            return total[...].sum()

        return jax.jit(jax.value_and_grad(loss))(X)

    assert_same(run(checkpoint), run(identity))


def test_checkify_sees_inside():
    @checkpoint
    def f(x):
        checkify.check((x > 0).all(), "not positive")
        return jnp.sin(x).sum()

    error, _ = checkify.checkify(jax.grad(f))(X)
    assert "not positive" in error.get()
