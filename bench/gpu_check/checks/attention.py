"""The fused kernel that plans put in the place of written-out attention, on the card itself."""

import functools

import jax
import numpy as np
from jax import numpy as jnp

import jaxckpt
from bench.gpu_check.rows import Check, Row, error_row
from bench.timing import ratio, round_times

# Each turns the scores, their distances `query - key` and the real keys into masked scores.
MASKS = {
    "causal": lambda s, d, real: jnp.where(d >= 0, s, -1e30),
    "window": lambda s, d, real: jnp.where((d >= 0) & (d < 100), s, -jnp.inf),
    "padding": lambda s, d, real: jnp.where((d >= 0) & real, s, -1e30),
    "added-padding": lambda s, d, real: s + jnp.where(real, 0.0, -1e30),
    "bias": lambda s, d, real: jnp.where(real, s - 0.05 * abs(d), -1e30),
}


def _fused(masked, setting):
    batch, length, heads, size = (3, 128, 4, 8) if setting.toy else (6, 2048, 16, 64)

    def loss(operands, weights, real):
        q, k, v = (jnp.repeat(x, heads // x.shape[2], 2) for x in operands)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * size**-0.5
        distance = jnp.arange(length)[:, None] - jnp.arange(length)[None]
        odds = jax.nn.softmax(masked(scores, distance, real[:, None, None]))
        out = jnp.einsum("bhqk,bkhd->bqhd", odds.astype(v.dtype), v)
        return jnp.sum(out.astype(jnp.float32) * weights)

    rng = np.random.default_rng(0)
    shapes = [(batch, length, count, size) for count in (heads, heads // 4, heads // 4, heads)]
    *operands, weights = (rng.standard_normal(shape, np.float32) for shape in shapes)
    # Some examples are padded on the left, and some are all padding.
    real = np.arange(length) >= np.resize([0, length // 3, length], batch)[:, None]
    halves = [x.astype(jnp.bfloat16) for x in operands]
    args = jax.device_put((halves, weights, real))

    budget = "80%" if setting.toy else "25%"
    plan = jaxckpt.plan(loss, *args, budget=budget, fuse_attention=True)
    said = plan.actions[0]
    yield Row("the plan", said, passed=said.startswith("runs the attention"))
    ours, plain = jax.jit(jax.grad(plan.apply(loss))), jax.jit(jax.grad(loss))
    with jax.default_matmul_precision("highest"):
        exact = plain([x.astype(np.float32) for x in halves], *args[1:])
    yield error_row("gradients against float32", ours(*args), exact, 2e-2)

    calls = {"plan": lambda: ours(*args), "plain": lambda: plain(*args)}
    times = round_times(calls, repeats=2 if setting.toy else 15)
    slowdown = ratio(times["plan"], times["plain"])
    fast = None if setting.toy else slowdown.median < 1
    yield Row("time over the plain step's", str(slowdown), "1", fast)


CHECKS = {
    name: Check(functools.partial(_fused, masked), alone=True) for name, masked in MASKS.items()
}
