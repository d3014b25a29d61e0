"""The FLOPs of a jaxpr's matmuls, convolutions and fused kernels."""

import math
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.private.equations import inner_jaxprs


def flops(jaxpr: Jaxpr) -> int:
    """Counts two FLOPs for each multiply-add, and a scan's body once for each step."""
    return sum(map(equation_flops, jaxpr.eqns))


def equation_flops(eqn: JaxprEqn) -> int:
    """The FLOPs of one equation. A cond counts as its dearest branch, a while loop as one step."""
    name = eqn.primitive.name
    avals: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    if name in ("attention_forward", "attention_backward"):
        return eqn.params["kernel"].flops(name, [aval.shape for aval in avals[: len(eqn.invars)]])
    if name in ("dot_general", "scaled_dot"):
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * avals[-1].size * math.prod(avals[0].shape[d] for d in contracted)
    if name == "scaled_matmul_wrapper":
        return 2 * avals[-1].size * avals[0].shape[-1]
    if name == "ragged_dot_general":
        numbers = eqn.params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        # Each row meets the weights of only one group.
        taken = (*contracted, *batch, *numbers.rhs_group_dimensions)
        columns = math.prod(n for d, n in enumerate(avals[1].shape) if d not in taken)
        return 2 * avals[0].size * columns
    if name.startswith("dot_product_attention_"):
        return _attention_flops(eqn, *avals[:3])
    if name == "conv_general_dilated":
        kernel = avals[1]
        features = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
        # Dilating the input inserts zeros, which no backend multiplies.
        zeros = math.prod(eqn.params["lhs_dilation"])
        return 2 * avals[-1].size * kernel.size // max(features * zeros, 1)
    inner = [flops(jaxpr) for jaxpr in inner_jaxprs(eqn)]
    if name == "cond":
        # Of the branches for several platforms, the cheapest is the one with a kernel of its own.
        return min(inner) if eqn.params.get("branches_platforms") else max(inner)
    if name == "pallas_call":
        declared = getattr(eqn.params["cost_estimate"], "flops", 0)
        steps = (n for n in eqn.params["grid_mapping"].grid if isinstance(n, int))
        return declared or sum(inner) * math.prod(steps)
    return sum(inner) * (eqn.params["length"] if name == "scan" else 1)


def visible_pairs(queries: int, keys: int, *, causal: bool, window: int | None) -> int:
    """How many scores a fused attention kernel computes for each head."""
    if not causal and not window:
        return queries * keys
    reach = min(window or keys, keys, queries)
    return reach * queries - reach * reach // 2


def _attention_flops(eqn: JaxprEqn, q: Any, k: Any, v: Any) -> int:
    """Of cuDNN's kernel, whose backward pass makes the scores again, and then four gradients."""
    params, length = eqn.params, 2 if eqn.params["layout"] else 1
    causal = params.get("use_causal_mask") or "CAUSAL" in str(params.get("mask_type"))
    window = params.get("sliding_window_length")
    pairs = visible_pairs(q.shape[length], k.shape[length], causal=causal, window=window)
    of_keys, of_values = (3, 2) if "bwd" in eqn.primitive.name else (1, 1)
    heads = q.shape[0] * q.shape[3 - length]
    return 2 * heads * pairs * (of_keys * k.shape[3] + of_values * v.shape[3])
