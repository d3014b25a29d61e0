"""What the planner reads from the GPU compiler, for programs whose figures are known."""

import jax
import pytest
from jax import lax
from jax import numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jaxckpt._planner.devices.cards import CHIPS
from jaxckpt._planner.devices.target import target_of

MiB = 1 << 20


def compiled(function, device, *shapes):
    return target_of(shapes, device, arguments=len(shapes)).compile(function)


def half(*shape, **options):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, **options)


def test_a_step_that_is_too_large_is_not_shrunk_by_the_compiler():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x.sum()

    rows = 1 << (CHIPS["h100"].usable_memory // (10 * 2048)).bit_length()
    found = compiled(jax.grad(loss), "h100", half(16, 1024, 1024), half(rows, 1024))
    assert found.memory >= 15 * rows * 2048 > CHIPS["h100"].usable_memory


@pytest.mark.parametrize("device", ["h100", "a100", "rtx-4090"])
def test_a_sort_has_the_scratch_memory_of_cub(device):
    found = compiled(jnp.argsort, device, jax.ShapeDtypeStruct((256, 50304), jnp.float32))
    assert found.memory > 150 * MiB


def test_a_loop_of_large_matmuls_runs_near_the_published_peak():
    def layers(ws, x):
        return lax.scan(lambda x, w: (x @ w, None), x, ws)[0]

    found = compiled(layers, "h100", half(10, 4096, 4096), half(8192, 4096))
    assert 0.55 < 10 * 2 * 8192 * 4096**2 / found.seconds / 989e12 < 1


def test_data_parallelism_sends_the_gradient_round_a_ring_twice():
    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))
    w = half(2048, 2048, sharding=NamedSharding(mesh, jax.P()))
    x = half(65536, 2048, sharding=NamedSharding(mesh, jax.P("data")))
    found = compiled(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()), "h100", w, x)
    assert found.sent == pytest.approx(2 * 7 / 8 * 8 * MiB, rel=0.01)
    assert 0 < found.timing.collectives < found.seconds
