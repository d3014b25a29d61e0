"""The two passes of the attention that plans fuse, and that `layers.attention` calls.

Their `kernel` parameter names their operands: see `layers/_attention/kernel.py`.
"""

import math
from collections.abc import Iterator
from typing import Any

from jaxckpt._planner.ir.ops.record import SUM, Rule, Site, Split


def _splits(site: Site) -> Iterator[Split]:
    """Along the batch, and along the heads, where each key's head goes with its group."""
    kernel = site.params["kernel"]
    x = kernel.operands(site.ins)
    for axis, of_scores in ((0, 0), (2, 1)):
        keys = axis if x.k[axis] > 1 else None
        arrays = [of_scores if shape[of_scores] > 1 else None for shape in (*x.biases, *x.masks)]
        live = [0 if axis == 0 else None] if kernel.live else []
        ins = (axis, keys, keys, *arrays, *live)
        if x.q[axis] == 1:
            continue
        if x.cotangent is None:
            yield Split(ins, (axis,) * 3)
        else:
            gradients = (*ins[:3], *(arrays[index] for index in kernel.trained))
            yield Split((*ins, *[axis] * 4), tuple(SUM if d is None else d for d in gradients))


def _scratch(site: Site) -> int:
    kernel = site.params["kernel"]
    x, shapes = kernel.operands(site.operands), kernel.operands(site.ins)
    arrays = [value for value in (x.q, x.k, x.v, x.out, x.cotangent) if value]
    if kernel.implementation == "tiles":
        # Each array is copied with its heads first, and results are added up in float32.
        tile = math.prod(kernel.tiling(shapes.q, shapes.k)[0]) * shapes.q[2]
        summed = sum(value.elements for value in site.results)
        return sum(value.size for value in arrays) + 4 * (summed + 3 * tile)
    size = 0
    if x.cotangent:
        # The queries' gradient is added up in float32, and grouped keys' for each head apart.
        group = shapes.q[2] // shapes.k[2]
        size += 4 * x.q.elements + (group * (x.k.size + x.v.size) if group > 1 else 0)
    if kernel.reads_dense_bias(shapes):
        return size + dense_bias(shapes) * x.q.itemsize * (2 if kernel.trained else 1)
    # Padding is sorted to the end.
    return size + (sum(value.size for value in arrays) if kernel.masks else 0)


def dense_bias(shapes: Any) -> int:
    """The elements of the one array that cuDNN is given for all biases and masks."""
    given = (*shapes.biases, *shapes.masks)
    batch, heads = (max((shape[d] for shape in given), default=1) for d in (0, 1))
    return batch * heads * shapes.q[1] * shapes.k[1]


_PASS = Rule(_splits, mergeable=True, opaque=True, unit="attention", scratch=_scratch).taking(
    "kernel partitioned"
)

RULES = {
    "attention_forward": _PASS,
    "attention_backward": _PASS.but(additive=slice(-1, None)),
}
