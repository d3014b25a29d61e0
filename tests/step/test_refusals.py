"""All that a step holds counts, a refusal names it, and the advice in a refusal works."""

import dataclasses

import jax
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.devices.target import Target


def like(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def refusal(function, *args, **options):
    with pytest.raises(jaxckpt.BudgetError) as raised:
        jaxckpt.jit(function, **options).plan(*args)
    return raised.value


def adapter(w, frozen, x):
    return jax.grad(lambda w: (jnp.tanh(x @ frozen) @ w).mean())(w)


def test_weights_that_are_closed_over_count_and_are_named():
    frozen = jnp.arange(512.0 * 512).reshape(512, 512)

    def step(w, x):
        return adapter(w, frozen, x)

    args = like(512, 4), like(8, 512)
    error = refusal(step, *args, memory="512KiB")
    assert "mostly f32[512,512] that the step closes over (1.0 MiB)" in str(error)
    assert "batch" not in str(error) and error.minimum > frozen.nbytes
    assert jaxckpt.jit(step, memory=error.minimum).plan(*args).memory == error.minimum


def test_no_smaller_batch_is_advised_if_weights_fill_the_memory():
    error = refusal(adapter, like(512, 4), like(512, 512), like(8, 512), memory="512KiB")
    assert "mostly the argument frozen (1.0 MiB)" in str(error) and "batch" not in str(error)


def test_a_smaller_batch_is_advised_if_it_helps():
    weights = like(64, 4), like(64, 64)
    error = refusal(adapter, *weights, like(4096, 64), memory="512KiB")
    assert "mostly the argument x (1.0 MiB)" in str(error) and "smaller batch" in str(error)
    jaxckpt.jit(adapter, memory="512KiB").plan(*weights, like(256, 64))


def test_donating_is_advised_if_it_helps():
    def step(state, x):
        return {name: 0.9 * value + x.sum() for name, value in state.items()}

    args = {"mean": like(512, 512), "count": like(4)}, like(8)
    error = refusal(step, *args, memory="1.5MiB")
    assert "Donate state with donate_argnums, which frees up to 1.0 MiB" in str(error)
    jaxckpt.jit(step, memory="1.5MiB", donate_argnums=0).plan(*args)
    assert "Donate" not in str(refusal(step, *args, memory="0.5MiB", donate_argnums=0))


def test_a_cached_plan_is_not_for_another_argument_that_is_never_read():
    step = jaxckpt.jit(lambda x, spare: 2 * x, memory="1MiB", keep_unused=True)
    step.plan(like(4), like(1))
    with pytest.raises(jaxckpt.BudgetError, match=r"the argument spare \(16.0 MiB\)"):
        step.plan(like(4), like(1 << 22))


def test_on_a_card_the_host_is_advised_only_if_it_can_be_used(monkeypatch):
    def step(w, ordered):
        jax.debug.callback(lambda: None, ordered=ordered)
        return 2 * w

    quirks = Target.quirks.fget
    apart = property(lambda target: dataclasses.replace(quirks(target), separate_host_memory=True))
    monkeypatch.setattr(Target, "quirks", apart)
    options = {"memory": "1KiB", "offload": False, "donate_argnums": 0, "static_argnums": 1}
    assert 'With offload="auto"' in str(refusal(step, like(64, 64), False, **options))
    assert "refs or ordered effects" in str(refusal(step, like(64, 64), True, **options))
