"""Matmuls and convolutions."""

import enum
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt._planner.ir.ops.parameters import named
from jaxckpt._planner.ir.ops.record import (
    SUM,
    EdgeFill,
    Rule,
    Site,
    Slide,
    Split,
    Tap,
    keeps_precision,
    repadding,
)


def _free_axes(site: Site) -> list[list[int]]:
    contracted, batch = site.params["dimension_numbers"]
    return [
        [d for d in range(len(shape)) if d not in (*contracted[side], *batch[side])]
        for side, shape in enumerate(site.ins)
    ]


def dot_splits(site: Site) -> Iterator[Split]:
    (contracted, batch), (left, right) = site.params["dimension_numbers"], _free_axes(site)
    result = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (Split(operands, (d,)) for d, operands in enumerate(result))
    yield from (Split(operands, (SUM,)) for operands in zip(*contracted, strict=True))


def dot_dimensions(site: Site) -> tuple[int, int, int, int]:
    (contracted, batch), (left, right) = site.params["dimension_numbers"], _free_axes(site)
    a, b = site.ins

    def extent(shape: tuple[int, ...], axes: list[int]) -> int:
        return math.prod(shape[d] for d in axes)

    return extent(a, batch[0]), extent(a, left), extent(b, right), extent(a, contracted[0])


def _dot_copies(site: Site) -> int:
    """XLA on CPU wants the batch axes first, and the left operand's contracted axes last."""
    contracted, batch = site.params["dimension_numbers"]
    rank = len(site.operands[0].shape)
    moved = [tuple(axes) != tuple(range(len(axes))) for axes in batch]
    moved[0] |= min(contracted[0], default=rank) < rank - len(contracted[0])
    return sum(value.size for value, copied in zip(site.operands, moved, strict=True) if copied)


def _conv(site: Site) -> Iterator[Split]:
    params = site.params
    image, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Split((image[0], None), (result[0],))
    if params["feature_group_count"] == 1:
        yield Split((image[1], kernel[1]), (SUM,))
    if params["batch_group_count"] == params["feature_group_count"] == 1:
        yield Split((None, kernel[0]), (result[1],))


def _conv_slides(site: Site) -> Iterator[Slide]:
    params = site.params
    spatial = zip(*(axes[2:] for axes in params["dimension_numbers"]), strict=True)
    for i, (image, kernel, result) in enumerate(spatial):
        stride, gap = int(params["window_strides"][i]), int(params["rhs_dilation"][i])
        width, extent = site.ins[1][kernel], site.outs[0][result]
        tap = Tap(
            -int(params["padding"][i][0]), 1, 1, int(params["lhs_dilation"][i]), EdgeFill.ZERO
        )
        if width <= extent:
            taps = tap._replace(stride=stride, span=(width - 1) * gap + 1), Tap(), Tap()
            yield Slide((image, None), (result,), extent, taps, repadding(i))
        else:
            # A kernel's gradient slides the cotangent over the image, and so sums along it.
            tap = tap._replace(stride=gap, span=(extent - 1) * stride + 1)
            taps = tap, Tap(fill=EdgeFill.ZERO), Tap()
            yield Slide((image, kernel), (SUM,), width, taps, repadding(i))


def _conv_copies(site: Site) -> int:
    """A kernel's gradient has its batch axis elsewhere than first, and is transposed for it."""
    transposed = site.params["dimension_numbers"][0][0] != 0
    return sum(value.size for value in site.operands) if transposed else 0


# The members of `lax.Precision` and of `lax.DotAlgorithmPreset`, by the range that they work in.
_is_full_range = named(
    """
    DEFAULT HIGH HIGHEST BF16_BF16_BF16 BF16_BF16_F32 BF16_BF16_F32_X3 BF16_BF16_F32_X6
    BF16_BF16_F32_X9 TF32_TF32_F32 TF32_TF32_F32_X3 F32_F32_F32 F64_F64_F64
    """
)
_FULL_RANGE_TYPES = ("bfloat16", "float32", "float64")


def _has_full_range(precision: Any) -> bool:
    """Whether a precision is known to keep the range of float32. "F16_F16_F32" does not."""
    if isinstance(precision, enum.Enum):
        return _is_full_range(precision)
    if hasattr(precision, "accumulation_type"):
        # A `lax.DotAlgorithm` starts with the types of its operands and of its sums.
        return all(np.dtype(dtype).name in _FULL_RANGE_TYPES for dtype in precision[:3])
    return precision is None or all(map(_is_full_range, precision))


def _has_short_range(site: Site) -> bool:
    return not _has_full_range(site.params["precision"])


PRODUCT = Rule(
    mergeable=True,
    multiplicative=True,
    exact=lambda site: keeps_precision(site) and not _has_short_range(site),
    short_range=_has_short_range,
).taking("precision preferred_element_type out_sharding")

RULES = {
    "dot_general": PRODUCT.but(
        splits=dot_splits, unit="matmul", dimensions=dot_dimensions, scratch=_dot_copies
    ).taking("dimension_numbers"),
    "conv_general_dilated": PRODUCT.but(
        splits=_conv, slides=_conv_slides, unit="convolution", scratch=_conv_copies
    ).taking(
        """
        dimension_numbers window_strides padding lhs_dilation rhs_dilation feature_group_count
        batch_group_count
        """
    ),
}
