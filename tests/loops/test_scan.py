import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.costs import flops
from jaxckpt._base.memory import working_memory

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.5, (3, 3)).astype(np.float32)
CARRY_BYTES = 64 * 8 * 4


def assert_close(found, expected):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)
    jax.tree.map(check, found, expected)


def inputs(length):
    return W, np.ones(3, np.float32), RNG.normal(size=(length, 3)).astype(np.float32)


def rnn(scan, w, h, xs):
    def step(carry, x):
        h = jnp.tanh(carry["h"] @ w + x["value"] * jax.random.key_data(x["key"])[0] / 50)
        return {"h": h, "steps": carry["steps"] + 1}, (h * x["index"] / 10, None, carry["steps"])

    keys = jax.random.wrap_key_data(np.arange(2 * len(xs), dtype=np.uint32).reshape(-1, 2))
    xs = {"value": xs, "key": keys, "index": np.arange(len(xs))}
    carry, ys = scan(step, {"h": h, "steps": 0}, xs)
    return carry["h"].sum() + (ys[0] ** 2).sum(), (carry, ys)


def small(scan, w, h, xs):
    h, ys = scan(lambda h, x: (jnp.tanh(h @ w + x), (h * x).sum()), h, xs)
    return h.sum() + (ys**2).sum()


def large(scan, w, h, xs):
    return scan(lambda h, x: (jnp.tanh(h @ w + x), None), h, xs)[0].sum()


def trace_large(scan, length, argnums=0):
    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(8, 8), (64, 8), (length, 64, 8)]]
    return jax.jit(jax.value_and_grad(functools.partial(large, scan), argnums)).trace(*shapes)


def carries_held(scan, length, argnums=0):
    return working_memory(trace_large(scan, length, argnums).lower().compile()) / CARRY_BYTES


@pytest.mark.parametrize(
    ("length", "checkpoints", "reverse"),
    [
        (0, None, False),
        (1, None, False),
        (7, 100, True),
        (12, None, True),
        (13, None, False),
        (13, None, True),
        (47, "min", True),
    ],
)
def test_values_and_gradients_are_those_of_lax_scan(length, checkpoints, reverse):
    args = inputs(length)

    def run(scan, **options):
        loss = functools.partial(rnn, functools.partial(scan, reverse=reverse, **options))
        return jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(*args)

    assert_close(run(jaxckpt.scan, checkpoints=checkpoints), run(lax.scan))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(lambda *a: jax.jvp(f, a, a)),
        lambda f: jax.jit(jax.hessian(f, 2)),
        lambda f: jax.jit(jax.grad(lambda *a: (jax.grad(f, 2)(*a) ** 2).sum(), (0, 2))),
        lambda f: jax.jit(
            lambda w, h, xs: jax.vmap(jax.grad(f), (None, 0, 0))(w, w, xs * w[:, :1, None])
        ),
        lambda f: jax.grad(f, (0, 2)),
    ],
    ids=["jvp", "hessian", "grad of grad", "vmap", "eager"],
)
def test_transformations(transform):
    args = inputs(7)
    found, expected = (
        transform(functools.partial(small, scan))(*args) for scan in (jaxckpt.scan, lax.scan)
    )
    assert_close(found, expected)


def test_length_alone_and_a_python_scalar_carry():
    def step(carry, _):
        return carry + jnp.float16(0.5), carry

    assert_close(jaxckpt.scan(step, 0, length=11), lax.scan(step, 0, length=11))


def test_the_step_is_traced_once_per_call():
    rates = []

    def step(carry, x):
        rates.append(len(rates) + 1)
        return carry + rates[-1] * x, None

    totals = [jaxckpt.scan(step, jnp.zeros(()), jnp.ones(11))[0] for _ in range(2)]
    assert rates == [1, 2]
    assert totals == [11, 22]


@pytest.mark.parametrize(
    ("xs", "length", "message"),
    [
        (None, None, "no values to scan over"),
        ((np.ones(3), np.ones(4)), None, "different leading axis"),
        (np.ones(3), 4, "disagrees"),
    ],
)
def test_bad_lengths(xs, length, message):
    with pytest.raises(ValueError, match=message):
        jaxckpt.scan(lambda c, x: (c, None), 0.0, xs, length)


@pytest.mark.parametrize("length", [10_000, 10_007])
@pytest.mark.parametrize("argnums", [0, (0, 2)])
def test_twenty_times_less_memory_than_a_checkpoint_per_step(length, argnums):
    per_step = carries_held(lambda f, *a: lax.scan(jax.checkpoint(f), *a), length, argnums)
    assert 20 * carries_held(jaxckpt.scan, length, argnums) <= per_step


@pytest.mark.skipif(
    getattr(jax.config, "jax_remat3", False), reason="its barriers keep a block of xs"
)
@pytest.mark.parametrize(("length", "checkpoints"), [(1009, 32), (4096, 24)])
def test_checkpoints_bounds_the_memory(length, checkpoints):
    held = carries_held(functools.partial(jaxckpt.scan, checkpoints=checkpoints), length)
    # Each level also has a running carry and its gradient.
    assert held <= 2 * checkpoints


@pytest.mark.parametrize(("checkpoints", "passes"), [(1000, 4), (None, 5), (30, 6)])
def test_each_level_costs_one_forward_pass(checkpoints, passes):
    traced = trace_large(functools.partial(jaxckpt.scan, checkpoints=checkpoints), 1000)
    assert flops(traced.jaxpr.jaxpr) == passes * 1000 * 2 * 64 * 8 * 8


def test_effects_happen_once():
    seen = []

    def loss(w, counter):
        def step(carry, x):
            jax.debug.callback(lambda x: seen.append(int(x)), x)
            counter[...] += 1
            return jnp.sin(carry * w) + counter[...], None

        return jaxckpt.scan(step, 1.0, jnp.arange(9))[0]

    def pure(w):
        return lax.scan(lambda c, x: (jnp.sin(c * w) + x, None), 1.0, jnp.arange(1, 10))[0]

    counter = jax.new_ref(jnp.int32(0))
    with pytest.warns(UserWarning, match="must run only once"):
        found = jax.grad(loss)(0.3, counter)
    jax.effects_barrier()
    assert (sorted(seen), counter[...]) == (list(range(9)), 9)
    assert_close(found, jax.grad(pure)(0.3))
