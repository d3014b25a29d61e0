"""Each split that a rule claims, checked by running the primitive on two halves."""

import dataclasses
import functools
import math
import random

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir.ops import (
    ELEMENTWISE,
    RULES,
    SUM,
    VIEWS,
    calls,
    control,
    kernels,
    resized_params,
    rule,
    splits,
)
from jaxckpt._planner.ir.ops.unsliced import REASONS
from jaxckpt._planner.solve.microbatches import separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import normal, quickly

INDEX = np.array([[3, 1], [0, 0], [2, 5], [1, 4]])
NHWC = ("NHWC", "HWIO", "NHWC")
linalg = lax.linalg


def positive(x):
    """A batch of positive definite matrices."""
    return x @ x.mT / 4 + jnp.eye(x.shape[-2])


def factorizations(x):
    a = lax.stop_gradient(positive(x))
    packed, taus = jnp.linalg.qr(a, mode="raw")
    values = (
        jnp.linalg.svd(a, compute_uv=False),
        abs(jnp.linalg.eigvals(a)),
        linalg.householder_product(packed.mT, taus),
        linalg.qr(a, pivoting=True)[1],
        linalg.schur(a)[0],
        linalg.hessenberg(a)[0],
        linalg.tridiagonal(a)[0],
    )
    return x * sum(value.sum() for value in values)


def keys_by_row(x):
    def draw(seed):
        key = jax.random.fold_in(jax.random.key(seed), seed)
        key = jax.random.wrap_key_data(jax.random.key_data(jax.random.split(key))[1])
        return jax.random.uniform(key, x.shape[1:])

    return x * jax.vmap(draw)(jnp.arange(len(x)))


def declared(x):
    kernel = jaxckpt.sliceable(lambda x, w: jnp.tanh(x @ w), "... _, _ m -> ... m", summed="... m")
    return kernel(x, x[0, 0].T @ x[0, 1]) * 2


# Each is applied to an array of four axes, and is differentiated too.
CASES = {
    "elementwise": lambda x: jnp.where(x > 0, x * x[:1, :, :1], jnp.exp(x)),
    "reshape": lambda x: x.reshape(2, -1, 1, 2 * x.shape[3]).transpose(1, 3, 0, 2).squeeze(3),
    "reductions": lambda x: x.max(1) * x.sum((0, 1)) + x.argmin(1) + x.cumsum(1)[:, -1],
    "dot": lambda x: jnp.einsum("abcd,aecd->abe", x, 2 * x),
    "conv": lambda x: lax.conv_general_dilated(
        x, x[:2, :2].swapaxes(2, 3), (1, 1), "SAME", None, None, NHWC
    ),
    "grouped conv": lambda x: lax.conv_general_dilated(
        x[..., :4], x[:2, :2], (2, 1), "SAME", None, None, NHWC, 2
    ),
    "pool": lambda x: (
        lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 1, 1), (1, 2, 1, 1), "SAME")
        + lax.reduce_window(x, 0.0, lax.add, (1, 3, 1, 1), (1, 2, 1, 1), "SAME")
    ),
    "slices": lambda x: jnp.concatenate(
        [x[:, ::-2], jnp.pad(x[:, 1:3], ((0, 0), (1, 0), (0, 0), (0, 0)))], 1
    ),
    "dynamic slices": lambda x: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(x, x.argmax() % 3, 2, 1), x.argmin() % 3, 1
    ),
    "stack": lambda x: (
        jnp.tile(jnp.stack(jnp.unstack(x, axis=2)[::-1], 1), (1, 2, 1, 1))
        * jnp.split(x, 2, 2)[0].swapaxes(1, 2)
    ),
    "gather": lambda x: (
        x[np.resize(INDEX, (len(x), 2)) % 4].sum(1)
        + jnp.take_along_axis(x, np.resize(INDEX, (len(x), 1, 1, 1)), 1)
    ),
    "scatter": lambda x: x.at[:, INDEX[0]].add(x[:, :2]).at[:, 2].set(x[:, 0] ** 2),
    "order": lambda x: jnp.sort(x, 1)[..., :2] * lax.top_k(x, 2)[0],
    "spectrum": lambda x: jnp.fft.irfft(jnp.fft.rfft2(x) ** 2),
    "extremes": lambda x: x.at[:, 1].max(x[:, 0]).at[:, 2].min(x[:, 3]).at[:, 4].subtract(x[:, 5]),
    "draws by row": keys_by_row,
    "draws": lambda x: x * jax.random.uniform(jax.random.key(0), x.shape),
    "selection": lambda x: (
        lax.approx_max_k(lax.stop_gradient(x), 2)[0].sum(-1)
        * lax.reduce(lax.stop_gradient(x), 0.0, lambda a, b: jnp.hypot(a, b), (3,))
        * x.sum(3)
    ),
    "solves": lambda x: (
        linalg.triangular_solve(jnp.linalg.cholesky(positive(x)), x, left_side=True, lower=True)
        + linalg.triangular_solve(positive(x.mT), x)
        + jnp.linalg.solve(positive(x), x)
    ),
    "bands": lambda x: linalg.tridiagonal_solve(
        x[..., 0].at[..., 0].set(0), 9 + x[..., 1], x[..., 2].at[..., -1].set(0), x
    ),
    "spectra": lambda x: (
        jnp.linalg.eigh(positive(x))[0] * jnp.linalg.slogdet(positive(x))[1][..., None]
    ),
    "factorizations": factorizations,
    "declared": declared,
}


