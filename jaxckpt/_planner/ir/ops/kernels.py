"""Fused kernels: cuDNN's attention, grouped and scaled matmuls, and calls of foreign code."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from jaxckpt._base.private.stacks import foreign_call_vmaps
from jaxckpt._planner.ir.ops import attention, pallas, products
from jaxckpt._planner.ir.ops.parameters import is_none
from jaxckpt._planner.ir.ops.record import SUM, EdgeFill, Rule, Site, Slide, Split, Tap, along

# Among the operands of cuDNN's attention. Its backward pass has three more than its forward pass:
# the softmax's statistics, the result, and the result's cotangent. One that is not given is empty.
_Q, _K, _BIAS, _Q_LENGTHS, _K_LENGTHS, _OFFSETS, _PAGES, _COTANGENT = 0, 1, 3, 4, 5, 6, 8, 12


def _heads_axis(site: Site) -> int:
    return 1 if site.params["layout"] else 2


def _attention(site: Site) -> Iterator[Split]:
    """Along the batch, and along the heads, where each key's head goes with its group."""
    params, ins = site.params, site.ins
    # Draws and score functions see the place in the batch. Packed rows move between examples.
    if params["dropout_rate"] or params.get("score_mod") or ins[_OFFSETS] + ins[_PAGES] != (0, 0):
        return
    for axis, of_scores in ((0, 0), (_heads_axis(site), 1)):
        keys = axis if ins[_K][axis] > 1 else None
        bias = of_scores if len(ins[_BIAS]) == 4 and ins[_BIAS][of_scores] > 1 else None
        lengths = (0 if axis == 0 and ins[i] != (0,) else None for i in (_Q_LENGTHS, _K_LENGTHS))
        operands = (axis, keys, keys, bias, *lengths, *[None] * 4, of_scores, axis, axis)
        gradients = (SUM if a is None else a for a in operands[: len(site.outs)])
        results = gradients if len(ins) > _COTANGENT else (axis, of_scores)[: len(site.outs)]
        if ins[_Q][axis] > 1:
            yield Split(operands[: len(ins)], tuple(results))


def _attention_workspace(site: Site) -> int:
    """The queries' gradient is added up in float32, and grouped keys' for each head apart."""
    q, k, v = site.operands[:3]
    group = q.shape[_heads_axis(site)] // k.shape[_heads_axis(site)]
    return 4 * q.elements + (group * (k.size + v.size) if group > 1 else 0)


def _as_dot(site: Site, numbers: Any) -> Site:
    """The site of the matmul of a kernel's first two operands."""
    node = dataclasses.replace(site.node, params={"dimension_numbers": numbers})
    return Site(node, site.operands[:2], site.results)


def _ragged_numbers(site: Site) -> tuple[Any, int, tuple[int, ...]]:
    numbers = site.params["ragged_dot_dimension_numbers"]
    (ragged,) = numbers.lhs_ragged_dimensions
    return numbers.dot_dimension_numbers, ragged, tuple(numbers.rhs_group_dimensions)


def _ragged(site: Site) -> Iterator[Split]:
    """Every axis but the ragged one and the groups'. Sizes have the axes before the ragged one."""
    ((contracted, theirs), (batch, paired)), ragged, groups = _ragged_numbers(site)
    left = [d for d in range(len(site.ins[0])) if d not in (*contracted, *batch)]
    right = [d for d in range(len(site.ins[1])) if d not in (*theirs, *paired, *groups)]
    order = [*batch, *(contracted if ragged in contracted else left)]
    prefix = order[: order.index(ragged)] if len(site.ins[2]) > 1 else []
    free = [*zip(batch, paired, strict=True), *((d, None) for d in left)]
    free += [(None, d) for d in right]
    # If the ragged axis is summed over, the result has a first axis for the groups.
    results = [(pair, d) for d, pair in enumerate(free, 1 if ragged in contracted else 0)]
    for (a, b), d in (*results, *((pair, SUM) for pair in zip(contracted, theirs, strict=True))):
        if a != ragged:
            yield Split((a, b, prefix.index(a) if a in prefix else None), (d,))


