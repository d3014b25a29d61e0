import functools

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt._loops import reversal


def power(x, steps, **options):
    """x ** min(steps, max_steps), whose derivatives are known."""
    loop = jaxckpt.while_loop(
        lambda c: c[0] < steps, lambda c: (c[0] + 1, c[1] * x), (0, 1), **options
    )
    return loop[1]


@pytest.mark.parametrize(
    ("max_steps", "checkpoints"), [(0, None), (1, None), (13, None), (13, 13), (47, "min")]
)
def test_stops_at_the_condition_or_the_bound(max_steps, checkpoints):
    run = jax.jit(
        jax.value_and_grad(lambda x, n: power(x, n, max_steps=max_steps, checkpoints=checkpoints))
    )
    for steps in range(max_steps + 3):
        n = min(steps, max_steps)
        np.testing.assert_allclose(run(1.1, steps), (1.1**n, n * 1.1 ** (n - 1)), rtol=1e-5)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.grad])
def test_second_derivative(outer):
    second = jax.jit(outer(jax.grad(lambda x: power(x, 5, max_steps=9))))
    np.testing.assert_allclose(second(2.0), 5 * 4 * 2.0**3)


def test_vmap_keeps_finished_lanes_out_of_the_gradient():
    def logs(scale, x):
        # One more step after the last would take the root of a negative number.
        return jaxckpt.while_loop(lambda x: x > 0, lambda x: scale * x**0.5 - 2, x, max_steps=9)

    def plain(scale, x):
        while x > 0:
            x = scale * x**0.5 - 2
        return x

    xs = np.array([[-1.0, 2.0], [30.0, 9000.0]], np.float32)
    batched = jax.vmap(jax.vmap(logs, (None, 0)), (None, 0))
    found = jax.jit(jax.grad(lambda s, xs: batched(s, xs).sum(), (0, 1)))(1.0, xs)
    expected = jax.grad(lambda s, xs: sum(plain(s, x) for x in xs.ravel()), (0, 1))(1.0, xs)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    "orders",
    [(jax.grad, jax.jacfwd), (jax.grad, jax.grad, jax.grad), (jax.grad, jax.jacfwd, jax.grad)],
    ids=["reverse of forward", "reverse thrice", "mixed"],
)
def test_other_orders(orders):
    fun = functools.partial(power, steps=5, max_steps=5)
    for order in reversed(orders):
        fun = order(fun)
    np.testing.assert_allclose(jax.jit(fun)(2.0), {2: 160, 3: 240}[len(orders)])


def test_second_derivatives_of_arrays_and_constants():
    def loss(loop, w, x):
        def body(c):
            return c[0] + 1, jnp.tanh(c[1] @ w) + 0.1j * c[1]

        return jnp.abs(loop(body, (0, x + 0j))[1] ** 3).sum()

    def ours(body, init):
        return jaxckpt.while_loop(lambda c: c[0] < 4, body, init, max_steps=4)

    def plain(body, init):
        return lax.fori_loop(0, 4, lambda _, c: body(c), init)

    def penalty(loop, *args):
        grads = jax.grad(functools.partial(loss, loop), (0, 1))(*args)
        return sum((g**2).sum() for g in grads)

    args = jnp.array([[0.5, -0.3], [0.2, 0.9]]), jnp.array([0.7, -0.4])
    found = (jax.jit(jax.grad(functools.partial(penalty, f), (0, 1)))(*args) for f in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), *found)


@pytest.mark.parametrize(("max_steps", "slots"), [(2, 2), (3, 2), (9, 9), (70, 4), (300, 11)])
def test_every_step_is_undone_once_and_in_order(max_steps, slots):
    @jax.jit
    def undone(steps):
        def step(carry):
            return [carry[1] + 1 < steps, carry[1] + 1]

        def back(carry, state):
            return state[0].at[state[1]].set(carry[1]), state[1] + 1

        _, tape = reversal.record(step, [steps > 0, jnp.int32(0)], max_steps, slots)
        return reversal.unwind(step, back, tape, (jnp.zeros(max_steps, int), 0), max_steps)

    for steps in range(max_steps + 1):
        seen, count = jax.device_get(undone(steps))
        assert seen[:count].tolist() == list(reversed(range(steps)))


