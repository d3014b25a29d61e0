import functools

import jax
import pytest
from jax import numpy as jnp

from jaxckpt.layers._attention import cudnn, cudnn_call, passes


def _scores(settings, q, k):
    k = jnp.repeat(k, q.shape[2] // k.shape[2], 2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") * settings.scale
    if settings.bias is not None:
        assert settings.bias.shape[2:] == scores.shape[2:] and settings.window is None
        scores += settings.bias.astype("float32")
    i, j = jnp.indices((1, 1, *scores.shape[2:]))[2:]
    if settings.causal:
        scores = jnp.where((j <= i) & (i - j < (settings.window or q.shape[1])), scores, -jnp.inf)
    if settings.lengths:
        scores = jnp.where(j < settings.lengths[1][:, None, None, None], scores, -jnp.inf)
    return scores


def _past_its_length(settings, side, x, value):
    if not settings.lengths:
        return x
    inside = jnp.arange(x.shape[1])[None] < settings.lengths[side][:, None]
    return jnp.where(jnp.expand_dims(inside, range(2, x.ndim)), x, value)


def _forward(settings, q, k, v):
    assert q.shape[3] == v.shape[3] and q.shape[3] % 8 == 0
    scores = _scores(settings, q, k)
    lse = jax.nn.logsumexp(scores, -1)
    v = jnp.repeat(v, q.shape[2] // v.shape[2], 2).astype("float32")
    out = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).astype(q.dtype)
    undefined = functools.partial(_past_its_length, settings, 0, value=jnp.nan)
    return [undefined(out), undefined(lse.swapaxes(1, 2)).swapaxes(1, 2)]


def _backward(settings, q, k, v, lse, out, cotangent, *, trained):
    """As the kernel does, it trusts the log-sum-exp that it is given."""
    dtype, repeats = q.dtype, q.shape[2] // k.shape[2]
    weights = jnp.exp(_scores(settings, q, k) - lse[..., None]).transpose(0, 2, 1, 3)
    weights = _past_its_length(settings, 0, weights, 0)
    q, out, cotangent = (
        _past_its_length(settings, 0, x, 0).astype("float32") for x in (q, out, cotangent)
    )
    k, v = (jnp.repeat(x, repeats, 2).astype("float32") for x in (k, v))
    mean = (out * cotangent).sum(3, keepdims=True)
    change = weights * (jnp.einsum("bqhd,bkhd->bqhk", cotangent, v) - mean)

    def of_groups(by_score, by_query):
        each = jnp.einsum("bqhk,bqhd->bkhd", by_score, by_query)
        return each.reshape(*each.shape[:2], -1, repeats, each.shape[3]).sum(3)

    dq = jnp.einsum("bqhk,bkhd->bqhd", change, k) * settings.scale
    sides = (0, dq), (1, of_groups(change, q) * settings.scale), (1, of_groups(weights, cotangent))
    found = [_past_its_length(settings, side, x, jnp.nan) for side, x in sides]
    if trained:
        shared = [d for d in (0, 1) if settings.bias.shape[d] == 1]
        found.append(change.transpose(0, 2, 1, 3).sum(shared, keepdims=True))
    return [x.astype(dtype) for x in found]


@pytest.fixture
def written_cudnn(monkeypatch):
    """Passes for cuDNN run all that surrounds its two kernels, with those written out."""
    monkeypatch.setattr(cudnn_call, "forward", _forward)
    monkeypatch.setattr(cudnn_call, "backward", _backward)
    for name in ("forward", "backward"):

        def run(kernel, x, name=name, in_tiles=getattr(passes, name)):  # noqa: B008
            if kernel.implementation == "tiles":
                return in_tiles(kernel, x)
            return getattr(cudnn, name)(kernel, x, spread=False)

        monkeypatch.setattr(passes, name, run)
