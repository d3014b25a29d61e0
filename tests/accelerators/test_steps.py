"""Whole steps whose state is larger than the memory, by the GPU compiler's figures."""

import jax
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jaxckpt
from tests.step import steps

OPTIMIZER = steps.OPTIMIZERS["clipped"]
WIDTH, HIDDEN, LAYERS = 1024, 4096, 16


def shapes(*, scanned=True, vocab=4096, devices=1, layers=LAYERS):
    mesh = AbstractMesh((devices,), ("data",), (AxisType.Auto,))

    def array(*shape, dtype="float32"):
        spec = jax.P(*[None] * (len(shape) - 2), "data")
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def state_like(x):
        return array(*x.shape) if x.shape else x

    stack = (layers,) * scanned
    layer = {"up": array(*stack, WIDTH, HIDDEN), "down": array(*stack, HIDDEN, WIDTH)}
    params = {"embed": array(vocab, WIDTH), "layers": layer if scanned else [layer] * layers}
    state = jax.tree.map(state_like, jax.eval_shape(OPTIMIZER.init, params))
    return params, state, (array(2 * devices, 128, dtype="int32"),) * 2


def held(args):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args))


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 0.25),
        ({"scanned": False, "layers": 4}, 0.5),
        ({"devices": 4}, 0.25),
        # The card is smaller than the table, which is the embedding and the output layer.
        ({"vocab": 1 << 18, "layers": 2}, 0.3),
    ],
)
def test_state_that_does_not_fit_waits_on_the_host(options, share, caplog):
    args, devices = shapes(**options), options.get("devices", 1)
    memory = int(share * held(args) / devices)
    step = jaxckpt.jit(steps.training(OPTIMIZER), memory=memory, device="h100", **steps.DONATE)
    plan, compiled = step.plan(*args), step.lower(*args).compile()
    stats = compiled.memory_analysis()
    assert "dropped" not in caplog.text
    assert steps.total(compiled) <= plan.memory <= memory < plan.baseline_memory
    offloaded = stats.host_argument_size_in_bytes + stats.host_temp_size_in_bytes
    assert (1 - share) * held(args) <= devices * offloaded <= plan.host_memory <= 1.5 * held(args)
    assert "pinned_host" in steps.kinds(plan.in_shardings)
    assert plan.overlapped_seconds <= plan.seconds <= 1.6 * plan.overlapped_seconds


def test_a_host_that_is_too_small_is_told_the_least():
    optimizer, (params, _, batch) = optax.sgd(0.1), shapes()
    args = params, optimizer.init(params), batch
    options = {"memory": held(args) // 2, "device": "h100", **steps.DONATE}
    with pytest.raises(jaxckpt.BudgetError, match="on each host") as refusal:
        jaxckpt.jit(steps.training(optimizer), host_memory="1MiB", **options).plan(*args)
    least = refusal.value.minimum
    assert held(args) // 2 <= least <= held(args) * 1.1
    plan = jaxckpt.jit(steps.training(optimizer), host_memory=least, **options).plan(*args)
    assert plan.host_memory <= least
