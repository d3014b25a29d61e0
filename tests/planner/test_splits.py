"""Each split that a rule claims, checked by running the primitive on two halves."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.ir.ops import SUM, resized_params, splits
from jaxckpt._planner.solve.microbatches import separable
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import normal, quickly

INDEX = np.array([[3, 1], [0, 0], [2, 5], [1, 4]])
NHWC = ("NHWC", "HWIO", "NHWC")

# Each is applied to an array of shape (4, 6, 2, 4), and is differentiated too.
CASES = {
    "elementwise": lambda x: jnp.where(x > 0, x * x[:1, :, :1], jnp.exp(x)),
    "reshape": lambda x: x.reshape(2, 12, 1, 8).transpose(1, 3, 0, 2).squeeze(3),
    "reductions": lambda x: x.max(1) * x.sum((0, 1)) + x.argmin(1) + x.cumsum(1)[:, -1],
    "dot": lambda x: jnp.einsum("abcd,aecd->abe", x, 2 * x),
    "conv": lambda x: lax.conv_general_dilated(
        x, x[:2, :2].swapaxes(2, 3), (1, 1), "SAME", None, None, NHWC
    ),
    "grouped conv": lambda x: lax.conv_general_dilated(
        x, x[:2, :2], (2, 1), "SAME", None, None, NHWC, 2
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
    "gather": lambda x: x[INDEX % 4].sum(1) + jnp.take_along_axis(x, INDEX[:, :1, None, None], 1),
    "scatter": lambda x: x.at[:, INDEX[0]].add(x[:, :2]).at[:, 2].set(x[:, 0] ** 2),
    "order": lambda x: jnp.sort(x, 1)[..., :2] * lax.top_k(x, 2)[0],
    "spectrum": lambda x: jnp.fft.irfft(jnp.fft.rfft2(x) ** 2),
    "extremes": lambda x: x.at[:, 1].max(x[:, 0]).at[:, 2].min(x[:, 3]).at[:, 4].subtract(x[:, 5]),
    "draws by row": lambda x: (
        x
        * jax.vmap(lambda k: jax.random.uniform(k, (6, 2, 4)))(
            jax.random.split(jax.random.key(0), 4)
        )
    ),
    "draws": lambda x: x * jax.random.uniform(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize("name", CASES)
def test_the_halves_make_the_whole(name):
    x = normal(0, 4, 6, 2, 4)
    planning, target = prepare(lambda x: jnp.sin(CASES[name](x)).sum(), (x,), None, 0, False, None)
    graph = planning.program.graph

    def bind(node, params, operands):
        outs = node.eqn.primitive.bind(*operands, **node.eqn.primitive.get_bind_params(params))
        return outs if node.eqn.primitive.multiple_results else [outs]

    def pairs(x):
        inputs = (x, *target.constants.values())
        env = {
            **graph.literals,
            **dict(zip(graph.inputs, inputs, strict=True)),
            graph.cotangent: 1.0,
        }
        found = []
        for node in (graph.nodes[n] for n in (*graph.step.forward, *graph.step.backward)):
            env.update(
                zip(node.outs, bind(node, node.params, [env[v] for v in node.ins]), strict=True)
            )
            for split in splits(node, graph.values):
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
    assert len(checked) > 12
    for joined, whole in checked:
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
