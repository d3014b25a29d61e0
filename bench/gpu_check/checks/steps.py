"""Whole steps in less memory than their state: their weights, their peaks and their times."""

import functools
import statistics
import time

import jax
import optax
from jax import numpy as jnp

import jaxckpt
from bench.baselines import PER_BLOCK, Recipe
from bench.gpu_check.rows import Check, Row, error_row, model_row, peak_row
from bench.llama import Sizes, llama
from bench.step import training_step
from jaxckpt._base.sizes import format_size

STEPS = 3


def _trained(step, params, state, others):
    """The weights after some steps, and the time of each step."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        params, state, _ = jax.block_until_ready(step(params, state, *others))
        times.append(time.perf_counter() - start)
    return params, state, statistics.median(times[1:])


def _streamed(setting, *, scanned, clipped, rank=0, length=2048):
    if setting.toy:
        sizes, shape = Sizes(32, 3, 2, 1, 16, 64, 256), {"batch": 2, "length": 32}
        model = llama(sizes, attention="written", scanned=scanned, dtype=jnp.float32, **shape)
    else:
        sizes = Sizes(2048, 12 if scanned else 6, 16, 8, 128, 8192, 32768)
        shape = {"batch": max(16384 // length, 1), "length": length, "rank": rank}
        model = llama(sizes, attention="cuDNN", scanned=scanned, **shape)
    # A large epsilon keeps Adam from turning the rounding of a small gradient into a whole step.
    clipping = optax.clip_by_global_norm(1.0) if clipped else optax.identity()
    optimizer = optax.chain(clipping, optax.adamw(1e-2, eps=1e-4))
    params, *others = jax.device_get(model.arguments())
    state = jax.device_get(jax.jit(optimizer.init)(params))

    recipe = Recipe(PER_BLOCK, chunks=1 if setting.toy else 8)
    by_hand = jax.jit(training_step(recipe.step(model), optimizer), donate_argnums=(0, 1))
    by_hand = by_hand.lower(params, state, *others).compile()
    stats = by_hand.memory_analysis()
    theirs = stats.temp_size_in_bytes + stats.argument_size_in_bytes
    _, expected, reference = _trained(by_hand, *jax.device_put((params, state, others)))
    expected = jax.device_get(expected)

    limits = {"memory": "1GiB", "offload": True} if setting.toy else {"memory": int(0.6 * theirs)}
    function = training_step(jaxckpt.value_and_grad(model.loss), optimizer)
    step = jaxckpt.jit(function, donate_argnums=(0, 1), **limits)
    plan = step.plan(params, state, *others)
    words = f"{format_size(plan.memory)} and {format_size(plan.host_memory)} on the host"
    kept = plan.memory <= plan.budget
    yield Row(
        f"compiled memory, recipe {format_size(theirs)}", words, format_size(plan.budget), kept
    )

    params, state, *others = jax.device_put((params, state, *others), plan.in_shardings)
    params, state, seconds = _trained(step, params, state, others)
    moments = [optax.tree.get(each, "mu") for each in (state, expected)]
    yield error_row(
        "Adam's mean gradients against the recipe's", *moments, 1e-3 if setting.toy else 0.1
    )
    yield Row("time over the recipe's", f"{seconds / reference:.2f}x, {1e3 * seconds:.0f} ms")
    yield model_row(plan, seconds, setting)
    if not setting.toy:
        compiled = step.lower(params, state, *others).compile()
        yield peak_row("measured peak", compiled, (params, state, *others), setting)


def _check(*, on_cpu=False, **options):
    return Check(functools.partial(_streamed, **options), alone=True, on_cpu=on_cpu, seconds=150)


CHECKS = {
    "whole step, clipped": _check(scanned=True, clipped=True, on_cpu=True),
    "whole step, unrolled": _check(scanned=False, clipped=False),
    "whole step, long LoRA": _check(scanned=True, clipped=True, rank=16, length=32768),
}
