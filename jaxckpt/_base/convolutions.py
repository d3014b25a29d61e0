"""Convolutions that stay fast inside a loop or a conditional.

XLA on CPU has a fast kernel for one layout (NHWC images, HWIO kernels), and converts other
convolutions to it only at the top level of a program. Elsewhere they run ten times slower, and
both gradients of a convolution have other layouts.
"""

from collections.abc import Mapping
from typing import Any

from jax import lax
from jax import numpy as jnp

_Spec = tuple[int, ...]


def convolve(x: Any, kernel: Any, params: Mapping[str, Any]) -> Any:
    """Applies the convolution primitive with `params`, in the fast layout."""
    image, weights = _fast_layout(x.ndim)
    given, new = params["dimension_numbers"], lax.ConvDimensionNumbers(image, weights, image)
    if params.get("out_sharding") is not None:
        new = given  # The sharding names the result's axes by position.
    x, kernel = jnp.moveaxis(x, given[0], new[0]), jnp.moveaxis(kernel, given[1], new[1])
    y = lax.conv_general_dilated_p.bind(x, kernel, **{**params, "dimension_numbers": new})
    return jnp.moveaxis(y, new[2], given[2])


def _fast_layout(rank: int) -> tuple[_Spec, _Spec]:
    """The axes of an image's (batch, features, *space), and of a kernel's (outs, ins, *space)."""
    return (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
