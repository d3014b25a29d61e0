"""Multi-head attention cells, each a jit in a checkpoint in a jit in a checkpoint.

A layout names the axes of the projected queries, keys and values: batch (N), time (T) and heads
(K), with the features last. The cell's input and output are time-major if the layout is.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from numpy.random import Generator

import jaxckpt
from jaxckpt import layers
from jaxckpt._parity_suite import references
from jaxckpt._parity_suite.case import Case, Pair, kernel, load, torch_checkpoint

_BATCH, _QUERIES, _WIDTH, _HEADS = 2, 10, 16, 4
# Relative positions further apart than this share a bias.
_REACH = 4


def _cell(
    rng: Generator,
    *,
    layout: str = "NTK",
    cross: bool = False,
    masked: bool = False,
    relative: bool = False,
) -> Pair:
    torch = load("torch")
    keys, outer = 7 if cross else _QUERIES, layout.replace("K", "")

    def attend(q: Any, k: Any, v: Any, table: Any, mask: Any) -> Any:
        bias = None
        if table is not None:
            offsets = jnp.arange(keys) - jnp.arange(_QUERIES)[:, None]
            bias = table[:, offsets.clip(-_REACH, _REACH) + _REACH]
        q, k, v = (jnp.einsum(f"{layout}d->NTKd", x) for x in (q, k, v))
        mixed = layers.attention(q, k, v, mask=mask, bias=bias, chunk_size=4)
        return jnp.einsum(f"NTKd->{layout}d", mixed)

    def ours(params: Any, x: Any, memory: Any, mask: Any) -> Any:
        source = x if memory is None else memory
        q, k, v = (
            jnp.einsum(f"{outer}c,cKd->{layout}d", y, params[name])
            for y, name in ((x, "query"), (source, "key"), (source, "value"))
        )
        mixed = jaxckpt.checkpoint(jax.jit(attend))(q, k, v, params.get("positions"), mask)
        return jnp.einsum(f"{layout}d,Kdc->{outer}c", mixed, params["out"])

    def cell(params: Any, x: Any, memory: Any, mask: Any) -> Any:
        def batch_first(y: Any) -> Any:
            return y if outer == "NT" else y.transpose(0, 1)

        def project(y: Any, name: str) -> Any:
            flat = batch_first(y) @ params[name].flatten(1)
            return flat.unflatten(-1, (_HEADS, -1)).transpose(1, 2)

        bias, source = None, x if memory is None else memory
        if relative:
            rows = [
                [min(max(j - i, -_REACH), _REACH) for j in range(keys)] for i in range(_QUERIES)
            ]
            bias = params["positions"][:, torch.tensor(rows) + _REACH]
        q, k, v = project(x, "query"), project(source, "key"), project(source, "value")
        mixed = references.attention(q, k, v, mask=mask, bias=bias)
        return batch_first(mixed.transpose(1, 2).flatten(2) @ params["out"].flatten(0, 1))

    def sequence(length: int) -> np.ndarray:
        return rng.normal(size=(*({"N": _BATCH, "T": length}[axis] for axis in outer), _WIDTH))

    params: dict[str, np.ndarray] = {
        name: kernel(rng, _WIDTH, _WIDTH).reshape(_WIDTH, _HEADS, -1)
        for name in ("query", "key", "value")
    }
    params["out"] = kernel(rng, _HEADS, _WIDTH // _HEADS, _WIDTH)
    if relative:
        params["positions"] = rng.normal(size=(_HEADS, 2 * _REACH + 1))
    mask = None
    if masked:
        # Every query keeps one key, which isn't always in the first tile.
        mask = rng.random((_BATCH, 1, _QUERIES, keys)) < 0.5
        mask |= np.arange(keys) == rng.integers(keys, size=(_BATCH, 1, _QUERIES, 1))
    args = params, sequence(_QUERIES), sequence(keys) if cross else None, mask
    return Pair(jaxckpt.checkpoint(jax.jit(ours)), functools.partial(torch_checkpoint, cell), args)


CASES = {
    name: Case(functools.partial(_cell, **options))
    for name, options in {
        "self": {},
        "cross": {"cross": True},
        "masked": {"masked": True},
        "relative-bias": {"relative": True},
        "heads-first": {"layout": "NKT", "masked": True, "relative": True},
        "time-major": {"layout": "TNK", "cross": True, "masked": True},
    }.items()
}
