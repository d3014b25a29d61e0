"""Three steps change the weights as `jax.jit`'s do."""

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt._planner.driver.fronts import Fronts
from jaxckpt._step.driver.variants import ORDERED, TABLES, Choice
from tests.step import steps
from tests.step.steps import DONATE, OPTIMIZERS

PER_LEAF = ("lamb", "adafactor")
LAYOUTS = pytest.mark.parametrize("scanned", [True, False], ids=["scanned", "unrolled"])


@pytest.mark.slow
@LAYOUTS
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "sgd"])
def test_any_optimizer_gives_what_it_gives_under_jit(name, scanned):
    optimizer = OPTIMIZERS[name]
    args = steps.arguments(optimizer, *steps.decoder(scanned=scanned))
    function = steps.training(optimizer)
    expected = steps.run(jax.jit(function), args)

    variants = steps.variants_of(function, args, **DONATE)
    schedules = Fronts(variants.gradients).whole_batch[-1].schedules
    hosted = variants.layout(schedules, TABLES).placer(True).everything().hosted
    steps.assert_same(
        steps.run(steps.as_step(variants, Choice(schedules, ORDERED)), args), expected
    )
    found = steps.run(steps.as_step(variants, Choice(schedules, TABLES, hosted, True)), args)
    steps.assert_same(found, expected)
    assert steps.kinds(found[0]) == {"pinned_host"}

    # Only an update that is independent from layer to layer can run in the backward pass.
    flow, early = (layout := variants.layout(schedules, ORDERED)).flow, layout.early
    updated = {v for work in early for v in work.outs} & set(flow.outputs[: 3 if scanned else 7])
    assert bool(updated) == (name in ("adamw", "multi-steps") or (name in PER_LEAF and not scanned))


@pytest.mark.slow
def test_a_step_that_is_not_finite_is_skipped():
    optimizer = OPTIMIZERS["if finite"]
    params, batch = steps.decoder(scanned=True)
    gradient = jaxckpt.value_and_grad(lambda params, batch: steps.loss(params, batch) * batch[2])
    args = steps.arguments(optimizer, params, (*batch, np.float32("nan")))
    step = jaxckpt.jit(steps.training(optimizer, gradient), memory="1GiB", offload=True, **DONATE)
    found, state, _ = steps.run(step, args, 2)
    steps.assert_same(found, params, 0)
    assert int(state.notfinite_count) == 2
