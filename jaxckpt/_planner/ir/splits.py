"""For each primitive, the axes along which its work is independent.

A split says: give the node the same slice of each of these operand axes, and the other operands
whole, and it returns that slice of each result, or a term of a result's sum. A primitive with no
rule has no splits, so nothing is ever chunked across it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node, Value

SUM = -1
Axes = tuple[int | None, ...]
Shapes = Sequence[tuple[int, ...]]


class Split(NamedTuple):
    """An axis, or None for "whole", for each operand; an axis, or `SUM`, for each result."""

    ins: Axes
    outs: Axes


def splits(node: Node, values: Sequence[Value]) -> list[Split]:
    """The ways to divide a node's work."""
    rule = _RULES.get(node.op)
    if rule is None or node.effectful:
        return []
    if node.op == "random_bits" and values[node.ins[0]].dtype != "key<fry>":
        return []  # Other generators draw for a whole batch of keys from its first.
    ins, outs = ([values[v].shape for v in side] for side in (node.ins, node.outs))
    found = list(rule(node.params, ins, outs))
    if node.op == "scatter-add" and not values[node.ins[0]].zero:
        # Each term would add the operand again.
        return [split for split in found if SUM not in split.outs]
    return found


def resized_params(node: Node, old: Sequence[Value], new: Sequence[Value]) -> dict[str, Any]:
    """The node's parameters once its values have shrunk from `old` to `new`."""
    params = dict(node.params)
    if key := {"broadcast_in_dim": "shape", "reshape": "new_sizes"}.get(node.op):
        params[key] = new[node.outs[0]].shape
    for key in {"limit_indices", "slice_sizes"} & params.keys():
        extents = zip(params[key], old[node.ins[0]].shape, new[node.ins[0]].shape, strict=True)
        params[key] = tuple(now if size == was else size for size, was, now in extents)
    return params


def _along(axes: Sequence[int], ins: Shapes, outs: Shapes) -> Iterator[Split]:
    """Splits that use one axis throughout. Scalars and operands of extent 1 are broadcast."""
    for d in axes:
        operands = tuple(d if d < len(s) and s[d] == outs[0][d] else None for s in ins)
        yield Split(operands, (d,) * len(outs))


