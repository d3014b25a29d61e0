"""Copies between the card and the host: whether they overlap arithmetic, and are right."""

import statistics

import jax
from jax import lax
from jax import numpy as jnp

import jaxckpt
from bench.gpu_check.rows import Check, Row, error_row, model_row
from bench.timing import round_times
from jaxckpt._base.quirks import quirks_of
from jaxckpt._planner.devices.pricing import workload_of


def _layers(weights, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def _beside_a_matmul(setting):
    """On an H100, a layer's weights take about as long to fetch as to multiply."""
    layers, width, rows = (4, 64, 16) if setting.toy else (16, 8192, 16384)
    keys = jax.random.split(jax.random.key(0))
    weights = jax.random.normal(keys[0], (layers, width, width), jnp.bfloat16) / width**0.5
    x = jax.random.normal(keys[1], (rows, width), jnp.bfloat16)

    step, resident = jaxckpt.jit(_layers, offload=True), jax.jit(_layers)
    plan = step.plan(weights, x)
    offloaded = jax.device_put(weights, plan.in_shardings[0])
    x_there = jax.device_put(x, plan.in_shardings[1])
    yield error_row("the result, streamed", step(offloaded, x_there), resident(weights, x), 5e-2)

    calls = {
        "both": lambda: step(offloaded, x_there),
        "matmuls": lambda: resident(weights, x),
        "fetch": lambda: jax.device_put(offloaded, weights.sharding),
    }
    times = round_times(calls, repeats=2 if setting.toy else 7)
    both, matmuls, fetch = (statistics.median(times[name]) for name in calls)
    yield Row("the link to the card", f"{weights.nbytes / fetch / 1e9:.1f} GB/s")

    judged = not setting.toy and not quirks_of().miscompiles_host_slices
    kernels = workload_of(step.lower(offloaded, x_there).compile()).kernels()
    blocking = [kernel.blocks for kernel in kernels if kernel.to_device]
    found = f"{blocking.count(False)} of {len(blocking)}"
    yield Row("fetches that are true copies", found, "all", not any(blocking) if judged else None)
    hidden = (matmuls + fetch - both) / min(matmuls, fetch)
    words = f"{hidden:.0%}: {1e3 * matmuls:.1f} and {1e3 * fetch:.1f} ms take {1e3 * both:.1f}"
    yield Row("the shorter is hidden", words, "50%", hidden >= 0.5 if judged else None)
    yield model_row(plan, both, setting)


def _offloading_policy(setting):
    layers, width, rows = (3, 8, 4) if setting.toy else (6, 512, 4096)
    keys = jax.random.split(jax.random.key(0))
    weights = jax.random.normal(keys[0], (layers, width, width)) / width**0.5
    x = jax.random.normal(keys[1], (rows, width))

    def gradient(wrap):
        def loss(weights):
            layer = wrap(lambda x, w: jnp.sin(x @ w))
            return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0].sum()

        return jax.jit(jax.grad(loss))(weights)

    policy = jaxckpt.policies.offload(jaxckpt.policies.dots)
    try:
        offloaded = gradient(lambda layer: jaxckpt.checkpoint(layer, policy=policy))
    except RuntimeError as error:
        if "wrong gradients" not in str(error):
            raise
        yield Row("in a scan", f"refused, as jax {jax.__version__} miscompiles it")
    else:
        yield error_row("gradients in a scan", offloaded, gradient(lambda layer: layer), 1e-2)


CHECKS = {
    "beside a matmul": Check(_beside_a_matmul, alone=True, seconds=60),
    "policies.offload": Check(_offloading_policy, alone=True, seconds=40),
}
