"""cuDNN's attention for platforms that lack it, so that a plan for a card also runs on a CPU."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp


def portable(kernel: Callable[..., Any], params: Mapping[str, Any], *operands: Any) -> list[Any]:
    """Either pass of a kernel that the planner put in. Only the platform's branch is compiled."""
    types = jax.eval_shape(kernel, *operands)

    def elsewhere(*operands: Any) -> list[Any]:
        found = _written_out(
            *operands[:4],
            *operands[10:],
            scale=params["scale"],
            causal=params["mask_type"].name == "CAUSAL",
            window=params["sliding_window_length"],
        )
        return [x.astype(like.dtype) for x, like in zip(found, types, strict=False)]

    return lax.platform_dependent(*operands, cuda=lambda *xs: list(kernel(*xs)), default=elsewhere)


@functools.partial(jax.jit, static_argnames=("scale", "causal", "window"))
def _written_out(
    q: Any, k: Any, v: Any, bias: Any, *backward: Any, scale: float, causal: bool, window: Any
) -> list[Any]:
    """The result and the softmax's statistics; or given those and a cotangent, the gradients."""
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    shared = k.shape[2]
    k, v = (jnp.repeat(x, q.shape[2] // shared, 2) for x in (k, v))
    scores = product("bqhd,bkhd->bhqk", q, k) * scale
    scores += bias.astype(jnp.float32) if bias.size else 0
    if causal:
        distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])[None]
        visible = (distance >= 0) & (distance < (window or q.shape[1]))
        scores = jnp.where(visible[None, None], scores, -jnp.inf)
    statistics = backward[0] if backward else jax.nn.logsumexp(scores, -1)
    weights = jnp.exp(scores - statistics[..., None])
    if not backward:
        return [product("bhqk,bkhd->bqhd", weights.astype(v.dtype), v), statistics]
    _, out, cotangent = backward
    mean = product("bqhd,bqhd->bhq", cotangent, out)[..., None]
    change = weights * (product("bqhd,bkhd->bhqk", cotangent, v) - mean)

    def of_groups(by_score: Any, by_query: Any) -> Any:
        each = product("bhqk,bqhd->bkhd", by_score.astype(q.dtype), by_query)
        return each.reshape(*each.shape[:2], shared, -1, each.shape[3]).sum(3)

    spread = tuple(d for d, extent in enumerate(bias.shape) if extent == 1)
    return [
        product("bhqk,bkhd->bqhd", change.astype(k.dtype), k) * scale,
        of_groups(change, q) * scale,
        of_groups(weights, cotangent),
        change.sum(spread, keepdims=True),
    ]