def _except(busy: Callable[[Any, Shapes], Any]) -> "_Rule":
    def rule(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
        rank = len(outs[0])
        taken = {d % rank for d in busy(params, ins)}
        return _along([d for d in range(rank) if d not in taken], ins, outs)

    return rule


def _sliced(params: Any, ins: Shapes) -> list[int]:
    strides = params["strides"] or [1] * len(ins[0])
    ranges = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    return [d for d, taken in enumerate(ranges) if taken != (0, ins[0][d], 1)]


def _windowed(params: Any, ins: Shapes) -> list[int]:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return [
        d
        for d, padding in enumerate(params["padding"])
        if any(padding) or any(params[key][d] != 1 for key in keys if key in params)
    ]


def _differing(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [d for d, (x, y) in enumerate(zip(a, b, strict=True)) if x != y]


def _bitcast(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return _along(range(min(len(ins[0]), len(outs[0]))), ins, outs)


def _tile(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    if len(ins[0]) == len(outs[0]):
        yield from _along([d for d, n in enumerate(params["reps"]) if n == 1], ins, outs)


def _broadcast(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    source = {d: i for i, d in enumerate(params["broadcast_dimensions"]) if ins[0][i] != 1}
    if len(ins) == 1:
        yield from (Split((source.get(d),), (d,)) for d in range(len(outs[0])))


def _transpose(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return (Split((i,), (d,)) for d, i in enumerate(params["permutation"]))


def _reshape(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    """Two axes that follow equally many elements cut the data alike, into any common divisor."""
    if params.get("dimensions") is not None and "new_sizes" in params:
        return
    starts = {math.prod(ins[0][:i]): i for i, extent in enumerate(ins[0]) if extent > 1}
    for d, extent in enumerate(outs[0]):
        if extent > 1 and (before := math.prod(outs[0][:d])) in starts:
            yield Split((starts[before],), (d,))


def _dropping(key: str) -> "_Rule":
    def rule(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
        dropped = params[key] if key == "axes" else (params[key],)
        kept = [i for i in range(len(ins[0])) if i not in dropped]
        return (Split((i,), (d,) * len(outs)) for d, i in enumerate(kept))

    return rule


def _sum(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    yield from _dropping("axes")(params, ins, outs)
    yield from (Split((i,), (SUM,)) for i in params["axes"])


def _stack(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return (Split(back.outs, back.ins) for back in _dropping("axis")(params, outs, ins))


def _dot(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    contracted, batch = params["dimension_numbers"]
    left, right = (
        [d for d in range(len(ins[side])) if d not in (*contracted[side], *batch[side])]
        for side in (0, 1)
    )
    result = [*zip(*batch, strict=True), *((d, None) for d in left), *((None, d) for d in right)]
    yield from (Split(operands, (d,)) for d, operands in enumerate(result))
    yield from (Split(operands, (SUM,)) for operands in zip(*contracted, strict=True))


def _conv(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    image, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Split((image[0], None), (result[0],))
    if params["feature_group_count"] == 1:
        yield Split((image[1], kernel[1]), (SUM,))
    if params["batch_group_count"] == params["feature_group_count"] == 1:
        yield Split((None, kernel[0]), (result[1],))


def _indexed(
    numbers: Any, table: tuple[int, ...], rows: tuple[int, ...]
) -> Iterator[tuple[int | None, int | None, int]]:
    """The independent (table, indices, rows) axes of a gather of `rows`, or a scatter of them."""
    window, collapsed, addressed, table_batch, index_batch = numbers
    batched = dict(zip(index_batch, table_batch, strict=True))
    for i, d in enumerate(d for d in range(len(rows)) if d not in window):
        yield batched.get(i), i, d
    spanned = [t for t in range(len(table)) if t not in (*collapsed, *table_batch)]
    for t, d in zip(spanned, window, strict=True):
        if t not in addressed and table[t] == rows[d]:
            yield t, None, d


def _gather(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    axes = _indexed(params["dimension_numbers"], ins[0], outs[0])
    return (Split((table, index), (d,)) for table, index, d in axes)


def _scatter_add(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    axes = _indexed(params["dimension_numbers"], ins[0], ins[2])
    return (Split((t, index, d), (SUM if t is None else t,)) for t, index, d in axes)


def _scatter(params: Any, ins: Shapes, outs: Shapes) -> Iterator[Split]:
    return (split for split in _scatter_add(params, ins, outs) if SUM not in split.outs)


_Rule = Callable[[Any, Shapes, Shapes], Iterator[Split]]
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(
        ops.ELEMENTWISE | {"threefry2x32", "psum_invariant"}, _except(lambda p, ins: ())
    ),
    **dict.fromkeys(ops.REDUCTIONS, _dropping("axes")),
    **dict.fromkeys(ops.CUMULATIVE | {"split"}, _except(lambda p, ins: [p["axis"]])),
    **dict.fromkeys(ops.WINDOWED, _except(_windowed)),
    **dict.fromkeys(ops.ALIASES, _reshape),
    **dict.fromkeys(("concatenate", "sort"), _except(lambda p, ins: [p["dimension"]])),
    **dict.fromkeys(("scatter", "scatter-max", "scatter-min", "scatter-sub"), _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _conv,
    "dot_general": _dot,
    "dynamic_slice": _except(lambda p, ins: _differing(p["slice_sizes"], ins[0])),
    "dynamic_update_slice": _except(lambda p, ins: _differing(ins[0], ins[1])),
    "fft": _except(lambda p, ins: range(-len(p["fft_lengths"]), 0)),
    "gather": _gather,
    "pad": _except(lambda p, ins: [d for d, pad in enumerate(p["padding_config"]) if any(pad)]),
    "random_bits": lambda p, ins, outs: (Split((d,), (d,)) for d in range(len(ins[0]))),
    "reduce_sum": _sum,
    "rev": _except(lambda p, ins: p["dimensions"]),
    "scatter-add": _scatter_add,
    "slice": _except(_sliced),
    "stack": _stack,
    "tile": _tile,
    "top_k": _except(lambda p, ins: [p.get("axis", -1)]),
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}
