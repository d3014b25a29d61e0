import functools
import types

import jax
import numpy as np
import pytest
from jax import numpy as jnp

from jaxckpt._base.costs import flops
from jaxckpt.layers import attention
from tests.layers.checks import assert_close, assert_same, gradient_memory, normal, uniform

plain = jax.nn.dot_product_attention
LENGTHS = np.array([6, 3], np.int32)


def qkv(queries=7, keys=7, heads=4, key_heads=2, features=3):
    shape = (2, keys, key_heads, features)
    return normal(2, queries, heads, features), normal(*shape, seed=1), normal(*shape, seed=2)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((7, 7, 4, 2), {"is_causal": True, "scale": 0.3}),
        ((5, 11, 3, 1), {"is_causal": True}),
        ((11, 5, 2, 2), {"is_causal": True}),
        ((1, 9, 2, 1), {"mask": uniform(2, 1, 1, 9) < 0.5}),
        ((8, 1, 1, 1), {}),
        ((13, 13, 2, 1), {"local_window_size": (3, 1)}),
        ((13, 6, 2, 1), {"local_window_size": 2, "is_causal": True}),
        ((7, 9, 2, 1), {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS - 3}),
        ((7, 7, 4, 2), {"mask": uniform(2, 4, 7, 7) < 0.3, "is_causal": True}),
        ((7, 7, 4, 2), {"mask": np.zeros((7, 1), bool)}),
        ((7, 7, 4, 2), {"bias": np.where(np.tri(7, k=-1), 0, np.float32(-1e30))}),
    ],
)
def test_matches_jax(sizes, options):
    ours = functools.partial(attention, chunk_size=4, **options)
    assert_same(ours, functools.partial(plain, **options), *qkv(*sizes), tolerance=1e-4)


@pytest.mark.parametrize("shape", [(2, 4, 7, 5), (4, 1, 5)])
def test_bias_and_scale_have_gradients(shape):
    assert_same(
        lambda q, k, v, bias, scale: attention(q, k, v, bias=bias, scale=scale, chunk_size=3),
        lambda q, k, v, bias, scale: plain(q, k, v, bias=bias, scale=scale),
        *qkv(7, 5),
        normal(*shape),
        np.float32(0.7),
    )


def test_a_bias_of_minus_infinity_is_a_mask():
    mask = np.tri(7, k=-1, dtype=bool)
    ours = functools.partial(attention, bias=np.where(mask, 0, -np.inf), chunk_size=4)
    assert_same(ours, functools.partial(plain, mask=mask), *qkv())


def test_no_batch_axis_and_narrower_values():
    q, k, v = (x[0] for x in qkv())
    found = jax.jit(attention)(q * 100, k, v[..., :2])
    assert_close(found, jax.jit(plain)(q * 100, k, v)[..., :2], 1e-4)


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0)])
def test_empty_sequences_give_zeros(sizes):
    assert_same(attention, lambda q, k, v: jnp.zeros_like(q), *qkv(*sizes), tolerance=0)


def test_causal_skips_the_tiles_above_the_diagonal():
    def count(is_causal):
        fun = functools.partial(attention, is_causal=is_causal, chunk_size=4)
        return flops(jax.make_jaxpr(jax.grad(lambda *a: fun(*a).sum()))(*qkv(32, 32)).jaxpr)

    assert count(True) / count(False) == 36 / 64


def test_memory_is_a_twentieth():
    shapes = [(1, 8192, 1, 64)] * 3
    assert 20 * gradient_memory(attention, *shapes) <= gradient_memory(plain, *shapes)


def test_a_window_skips_the_tiles_outside_it():
    def count(**options):
        fun = functools.partial(attention, chunk_size=4, **options)
        return flops(jax.make_jaxpr(fun)(*qkv(32, 32)).jaxpr)

    assert count(local_window_size=(4, 0)) / count() == 15 / 64


def test_the_traced_program_does_not_depend_on_the_attached_device(monkeypatch):
    def traced():
        args = (x.astype(jnp.bfloat16) for x in qkv(4, 4, features=8))
        return str(jax.make_jaxpr(lambda *args: attention(*args, is_causal=True))(*args))

    here = traced()
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability="9.0")]
    )
    assert traced() == here


def test_cudnn_gets_every_option(monkeypatch):
    def fake(*args, implementation, **kwargs):
        asked.append(implementation)
        return plain(*args, **kwargs)

    asked = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", fake)
    args = *qkv(), normal(7, 7), uniform(7, 7) < 0.9
    options = {"is_causal": True, "scale": 0.3, "local_window_size": 2, "return_residual": True}
    options |= {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS + 1}
    ours = functools.partial(attention, implementation="cudnn")
    assert_close(*(jax.jit(functools.partial(f, **options))(*args) for f in (ours, plain)))
    assert asked == ["cudnn"]


def test_the_residual_is_jaxs():
    options = {"query_seq_lengths": LENGTHS, "mask": np.tri(7, k=-1, dtype=bool)}
    options["return_residual"] = True
    found = [jax.jit(functools.partial(f, **options))(*qkv())[1] for f in (attention, plain)]
    np.testing.assert_allclose(*found, rtol=1e-5, atol=1e-6, strict=True)
    grad = jax.grad(lambda q: attention(q, q, q, return_residual=True)[1].sum())
    assert not np.any(jax.jit(grad)(qkv()[0]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": normal(7, 3)}, ValueError, "all must be"),
        ({"q": normal(2, 7, 4, 5)}, ValueError, "number of features"),
        ({"q": normal(2, 7, 3, 3)}, ValueError, "multiple"),
        ({"v": normal(2, 6, 2, 3)}, ValueError, "k and v must"),
        ({"k": np.ones((2, 7, 2, 3), int)}, TypeError, "k has dtype"),
        ({"mask": normal(7, 7)}, TypeError, "as bias"),
        ({"mask": np.ones((2, 7, 7), bool)}, ValueError, "mask has shape"),
        ({"bias": normal(7, 6)}, ValueError, "bias has shape"),
        ({"query": normal(2, 7, 4, 3)}, TypeError, "q and query are the same"),
        ({"v": None}, TypeError, "v is missing"),
        ({"query_seq_lengths": np.ones(3, int)}, ValueError, "query_seq_lengths has shape"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size"),
        ({"implementation": "flash"}, ValueError, "implementation"),
        ({"scale": normal(3)}, ValueError, "scale has shape"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        attention(**{**dict(zip("qkv", qkv(), strict=True)), **change})
