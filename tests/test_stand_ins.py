"""Each stand-in takes the arguments of what it stands in for, with their meaning."""

import inspect

import jax
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn
from flax.core import DenyList
from jax import lax
from jax import numpy as jnp

import jaxckpt
from tests.checkpoint.compare import assert_same

X = jnp.linspace(-1, 1, 12).reshape(3, 4)
KEY = jax.random.key(1, impl="unsafe_rbg")  # It compiles faster than the default.
# Ours, theirs, and our released names for their first arguments.
PAIRS = {
    "checkpoint": (jaxckpt.checkpoint, jax.checkpoint, ()),
    "grad": (jaxckpt.grad, jax.grad, ("loss",)),
    "value_and_grad": (jaxckpt.value_and_grad, jax.value_and_grad, ("loss",)),
    "scan": (jaxckpt.scan, lax.scan, ()),
    "while_loop": (jaxckpt.while_loop, lax.while_loop, ("cond", "body", "init")),
    "linen": (jaxckpt.linen.checkpoint, nn.remat, ()),
    "nnx": (jaxckpt.nnx.checkpoint, nnx.remat, ("target",)),
    "attention": (jaxckpt.layers.attention, jax.nn.dot_product_attention, ("q", "k", "v")),
}


@pytest.mark.parametrize("name", PAIRS)
def test_signature(name):
    *functions, renamed = PAIRS[name]
    ours, theirs = (inspect.signature(f).parameters for f in functions)
    assert not set(theirs) - set(ours)
    mine, stock = (
        [p.name for p in each.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
        for each in (ours, theirs)
    )
    assert mine == [*renamed, *stock[len(renamed) :]]
    for p in theirs.values():
        if isinstance(p.default, bool | int | tuple | None):
            assert ours[p.name].default == p.default, p.name


def test_the_other_names_reach_the_same_arguments():
    named = {"cond_fun": lambda x: x < 9, "body_fun": lambda x: 2 * x, "init_val": 1}
    assert jaxckpt.while_loop(**named, max_steps=9) == 16
    assert jaxckpt.nnx.checkpoint(f=jnp.negative)(1.0) == -1
    named = {"query": X[None], "key": X[None] ** 2, "value": X[None] + 1}
    assert_same(*(jax.jit(f)(**named) for f in PAIRS["attention"][:2]))


@pytest.mark.parametrize("unroll", [2, True])
def test_scan_unrolls_its_innermost_loop(unroll):
    def loss(w, scan):
        return scan(
            lambda h, x: (jnp.sin(w * h + x), None), X[0, 0], X.ravel(), None, True, unroll
        )[0]

    found = (jax.jit(jax.grad(loss), static_argnums=1)(0.9, s) for s in (jaxckpt.scan, lax.scan))
    assert_same(*found)
    traced = str(jax.make_jaxpr(loss, static_argnums=1)(0.9, jaxckpt.scan))
    assert traced.count("unroll=1") == 1 and traced.count("unroll=") == 2


class Curious(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "size", x.sum())
        seen = self.has_variable("cache", "k") + 2 * self.has_rng("noise")
        return nn.Dropout(0.5, deterministic=False)(jnp.sin(nn.Dense(2)(x))) + seen

    def other(self, x):
        return x * self.has_rng("noise")


@pytest.mark.parametrize(
    "keywords",
    [
        {"variables": True, "rngs": True, "concrete": False, "methods": None},
        {"variables": ["params", "losses"]},
        {"variables": DenyList(["losses"]), "rngs": "dropout"},
        {"methods": {"__call__": {"variables": "params"}, "other": {"rngs": False}}},
    ],
    ids=["defaults", "variables", "rngs", "methods"],
)
def test_linen_hides_what_remat_hides(keywords):
    rngs = {"dropout": KEY, "noise": KEY}
    params = {"Dense_0": {"kernel": X[:2].T, "bias": X[0, :2]}}

    def run(wrap):
        model = wrap(Curious, **keywords)()

        def loss(params):
            variables = {"params": params, "cache": {"k": X}}
            y, updates = model.apply(variables, X, rngs=rngs, mutable="losses")
            return y.sum() + model.apply({}, X + 1, rngs=rngs, method="other").sum(), updates

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(params)

    assert_same(run(jaxckpt.linen.checkpoint), run(nn.remat))


def test_linen_refuses_what_remat_refuses():
    variables = {"params": {"kernel": X[:2].T, "bias": X[0, :2]}}
    with pytest.raises(errors.ScopeCollectionNotFound):
        jaxckpt.linen.checkpoint(nn.Dense, variables=False)(2).apply(variables, X)
    with pytest.raises(NotImplementedError, match="concrete=True"):
        jaxckpt.linen.checkpoint(nn.Dense, concrete=True)


@pytest.mark.parametrize(("graph", "updates"), [(True, True), (True, False), (False, False)])
def test_nnx_changes_what_remat_changes(graph, updates):
    def loss(norm):
        norm.marked = True
        return jnp.sin(norm(X)).sum()

    def run(wrap):
        norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
        step = nnx.grad(
            wrap(loss, graph=graph, graph_updates=updates), graph=True, graph_updates=True
        )
        return jax.tree.leaves(step(norm)), np.asarray(norm.mean[...]), hasattr(norm, "marked")

    assert_same(run(jaxckpt.nnx.checkpoint), run(nnx.remat))
