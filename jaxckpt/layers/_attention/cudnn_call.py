"""cuDNN's two kernels, one at a time.

JAX offers them only as one function with a derivative, which keeps the softmax's statistics to
itself, and refuses heads above 128 unless a Hopper card is attached. So a small call of that
function is traced, and its two primitives are applied to the true operands. This relies on the
order of their operands and on their `variadic_args`, which `tests/accelerators` checks.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax import numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.private.equations import inner_jaxprs


class CudnnSettings(NamedTuple):
    """What cuDNN is told besides the queries, the keys and the values.

    Attributes:
        window: A query sees only so many keys, up to its own.
        bias: Added to the scaled scores, `(batch or 1, heads or 1, queries, keys)`.
        lengths: How many queries, and how many keys, each example has. Results past them are
            undefined.
    """

    scale: float
    causal: bool
    window: int | None
    bias: Any
    lengths: tuple[Any, Any] | None


def forward(settings: CudnnSettings, q: Any, k: Any, v: Any) -> list[jax.Array]:
    """The output, and the log-sum-exp of the scores as `(batch, heads, queries)`."""
    return _bind("fwd", settings, (q, k, v), (), trained=False)


def backward(settings: CudnnSettings, *arrays: Any, trained: bool) -> list[jax.Array]:
    """From q, k, v, the log-sum-exp, the output and its cotangent, to the first three's gradients.

    The bias's follows them if it is `trained`.
    """
    return _bind("bwd", settings, arrays[:3], arrays[3:], trained=trained)


def _bind(name: str, settings: CudnnSettings, first: Any, last: Any, *, trained: bool) -> list[Any]:
    scale, causal, window, bias, lengths = settings
    biased, dtype = bias is not None, first[0].dtype
    eqn = _equations(dtype, scale, causal, window, biased, lengths is not None)[name]
    absent = jnp.zeros(0, dtype)
    # The last four are for packed sequences and paged keys.
    middle = bias if biased else absent, *(lengths or [absent] * 2), *[absent] * 4
    params = eqn.params | {"variadic_args": (biased, trained)}
    return list(eqn.primitive.bind(*first, *middle, *last, **params))


@functools.cache
def _equations(
    dtype: Any, scale: float, causal: bool, window: int | None, biased: bool, padded: bool
) -> dict[str, JaxprEqn]:
    def both(x: Any) -> Any:
        lengths = jnp.ones(1, jnp.int32) if padded else None
        attend = functools.partial(
            jax.nn.dot_product_attention,
            bias=jnp.zeros((1, 1, 2, 2), dtype) if biased else None,
            scale=scale,
            is_causal=causal,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            local_window_size=None if window is None else (window - 1, 0),
            implementation="cudnn",
        )
        return jax.vjp(attend, x, x, x)[1](x)

    jaxpr = jax.make_jaxpr(both)(jax.ShapeDtypeStruct((1, 2, 1, 8), dtype)).jaxpr
    found = {eqn.primitive.name: eqn for eqn in _walk(jaxpr)}
    return {name: found[f"dot_product_attention_{name}_wrapper"] for name in ("fwd", "bwd")}


def _walk(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from _walk(inner)
