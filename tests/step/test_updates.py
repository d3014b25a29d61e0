"""Three steps change the weights as `jax.jit`'s do."""

import jax
import numpy as np
import pytest

import jaxckpt
from tests.step import steps
from tests.step.steps import DONATE, OPTIMIZERS

LAYOUTS = pytest.mark.parametrize("scanned", [True, False], ids=["scanned", "unrolled"])


@LAYOUTS
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "sgd"])
def test_any_optimizer_gives_what_it_gives_under_jit(name, scanned):
    optimizer = OPTIMIZERS[name]
    args = steps.arguments(optimizer, *steps.decoder(scanned=scanned))
    function = steps.training(optimizer)
    expected = steps.run(jax.jit(function), args)

    streamed = jaxckpt.jit(function, memory="1GiB", offload=True, **DONATE)
    found = steps.run(streamed, args)
    steps.assert_same(found, expected)
    assert steps.kinds(found[0]) == {"pinned_host"}
    early = "updates each layer's state inside the backward pass" in streamed.plan(*args).actions
    if name in ("adamw", "clipped", "if finite"):
        assert early == (name == "adamw")

    least = jaxckpt.jit(function, memory="min", offload=False, **DONATE)
    steps.assert_same(steps.run(least, args), expected)
    assert least.plan(*args).host_memory == 0


@LAYOUTS
def test_a_step_that_is_not_finite_is_skipped(scanned):
    optimizer = OPTIMIZERS["if finite"]
    params, batch = steps.decoder(scanned=scanned)
    gradient = jaxckpt.value_and_grad(lambda params, batch: steps.loss(params, batch) * batch[2])
    args = steps.arguments(optimizer, params, (*batch, np.float32("nan")))
    step = jaxckpt.jit(steps.training(optimizer, gradient), memory="1GiB", offload=True, **DONATE)
    found, state, _ = steps.run(step, args, 2)
    steps.assert_same(found, params, 0)
    assert int(state.notfinite_count) == 2