@functools.cache
def traced(name):
    r = random.Random(name)
    x = normal(0, r.choice([4, 6]), r.choice([6, 8]), 2, r.choice([4, 6]))
    planning, target = prepare(lambda x: jnp.sin(CASES[name](x)).sum(), (x,), None, 0, False, None)
    return x, planning.program.graph, target


def test_every_rule_is_tried():
    """Those of fused kernels and of control flow have tests of their own."""
    graphs = (traced(name)[1] for name in CASES)
    nodes = ((node, graph) for graph in graphs for node in graph.nodes)
    tried = {rule(node.op).splits for node, graph in nodes if splits(node, graph.values)}
    elsewhere = {*kernels.RULES, *control.RULES, *calls.RULES, *REASONS, "transposed_reshape"}
    assert [op for op in RULES if rule(op).splits not in tried and op not in elsewhere] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_halves_make_the_whole(name):
    x, graph, target = traced(name)

    def bind(node, params, operands):
        if node.op == "sliceable":
            return params["kernel"](*operands)
        outs = node.eqn.primitive.bind(*operands, **node.eqn.primitive.get_bind_params(params))
        return outs if node.eqn.primitive.multiple_results else [outs]

    def pairs(x):
        inputs = (x, *target.constants.values())
        env = {
            **graph.literals,
            **dict(zip(graph.inputs, inputs, strict=True)),
            graph.cotangent: 1.0,
        }
        found, seen = [], set()
        for node in (graph.nodes[n] for n in (*graph.step.forward, *graph.step.backward)):
            env.update(
                zip(node.outs, bind(node, node.params, [env[v] for v in node.ins]), strict=True)
            )
            site = node.op, node.settings, *(graph.values[v].shape for v in node.ins)
            # Nearly every case has these, and three cases are enough for them.
            common = node.op in ELEMENTWISE | VIEWS and name not in (
                "elementwise",
                "reshape",
                "draws",
            )
            fresh = site not in seen and not common
            seen.add(site)
            for split in splits(node, graph.values) if fresh else ():
                axes = {
                    v: a
                    for v, a in zip((*node.ins, *node.outs), (*split.ins, *split.outs), strict=True)
                    if a not in (None, SUM)
                }
                if math.gcd(*(graph.values[v].shape[a] for v, a in axes.items())) % 2:
                    continue
                values = list(graph.values)
                for v, a in axes.items():
                    shape = tuple(n // (1 + (d == a)) for d, n in enumerate(values[v].shape))
                    values[v] = dataclasses.replace(values[v], shape=shape)
                params = resized_params(node, graph.values, values)
                cut = [
                    [env[v]] * 2 if a is None else jnp.split(env[v], 2, a)
                    for v, a in zip(node.ins, split.ins, strict=True)
                ]
                halves = [bind(node, params, operands) for operands in zip(*cut, strict=True)]
                for v, a, *parts in zip(node.outs, split.outs, *halves, strict=True):
                    found.append((sum(parts) if a == SUM else jnp.concatenate(parts, a), env[v]))
        return found

    checked = quickly(pairs, x)(x)
    assert len(checked) > 8
    for joined, whole in checked:
        if jnp.issubdtype(whole.dtype, jax.dtypes.prng_key):
            joined, whole = jax.random.key_data(joined), jax.random.key_data(whole)
        np.testing.assert_allclose(joined, whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "activation",
    [
        *("celu", "elu", "gelu", "glu", "hard_silu", "hard_tanh", "leaky_relu", "log_sigmoid"),
        *("log_softmax", "mish", "relu6", "selu", "silu", "softmax", "softplus", "squareplus"),
        *("standardize", "exact gelu"),
    ],
)
def test_every_activation_can_be_sliced(activation):
    """A new JAX may write one in a primitive that has no rule yet."""
    act = getattr(jax.nn, activation, lambda x: jax.nn.gelu(x, approximate=False))
    args = normal(0, 4, 6), normal(1, 8, 4)
    planning, _ = prepare(lambda w, x: act(x @ w).sum(), args, None, 0, False, None)
    assert separable(planning.program.graph, Settings()).chunk.units == 8
