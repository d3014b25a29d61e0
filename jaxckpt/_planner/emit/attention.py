"""cuDNN's attention where JAX can't lower it: on other platforms, or on a partly manual mesh."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import source_info_util

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Graph, Node
from jaxckpt._planner.ir.ops import Split
from jaxckpt._planner.ir.ops.kernels import FUSED_SCOPE


def lowerable(graph: Graph, node: Node, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """One pass of the kernel, in a form that compiles wherever the plan may have put it."""
    if FUSED_SCOPE in str(source_info_util.current_name_stack()):
        # JAX's own rule for `vmap` fails on a mask that the heads share.
        kernel = sequential_vmap(functools.partial(_portable, kernel, node.params))
    mesh = jax.sharding.get_abstract_mesh()
    others = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    if not others or mesh.manual_axes == graph.avals[node.ins[0]].sharding.mesh.manual_axes:
        return kernel
    # The plan has made the batch's axes manual. The rest then must be too, and get the heads.
    ways, whole = math.prod(mesh.shape[name] for name in others), [None] * len(node.ins)

    def is_of_heads(split: Split) -> bool:
        cut = zip(node.ins, split.ins, strict=True)
        even = all(graph.values[v].shape[d] % ways == 0 for v, d in cut if d is not None)
        return even and bool(split.ins[0]) and ops.SUM not in split.outs

    splits = filter(is_of_heads, ops.splits(node, graph.values))
    ins, outs = (
        tuple(jax.P() if d is None else jax.P(*[None] * d, others) for d in axes)
        for axes in next(splits, (whole, whole[: len(node.outs)]))
    )
    options = {"in_specs": ins, "out_specs": outs, "axis_names": set(others), "check_vma": False}
    return jax.shard_map(lambda *operands: tuple(kernel(*operands)), **options)


def _portable(kernel: Callable[..., Any], params: Mapping[str, Any], *operands: Any) -> list[Any]:
    """A plan for a card then runs on a CPU too. Only the platform's own branch is compiled."""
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
