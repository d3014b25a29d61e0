"""Attention with its layout, masks and softmax drawn, and a derivative changed somewhere in it.

A fused kernel has the true derivative. So it must not take the place of attention whose scores,
weights or values have a `stop_gradient` or a rule of their own, unless that still applies.
"""

import functools
import random

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from tests.planner.attention import styles

PLACES = "queries", "keys", "values", "products", "bias", "scores", "peak", "total", "weights"


def _backward(rule, forward=lambda x: x):
    def change(x):
        function = jax.custom_vjp(lambda x: x)
        function.defvjp(lambda x: (forward(x), x), lambda x, g: (rule(g, x),))
        return function(x)

    return change


def _halved_tangent(x):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda xs, ts: (xs[0], ts[0] / 2))
    return function(x)


CHANGES = {
    "stopped": lax.stop_gradient,
    "half stopped": lambda x: x / 2 + lax.stop_gradient(x) / 2,
    "halved tangent": _halved_tangent,
    "clipped": _backward(lambda g, x: jnp.clip(g, -1e-4, 1e-4)),
    "normalized": _backward(lambda g, x: g / (1 + 100 * jnp.abs(g).max())),
    "doubled": _backward(lambda g, x: 2 * g),
    "negated": _backward(lambda g, x: -g),
    "shifted": _backward(lambda g, x: g + 1e-4),
    "gated": _backward(lambda g, x: jnp.where(x > 0.1, g, 0)),
    "triangular": _backward(lambda g, x: jnp.tril(g)),
    "reversed": _backward(lambda g, x: g[..., ::-1]),
    "transposed": _backward(lambda g, x: g.mT if g.shape[-1] == g.shape[-2] else g[::-1]),
    "halved forward": _backward(lambda g, x: g, lambda x: x / 2),
    "unchanged": _backward(lambda g, x: g),
}


def _visible(draw, real, queries, keys):
    """A mask on (batch, heads, queries, keys), and whether it shows each query its own key."""
    count = draw.choice([jnp, jnp, np]).arange
    i, j = count(queries).reshape(1, 1, -1, 1), count(keys).reshape(1, 1, 1, -1)
    reach, part = draw.randint(1, 9), jnp.cumsum(real, 1)[:, None] // 4
    own = [
        lambda: i >= j,
        lambda: i - j > -1,
        lambda: i <= j,
        lambda: i + reach >= j,
        lambda: abs(i - j) < reach,
        lambda: (i >= j) & (i < j + reach),
        lambda: (i >= j) | (j < reach),
        lambda: (i - j) % 2 == 0,
        lambda: i // reach >= j // reach,
        lambda: part[..., :queries, None] == part[..., None, :keys],
    ]
    others = [
        lambda: real[:, None, None, :keys],
        lambda: real[:, None, None, :keys] & (i >= j),
        lambda: real[:, None, None, :keys] & real[:, None, :queries, None],
        lambda: j < real.sum(1).reshape(-1, 1, 1, 1),
        lambda: real[:, None, :queries, None],
        lambda: i > j + draw.randint(0, 2),
    ]
    has_own = draw.random() < 0.5
    return draw.choice(own if has_own else others)(), has_own and queries <= keys


def _hidden(draw, scores, visible, *, all_see):
    """Where a query sees no key, a fill of infinity is NaN, and an added one rounds the scores."""
    fill = draw.choice([-1e30, -1e30, -1e9, -1e9, *([-1e4, -jnp.inf] * all_see), -9.0])
    added = [
        lambda: scores + jnp.where(visible, 0, fill).astype(scores.dtype),
        lambda: scores - jnp.asarray(~visible, scores.dtype) * min(-fill, 1e30),
    ]
    chosen = [
        lambda: jnp.where(visible, scores, fill),
        lambda: jnp.where(~visible, fill, scores),
        lambda: jnp.minimum(scores, jnp.where(visible, 99, fill)),
        lambda: jnp.where(visible * 1.0 == 0, fill, scores),
    ]
    return draw.choice(chosen + added)()


