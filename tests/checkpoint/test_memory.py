"""Checkpoints really lower the compiler's memory figure."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt._base.remat import remat


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def memory(loss, *args):
    return working_memory(jax.jit(jax.value_and_grad(loss)).lower(*args).compile())


def block(p, x):
    return x + jax.nn.gelu(x @ p["up"]) @ p["down"]


def noisy_block(p, x):
    y = block(p, x)
    jax.debug.callback(lambda _: None, y.mean())
    return y


def mlp(block):
    def loss(params, x):
        for p in params:
            x = block(p, x)
        return (x**2).mean()

    return loss


@pytest.mark.parametrize("block", [block, noisy_block, jax.jit(noisy_block)])
def test_a_checkpoint_per_block_of_an_unrolled_mlp(block):
    args = [{"up": f32(64, 256), "down": f32(256, 64)}] * 16, f32(1024, 64)
    ratio = memory(mlp(block), *args) / memory(mlp(jaxckpt.checkpoint(block)), *args)
    assert ratio >= 3.5


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_one_checkpoint_around_a_scan(inner):
    @inner
    def loss(params, x):
        return (lax.scan(lambda x, p: (block(p, x), None), x, params)[0] ** 2).mean()

    args = {"up": f32(16, 64, 256), "down": f32(16, 256, 64)}, f32(1024, 64)
    assert memory(loss, *args) / memory(jaxckpt.checkpoint(loss), *args) >= 3.5


def test_a_scan_with_a_large_carry_is_not_made_worse():
    def loss(x):
        return lax.fori_loop(0, 256, lambda i, x: x.at[i].set(jnp.sin(x[i - 1])), x).sum()

    assert memory(jaxckpt.checkpoint(loss), f32(256, 64)) <= 2 * memory(loss, f32(256, 64))


def dense(w, x):
    return jnp.tanh(x @ w)


def unrolled(layer):
    return lambda wrap: mlp(wrap(layer))


def scanned(layer):
    return lambda wrap: (
        lambda ws, x: lax.scan(wrap(lambda x, w: (layer(w, x), None)), x, ws)[0].sum()
    )


STACK = {"up": f32(16, 64, 256), "down": f32(16, 256, 64)}
BLOCK = {"up": f32(64, 256), "down": f32(256, 64)}


@pytest.mark.parametrize(
    ("loss", "params", "x"),
    [
        (scanned(block), STACK, f32(64, 64)),
        (scanned(block), STACK, f32(2, 64)),
        (unrolled(block), [BLOCK] * 4, f32(16, 64)),
        (unrolled(dense), [f32(256, 256)], f32(256, 256)),
        (unrolled(lambda w, x: jnp.sin(jnp.sin(w * x))), [f32(256, 64)] * 4, f32(256, 64)),
        (lambda wrap: wrap(mlp(block)), [BLOCK] * 2, f32(256, 64)),
    ],
    ids=["scan", "scan, small batch", "small batch", "one matmul", "no matmul", "all"],
)
def test_no_more_memory_than_jax_checkpoint(loss, params, x):
    ours, stock = (memory(loss(wrap), params, x) for wrap in (jaxckpt.checkpoint, jax.checkpoint))
    assert ours <= stock + 1024  # A few scalars.


def test_a_checkpoint_that_can_save_nothing_costs_little():
    ours, stock = (
        memory(mlp(wrap(block)), [BLOCK], f32(256, 64))
        for wrap in (jaxckpt.checkpoint, jax.checkpoint)
    )
    assert ours <= 1.15 * stock


def test_the_traced_program_does_not_depend_on_the_backend(monkeypatch):
    def traced(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        return str(jax.make_jaxpr(lambda x: remat(lambda x: [jnp.sin(x)])(x))(1.0))

    assert traced("cpu") == traced("gpu")
