"""Derivative rules that need not be linear, and effects. See `drawing.py`."""

import functools

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback

import jaxckpt
from tests.planner.fuzz import effects

# From a cotangent and its value. A part of the cotangent, or a multiple, gives another answer.
_BACKWARD = [
    lambda g, x: jnp.clip(g, -1e-3, 1e-3),
    lambda g, x: g / (1e-2 + jnp.abs(g).max()),
    lambda g, x: g / (1e-2 + jnp.abs(g).sum(-1, keepdims=True)),
    lambda g, x: jnp.tanh(100 * g) / 100,
    lambda g, x: g + x / 100,
    lambda g, x: jnp.abs(g),
    lambda g, x: jnp.maximum(g, 0) * x,
    lambda g, x: jnp.where(g * x > 0, g, 0),
    lambda g, x: jnp.pad(g, ((0, 0), (1, 0), (0, 0)), constant_values=0.01)[:, :-1],
    lambda g, x: g.at[:, 0].set(0.01),
    lambda g, x: lax.cummax(g, 1),
    lambda g, x: lax.cond(jnp.abs(g).max() > 1e-2, lambda: g / 2, lambda: g),
    lambda g, x: lax.scan(lambda c, row: (jnp.tanh(9 * c) / 9 + row,) * 2, g[0], g)[1],
    # These are linear, but mix the examples, or ignore the cotangent.
    lambda g, x: g - g.mean(0) / 2,
    lambda g, x: g[::-1],
    lambda g, x: x / 100,
]


def _with_backward(backward, forward=jnp.sin):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (forward(x), x), lambda x, g: (backward(g, x),))
    return function


def backward_rule(draw, h):
    return _with_backward(draw.choice(_BACKWARD))(h)


def our_backward_rule(draw, h):
    backward = draw.choice(_BACKWARD)

    @jaxckpt.custom_vjp
    def function(ctx, x):
        ctx.save(x=x)
        return jnp.sin(x)

    function.backward(lambda ctx, g: backward(g, ctx.saved.x))
    return function(h)


def rule_of_two_results(draw, h):
    """The two cotangents meet, so neither may come before the other."""
    backward = draw.choice(_BACKWARD)
    function = jax.custom_vjp(lambda x: (x, x.mean(0)))
    function.defvjp(lambda x: ((x, x.mean(0)), x), lambda x, gs: (backward(gs[0] + gs[1], x),))
    same, mean = function(h)
    return same * jnp.cos(mean)


def forward_rule(draw, h):
    """Under a derivative it has another value too."""
    function, axis = jax.custom_jvp(jnp.sin), draw.randrange(3)
    function.defjvp(lambda xs, ts: (jnp.tanh(*xs), ts[0] * xs[0].max(axis, keepdims=True)))
    return function(h)


def _somewhere(draw, effect, h):
    """`effect` sees a value, in the function or in its forward rule, or else a cotangent."""

    def passed(x, *_):
        effect(lax.stop_gradient(x))
        return x

    return draw.choice([passed, _with_backward(passed), _with_backward(jnp.multiply, passed)])(h)


def callback(draw, h):
    ordered, call = draw.random() < 0.5, draw.choice([jax.debug.callback] * 3 + [_io_callback])
    note = functools.partial(effects.note, draw.randrange(1000), ordered)
    seen = draw.choice([lambda x: x, lambda x: jnp.abs(x).mean()])
    return _somewhere(draw, lambda x: call(note, seen(x), ordered=ordered), h)


def _io_callback(function, x, *, ordered):
    io_callback(function, None, x, ordered=ordered)


def answer_of_the_host(draw, h):
    """It takes the whole array, so a slice would get another answer."""
    shape = jax.ShapeDtypeStruct(h.shape, h.dtype)
    method = {"vmap_method": "sequential"}
    return h * jax.pure_callback(_centred, shape, lax.stop_gradient(h), **method)


def _centred(x):
    return np.asarray(x) - np.asarray(x).mean()


def ref_write(draw, h):
    """What is written depends on what was there, so the order of writes shows."""

    def write(x):
        effects.tally()[0] = effects.tally()[0] / 2 + jnp.abs(x).mean()
        effects.tally()[1] += 1

    h = _somewhere(draw, write, h)
    return h * jnp.cos(effects.tally()[0]) if draw.random() < 0.5 else h


def ref_of_its_own(draw, h):
    ref = jax.new_ref(h)
    ref[draw.randrange(len(h))] = jnp.cos(h[0])
    ref[...] += jnp.sin(h)
    return ref[...]


OPERATIONS = [backward_rule, our_backward_rule, rule_of_two_results, forward_rule]
EFFECTS = [callback, answer_of_the_host, ref_write, ref_of_its_own]