def _softmax(draw, scores, axis, changes):
    at = functools.partial(_changed, changes=changes)

    def by_hand(normalized):
        exp = jnp.exp(scores - at("peak", scores.max(axis, keepdims=True)))
        return normalized(exp, at("total", exp.sum(axis, keepdims=True)))

    own = [lambda: by_hand(jnp.divide), lambda: by_hand(lambda exp, total: exp * (1 / total))]
    others = [lambda: jax.nn.softmax(scores, axis)] * 6
    others += [lambda: jnp.exp(jax.nn.log_softmax(scores, axis))]
    return draw.choice(own if {"peak", "total"} & changes.keys() else own + others)()


def _changed(place, x, *, changes):
    return CHANGES[changes[place]](x) if place in changes else x


def _attend(seed, changes, q, k, v, real):
    draw, at = random.Random(seed), functools.partial(_changed, changes=changes)
    # The same array may have two roles, and there may be fewer keys than queries.
    k, v = draw.choice([(k, v)] * 4 + [(k, k), (q, q), (q, v), (k[:, :, :1], v[:, :, :1])])
    queries, keys = q.shape[1], q.shape[1] - draw.choice([0, 0, 0, 3])
    q, k, v = at("queries", q), at("keys", k[:, :keys]), at("values", v[:, :keys])
    k, v = (_for_each_head(draw, x, q.shape[2]) for x in (k, v))
    layout = draw.choice(["bhqk", "bhqk", "".join(draw.sample("bhqk", 4))])
    order = ["bhqk".index(axis) for axis in layout]
    factors = [1.0] * 4
    factors[draw.randrange(4)] = 0.4

    def scaled(x, place):
        return x if factors[place] == 1 else jnp.multiply(*draw.sample([x, factors[place]], 2))

    scores = jnp.einsum(f"bqhd,bkhd->{layout}", scaled(q, 0), scaled(k, 1))
    scores, all_see = scaled(at("products", scores), 2), True
    stages = draw.choice([[], ["mask"], ["mask"], ["mask"], ["mask", "mask"], ["mask", "bias"]])
    for stage in sorted({"bias"} & changes.keys()) + draw.sample(stages, len(stages)):
        if stage == "bias":
            bias = jnp.sin(q[:, None, :, 0, :1] + k[:, None, None, :, 0, 1])
            bias = bias[tuple(draw.choice([slice(None), slice(None), slice(1)]) for _ in range(3))]
            scores = draw.choice([jnp.add, jnp.subtract])(scores, at("bias", bias).transpose(order))
        else:
            visible, has_own = _visible(draw, real, queries, keys)
            all_see &= has_own
            scores = _hidden(
                draw, scores, visible.transpose(order), all_see=all_see and not changes
            )
    scores = at("scores", scaled(scores, 3))
    weights = at("weights", _softmax(draw, scores, layout.index("k"), changes))
    out = jnp.einsum(f"{layout},bkhd->bqhd", weights, v)
    if draw.random() < 0.1:
        out += jnp.einsum(f"bkhd,{layout}->bqhd", jnp.cos(k), weights)
    return out


def _for_each_head(draw, x, heads):
    times = heads // x.shape[2]
    return draw.choice([jnp.repeat(x, times, 2)] * 3 + [jnp.tile(x, (1, 1, times, 1))])


def drawn(seed, changes=None):
    """The name of some attention, and a function like those in `styles`."""
    draw = random.Random(f"attention {seed}")
    if changes is None and draw.random() < 0.25:
        name, (attend, _) = draw.choice(list((styles.PROVED | styles.UNPROVEN).items()))
        return name, attend
    if changes is None:
        places = draw.sample(PLACES, draw.choice([0, 0, 1, 1, 1, 2]))
        changes = {place: draw.choice(["stopped", *CHANGES]) for place in places}
    name = ", ".join(f"{change} {place}" for place, change in changes.items())
    return name, functools.partial(_attend, seed, changes)


def layer_of(name, attend):
    """A layer whose last argument is a key, or else says which tokens are real."""

    def layer(x, other, w, key):
        q = jnp.tanh(x @ w["up"]).reshape(*x.shape[:2], 4, -1)
        k, v = jnp.split((other @ w["up"]).reshape(q.shape), 2, 2)
        real = key if key.dtype == bool else _some_real(x)
        return x + attend(q, k / 2, v, real).reshape(*x.shape[:2], -1) @ w["up"].T

    layer.__name__ = f"attention[{name}]"
    return layer


def _some_real(x):
    return jnp.asarray(np.random.default_rng(0).random(x.shape[:2]) < 0.6)
