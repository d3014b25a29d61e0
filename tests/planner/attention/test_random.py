"""Random attention under stock gradients, with stopped gradients and custom rules at each step.

Whatever is fused must give the plain step's results. `python -m tests.planner.attention.test_random
500` tries more seeds.
"""

import functools
import random
import sys

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

from jaxckpt._planner.emit.step import PlannedStep, plain_step
from jaxckpt._planner.frontend.attention.rewrite import FusedAttention
from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.frontend.written import in_order
from tests.planner.checks import assert_close, quickly

# All extents are equal, so that nothing is told apart by its shape.
SIDE = 4


def with_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(g, x),))
    return identity


CHANGES = [
    lax.stop_gradient,
    lambda x: (x + lax.stop_gradient(x)) / 2,
    lambda x: jax.ad_checkpoint.checkpoint_name(x, "kept"),
    with_rule(lambda g, x: g),
    with_rule(lambda g, x: 2 * g),
    with_rule(lambda g, x: -g),
    with_rule(lambda g, x: g * x),
    with_rule(lambda g, x: g + 0.1 * x),
    with_rule(lambda g, x: jnp.clip(g, -0.1, 0.1)),
    with_rule(lambda g, x: g.swapaxes(-1, -2)),
    with_rule(lambda g, x: g.swapaxes(0, 1)),
    with_rule(lambda g, x: g - g.mean(-1, keepdims=True)),
    with_rule(lambda g, x: jnp.where(x > 0, g, 0)),
]
SITES = ["q", "k", "v", "repeated", "product", "bias", "scores", "exp", "weights", "out"]
POLICIES = jax.checkpoint_policies
CHECKPOINTS = [
    lambda f: f,
    jax.checkpoint,
    functools.partial(jax.checkpoint, policy=POLICIES.dots_saveable),
    functools.partial(jax.checkpoint, policy=POLICIES.save_only_these_names("kept")),
]


def random_attention(draw):
    changed = {site: draw.choice(CHANGES) for site in draw.sample(SITES, draw.choice([0, 1, 1, 2]))}
    steps = draw.sample(["scale", "causal", "padding", "added", "bias"], draw.randint(0, 3))
    order, fill = "".join(draw.sample("bhqk", 4)), draw.choice([-1e4, -1e30])
    shared, softmax = draw.choice([1, 2, 4]), draw.choice(["stock", "shifted", "bare"])
    bias_axes, keys = draw.choice(["hqk", "bqk", "bhqk", "qk", "hk"]), order.index("k")

    def at(site, x):
        return changed.get(site, lambda x: x)(x)

    def placed(x, axes):
        x = jnp.einsum(f"{axes}->{''.join(a for a in order if a in axes)}", x)
        return jnp.expand_dims(x, [d for d, a in enumerate(order) if a not in axes])

    def attend(x, w, real):
        q, k, v = (at(name, x @ each) for name, each in zip("qkv", w, strict=False))
        k, v = (at("repeated", jnp.repeat(y[:, :, :shared], SIDE // shared, 2)) for y in (k, v))
        scores = at("product", jnp.einsum(f"bqhd,bkhd->{order}", q, k))
        for step in steps:
            if step == "scale":
                scores = scores * 0.5
            elif step == "causal":
                scores = jnp.where(placed(jnp.tri(SIDE, dtype=bool), "qk"), scores, fill)
            elif step == "padding":
                scores = jnp.where(placed(real, "bk"), scores, fill)
            elif step == "added":
                scores = scores + jnp.where(placed(real, "bk"), 0, -1e30)
            else:
                bias = jnp.sin(x @ w[3])[(0,) * (4 - len(bias_axes))]
                scores = scores - placed(at("bias", bias), bias_axes)
        scores = at("scores", scores)
        if softmax == "stock":
            weights = jax.nn.softmax(scores, keys)
        else:
            hides = {"causal", "padding", "added"}.intersection(steps)
            shift = scores.max(keys, keepdims=True) if softmax == "shifted" or hides else 0
            exp = at("exp", jnp.exp(scores - shift))
            weights = exp / exp.sum(keys, keepdims=True)
        return x + at("out", jnp.einsum(f"{order},bkhd->bqhd", at("weights", weights), v))

    return attend


def is_fused_and_right(seed):
    """Whether the program of a seed is fused. If it is, its results are checked."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    layer, scanned = draw.choice(CHECKPOINTS)(random_attention(draw)), draw.random() < 0.5

    def loss(weights, x, real):
        if scanned:
            x, _ = lax.scan(lambda x, w: (layer(x, w, real), None), x, weights)
        else:
            x = layer(layer(x, weights[0], real), weights[1], real)
        return jnp.sum(jnp.sin(x) ** 2)

    weights = rng.standard_normal((2, 4, SIDE, SIDE), np.float32) / 3
    args = weights, rng.standard_normal((SIDE,) * 4, np.float32), rng.random((SIDE, SIDE)) < 0.6
    call = trace(
        loss, args, {}, (0, 1), False, arrays=(np.ndarray,), with_value=draw.random() < 0.7
    )
    call.capture.discard()
    program, fusion = call.program, FusedAttention(call.program, "tiles")
    if fusion.kernels:
        graph = fusion.program().graph

        def both(*inputs):
            ours = PlannedStep(graph, in_order(graph)).whole(*inputs)
            return ours, plain_step(program.step, program.outputs)(*inputs)

        assert_close(*quickly(both, *call.inputs)(*call.inputs), 1e-4)
    return bool(fusion.kernels)


@pytest.mark.slow
def test_random_attention():
    fused = [is_fused_and_right(seed) for seed in range(10)]
    assert 4 <= sum(fused) < len(fused)


if __name__ == "__main__":
    verdicts = []
    for seed in range(int(sys.argv[1])):
        print(seed, end=" ", flush=True)
        verdicts.append(is_fused_and_right(seed))
    print(f"\n{sum(verdicts)} of {len(verdicts)} were fused, and gave the plain step's results.")