def _ragged_slides(site: Site) -> Iterator[Slide]:
    """Along the ragged axis, where a window has a part of each group."""
    ((contracted, theirs), (batch, _)), ragged, _ = _ragged_numbers(site)
    extent = site.ins[0][ragged]
    if ragged in batch:
        return
    if ragged in contracted:
        taps = Tap(fill=EdgeFill.ZERO), Tap(fill=EdgeFill.ZERO), Tap(), Tap()
        ins = ragged, theirs[contracted.index(ragged)], None
        yield Slide(ins, (SUM,), extent, taps, placed=True)
    else:
        d = len(batch) + sum(a not in (*contracted, *batch) for a in range(ragged))
        yield Slide((ragged, None, None), (d,), extent, (Tap(),) * 4, placed=True)


def _ragged_dimensions(site: Site) -> tuple[int, int, int, int]:
    """XLA on CPUs and GPUs multiplies each row by every group's weights, with a mask."""
    numbers, ragged, groups = _ragged_numbers(site)
    batch, m, n, k = products.dot_dimensions(_as_dot(site, numbers))
    count = 1 if ragged in numbers[1][0] else site.ins[2][-1]
    return (batch, m, n // count, k * count) if groups else (batch, m * count, n, k)


def _ragged_masked(site: Site) -> int:
    """The copy of the left operand that XLA masks for each group."""
    numbers, ragged, _ = _ragged_numbers(site)
    return 0 if ragged in numbers[1][0] else site.ins[2][-1] * site.operands[0].size


def _scaled_dot(site: Site) -> Site:
    # `jax.nn.scaled_matmul` has one layout, and so no numbers.
    return _as_dot(site, site.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,)))))


def _scaled(site: Site) -> Iterator[Split]:
    """A scale has its operand's axes, but for the contracted ones."""
    for ins, outs in products.dot_splits(_scaled_dot(site)):
        if outs != (SUM,):
            yield Split(ins * 2, outs)


@functools.lru_cache(maxsize=256)
def _mapped_axes(eqn: Any) -> int:
    """How many leading axes `vmap` gave a foreign call."""
    if eqn.params["vmap_method"] not in ("broadcast_all", "expand_dims"):
        return 0
    return foreign_call_vmaps(eqn.source_info)


def _foreign(site: Site) -> Iterator[Split]:
    return along(range(_mapped_axes(site.node.eqn)), site)


def _foreign_results(_: Site, new: Site) -> dict[str, Any]:
    pairs = zip(new.params["result_avals"], new.outs, strict=True)
    return {"result_avals": tuple(aval.update(shape=shape) for aval, shape in pairs)}


_KERNEL = Rule(mergeable=True, opaque=True)
_ATTENTION = _KERNEL.but(splits=_attention, unit="attention").taking(
    "scale seed dropout_rate variadic_args mask_type sliding_window_length is_training score_mod",
    layout=lambda layout: layout in (0, 1),
)
# Its results include maxima over the whole batch.
_FP8_ATTENTION = _KERNEL.but(unit="attention").taking("scale use_causal_mask layout is_training")
_SCALED = _KERNEL.but(
    splits=_scaled,
    unit="matmul",
    dimensions=lambda site: products.dot_dimensions(_scaled_dot(site)),
).taking("preferred_element_type")

RULES = {
    **attention.RULES,
    "dot_product_attention_fwd_wrapper": _ATTENTION,
    "dot_product_attention_bwd_wrapper": _ATTENTION.but(
        additive=slice(_COTANGENT, _COTANGENT + 1), scratch=_attention_workspace
    ),
    "dot_product_attention_fp8_fwd_wrapper": _FP8_ATTENTION,
    "dot_product_attention_fp8_bwd_wrapper": _FP8_ATTENTION,
    "ffi_call": _KERNEL.but(splits=_foreign, resize=_foreign_results).taking(
        """
        result_avals vmap_method target_name has_side_effect input_layouts output_layouts
        input_output_aliases custom_call_api_version legacy_backend_config attributes
        """
    ),
    "pallas_call": _KERNEL.but(
        splits=pallas.splits, resize=pallas.resize, pieces=pallas.pieces
    ).taking(
        """
        jaxpr grid_mapping mesh cost_estimate metadata compiler_params debug interpret
        input_output_aliases out_avals name
        """
    ),
    "ragged_dot_general": products.PRODUCT.but(
        splits=_ragged,
        slides=_ragged_slides,
        unit="matmul",
        dimensions=_ragged_dimensions,
        scratch=_ragged_masked,
    ).taking("ragged_dot_dimension_numbers", group_offset=is_none),
    "scaled_dot": _SCALED.taking("dimension_numbers"),
    "scaled_matmul_wrapper": _SCALED,
}
