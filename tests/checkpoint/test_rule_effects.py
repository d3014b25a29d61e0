"""An effect that only a derivative rule has happens as often as in the plain code."""

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

import jaxckpt


def by_forward_rule(effect):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (effect(x), (jnp.sin(x), jnp.cos(x)))[1], lambda c, g: (c * g,))
    return sine


def by_jvp_rule(effect):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda x, t: (effect(*x), (jnp.sin(*x), jnp.cos(*x) * t[0]))[1])
    return sine


def by_symbolic_rule(effect):
    def forward(x):
        effect(x.value)
        return jnp.sin(x.value), jnp.cos(x.value)

    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(forward, lambda c, g: (c * g,), symbolic_zeros=True)
    return sine


def in_scan(scan):
    return lambda f: lambda x: scan(lambda c, _: (f(c), None), x, length=4)[0]


def in_while_loop(f):
    def step(state):
        return state[0] + 1, f(state[1])

    def run(x):
        return jaxckpt.while_loop(lambda state: state[0] < 4, step, (0, x), max_steps=4)[1]

    return run


# Each has what stands for it in plain code, and ours.
WRAPPERS = {
    "checkpoint": (lambda f: f, jaxckpt.checkpoint),
    "jit in a checkpoint": (jax.jit, lambda f: jaxckpt.checkpoint(jax.jit(f))),
    "scan": (in_scan(lax.scan), in_scan(jaxckpt.scan)),
    "while_loop": (in_scan(lax.scan), in_while_loop),
}
EFFECTS = {
    "debug": lambda note, x: jax.debug.callback(note, x),
    "io": lambda note, x: io_callback(note, None, x, ordered=True),
}


def run(wrap, rule, effect):
    calls = []
    sine = rule(lambda x: EFFECTS[effect](lambda _: calls.append(1), x))
    found = jax.jit(jax.value_and_grad(wrap(lambda x: sine(x) ** 2)))(jnp.float32(1))
    jax.block_until_ready(found), jax.effects_barrier()
    return found, len(calls)


@pytest.mark.filterwarnings("ignore:This loop has a host callback")
@pytest.mark.parametrize(
    "wrapper, rule, effect",
    [
        *((name, rule, "debug") for name in WRAPPERS for rule in (by_forward_rule, by_jvp_rule)),
        ("checkpoint", by_forward_rule, "io"),
    ],
)
def test_it_runs_once(wrapper, rule, effect):
    (plain, expected), (ours, count) = (run(wrap, rule, effect) for wrap in WRAPPERS[wrapper])
    assert count == expected > 0
    np.testing.assert_allclose(ours, plain, rtol=1e-5)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_rule_that_cannot_be_tried_is_refused(wrapper):
    with pytest.raises(ValueError, match=r"forward rule forward at .* has a side effect"):
        run(WRAPPERS[wrapper][1], by_symbolic_rule, "debug")


def test_a_rule_that_raises_does_not_stop_the_forward_pass():
    def refuse(_):
        raise RuntimeError("no derivative")

    function = jaxckpt.checkpoint(by_forward_rule(refuse))
    np.testing.assert_allclose(jax.jit(function)(1.0), np.sin(1.0), rtol=1e-6)
    with pytest.raises(RuntimeError, match="no derivative"):
        jax.grad(function)(1.0)


def cube_with(effect):
    @jaxckpt.custom_vjp
    def cube(ctx, x):
        effect()
        ctx.save(square=x * x)
        return x**3

    cube.backward(lambda ctx, g: {"x": 3 * ctx.saved.square * g})
    return cube


def test_a_second_derivative_of_our_custom_vjp_does_not_repeat_a_callback():
    calls = []
    cube = cube_with(lambda: jax.debug.callback(lambda: calls.append(1)))
    assert jax.grad(jax.grad(cube))(2.0) == 12
    jax.effects_barrier()
    assert calls == [1]


def test_a_second_derivative_that_would_repeat_a_write_is_refused():
    count = jax.new_ref(0)
    cube = cube_with(lambda: jax.ref.set(count, ..., count[...] + 1))
    with pytest.raises(TypeError, match="would repeat a side effect: a write to a ref"):
        jax.grad(jax.grad(cube))(2.0)
