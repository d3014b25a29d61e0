"""No comparison mixes a kept value with a recomputed one, which may have been rounded otherwise."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

import jaxckpt
from jaxckpt import checkpoint, name
from jaxckpt.policies import dots, names, offload, smaller_than

X = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (3, 33)), jnp.float32)
_runs = itertools.count()


def _round(x):
    """Makes the same values smaller by a few last bits each time."""
    return x * np.float32(1 - 2e-7 * next(_runs))


drift = Primitive("drift")
drift.def_impl(_round)
drift.def_abstract_eval(lambda x: x)
ad.deflinear2(drift, lambda g, _: [g])


@pytest.fixture(autouse=True)
def _start_without_drift():
    global _runs
    _runs = itertools.count()


@jaxckpt.custom_vjp
def our_pool(ctx, h):
    ctx.save(h=h, top=name(h.max(1, keepdims=True), "kept"))
    return ctx.saved.top


our_pool.backward(lambda ctx, g: {"h": g * (ctx.saved.h == ctx.saved.top)})


@jax.custom_vjp
def their_pool(h, top):
    return top


their_pool.defvjp(lambda h, top: (top, (h, top)), lambda s, g: (g * (s[0] == s[1]), None))


def top(h):
    return name(h.max(1, keepdims=True), "kept")


def scanned(h):
    return lax.scan(lambda best, row: (best, row * (row == best)), top(h).max(), h)[1]


PROGRAMS = {
    "pooling": top,
    "equal to the maximum": lambda h: h * (h == top(h)),
    "top k": lambda h: jnp.where(h >= name(lax.top_k(h, 2)[0][:, -1:], "kept"), h, 0),
    "median": lambda h: h * (h >= name(jnp.median(h, 1, keepdims=True), "kept")),
    "rank of a label": lambda h: h * (h >= name(h[:, :1], "kept")),
    "bins": lambda h: h * (4 + (h - top(h)) * 4).astype(int),
    "a kept copy": lambda h: h * (name(h, "kept") == h.max(1, keepdims=True)),
    "across calls": lambda h: jax.jit(lambda h, m: h * (h == m))(h, jax.jit(top)(h)),
    "cond": lambda h: lax.cond(h[0, 0] > 0, lambda h, m: h * (h == m), jnp.add, h, top(h)),
    "scan": scanned,
    "our rule": our_pool,
    "jax's rule": lambda h: their_pool(h, top(h)),
}


def assert_exact(program, wrap):
    expected = jax.grad(lambda x: (program(jnp.sin(x)) ** 2).sum())(X)
    found = jax.grad(wrap(lambda x: (program(drift.bind(jnp.sin(x))) ** 2).sum()))(X)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    "policy", [names("kept"), offload(names("kept")), smaller_than(100)], ids=repr
)
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_kept_value_meets_no_recomputed_source(program, policy):
    assert_exact(program, checkpoint(policy=policy))


def keeps_maxima(primitive, *_, **__):
    return primitive.name in ("max", "reduce_max", "scatter-max")


@pytest.mark.parametrize(
    "program",
    [
        lambda h: h.max(1),
        lambda h: jnp.maximum(h, 0.95),
        lambda h: jnp.zeros(4).at[jnp.arange(33) % 4].max(h[0]),
    ],
    ids=["reduce", "elementwise", "scatter"],
)
@pytest.mark.parametrize(
    "wrap",
    [checkpoint(policy=keeps_maxima), lambda f: jax.checkpoint(f, policy=smaller_than(20))],
    ids=["their policy", "their checkpoint"],
)
def test_the_derivative_of_a_maximum_finds_it_again(program, wrap):
    assert_exact(program, wrap)


@pytest.mark.parametrize(
    "program",
    [
        lambda h: jnp.exp(h - top(h)),
        lambda h: jax.nn.relu(h - name(h.mean(1, keepdims=True), "kept")),
        lambda h: jnp.sin(jax.nn.relu(top(h))) * h,
    ],
    ids=["no comparison", "a sum", "the kept value alone"],
)
def test_a_value_that_ties_with_nothing_stays_kept(program):
    fun = checkpoint(lambda x: program(jnp.sin(x)), policy=names("kept") | dots)
    residuals = jax.make_jaxpr(lambda x: jax.vjp(fun, x)[1])(X).out_avals
    assert (3, 1) in [aval.shape for aval in residuals]