@pytest.mark.parametrize("max_steps", [10**6, 2**31, 10**30])
def test_a_generous_bound_costs_no_steps_and_no_memory(max_steps, monkeypatch):
    # The callback only counts the steps. A loop that knew of it would keep every carry.
    monkeypatch.setattr("jaxckpt._loops.bounded.runs_effects", lambda loop: False)
    calls = []

    @jax.custom_jvp
    def counted(x):
        return x

    @counted.defjvp
    def _(primals, tangents):
        jax.debug.callback(lambda: calls.append(1))
        return primals[0], tangents[0]

    def loss(x):
        halve = lambda x: counted(x) / 2  # noqa: E731
        return jaxckpt.while_loop(lambda x: x[0] > 1, halve, x, max_steps=max_steps).sum()

    x = jnp.full(1024, 10.0)
    step = jax.jit(jax.grad(loss)).lower(x).compile()
    np.testing.assert_array_equal(step(x), 1 / 16)
    jax.effects_barrier()
    assert len(calls) == 4 and working_memory(step) <= 40 * x.nbytes


def test_steps_are_counted_past_one_word(monkeypatch):
    monkeypatch.setattr(reversal, "REVERSIBLE", 8)
    step = jax.jit(jax.value_and_grad(lambda x, n: power(x, n, max_steps=19)))
    np.testing.assert_allclose(step(2.0, 7), (2**7, 7 * 2**6))
    assert jax.jit(lambda x, n: power(x, n, max_steps=19))(2.0, 30) == 2**19
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="too many for a gradient"):
        jax.block_until_ready(step(2.0, 30))


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_infinite_derivatives_that_are_not_needed_stay_out(derivative):
    def settle(x):
        def body(carry):
            time, z, _ = carry
            new = x * (1 + jnp.sqrt(jnp.minimum(time, 1)))
            return time + 1, new, jnp.sqrt(jnp.square(new - z))

        return jaxckpt.while_loop(lambda c: c[2] > 0, body, (0.0, 0.0, 1.0), max_steps=9)[1]

    assert jax.jit(derivative(settle))(3.0) == 2


@pytest.mark.slow
@pytest.mark.parametrize("around", [jax.checkpoint, jaxckpt.checkpoint, lambda f: f])
def test_inside_a_scan_with_a_key_in_the_carry(around):
    key = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default.

    def loss(loop, w):
        def body(c):
            new = jax.random.fold_in(c[1], c[0])
            return c[0] + 1, new, jnp.sin(w * c[2]) + jax.random.key_data(new)[0] % 7

        # One loop does not depend on the scan's carry, and JAX moves it out of the scan.
        def step(x, _):
            return sum(loop(body, (0, key, start))[2] for start in (x, w)), None

        return lax.scan(around(step), w, length=2)[0]

    def ours(body, init):
        return jaxckpt.while_loop(lambda c: c[0] < 3, body, init, max_steps=3)

    def plain(body, init):
        return lax.fori_loop(0, 3, lambda _, c: body(c), init)

    found = (jax.jit(jax.grad(functools.partial(loss, f)))(jnp.float32(0.7)) for f in (ours, plain))
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_a_host_callback_runs_once_a_step():
    drawn = []

    def draw():
        drawn.append(np.float32(len(drawn) + 2))
        return drawn[-1]

    def body(x):
        return x * io_callback(draw, jax.ShapeDtypeStruct((), np.float32))

    with pytest.warns(UserWarning, match="must run only once"):
        grad = jax.grad(lambda x: jaxckpt.while_loop(lambda x: x < 20, body, x, max_steps=9))(1.0)
    assert (grad, drawn) == (24, [2, 3, 4])


def test_result_types_are_those_of_lax():
    args = (lambda c: c["n"] < 3, lambda c: {"n": c["n"] + 1, "x": c["x"] + jnp.float16(1)})
    found = jaxckpt.while_loop(*args, {"n": 0, "x": 0}, max_steps=8)
    expected = lax.while_loop(*args, {"n": 0, "x": 0})
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_steps=-1 must be at least 0"):
        power(2.0, 3, max_steps=-1)
    with pytest.raises(TypeError, match="make it a static argument"):
        jax.jit(lambda n: power(2.0, 3, max_steps=n))(5)
    with pytest.raises(TypeError, match="boolean scalar"):
        jaxckpt.while_loop(lambda x: x > 0, jnp.sin, jnp.ones(2), max_steps=3)
