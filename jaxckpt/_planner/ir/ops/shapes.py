"""Primitives that only move elements, to places that are known in advance."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from jaxckpt._planner.ir.ops.parameters import is_none
from jaxckpt._planner.ir.ops.record import (
    ALL,
    FIRST,
    EdgeFill,
    Fusion,
    Rule,
    Shapes,
    Site,
    Slide,
    Split,
    Tap,
    all_but,
    along,
    dropping,
    following,
    replaced,
)

_MOVE = Rule(fusion=Fusion.INDEXED, mergeable=True, additive=ALL)
_VIEW = Rule(fusion=Fusion.VIEW, mergeable=True, additive=FIRST)


def _sliced(site: Site) -> list[int]:
    params, shape = site.params, site.ins[0]
    strides = params["strides"] or [1] * len(shape)
    ranges = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
    return [d for d, taken in enumerate(ranges) if taken != (0, shape[d], 1)]


def _padded(site: Site) -> list[int]:
    return [d for d, pad in enumerate(site.params["padding_config"]) if any(pad)]


def _slice_slides(site: Site) -> Iterator[Slide]:
    def params(d: int, old: Mapping[str, Any], length: int, _: Any) -> dict[str, Any]:
        ends = {"start_indices": 0, "limit_indices": length}
        return {key: replaced(old[key], d, end) for key, end in ends.items()}

    for d in _sliced(site):
        stride = site.params["strides"][d] if site.params["strides"] else 1
        taps = Tap(int(site.params["start_indices"][d]), int(stride)), Tap()
        yield Slide((d,), (d,), site.outs[0][d], taps, functools.partial(params, d))


def _pad_slides(site: Site) -> Iterator[Slide]:
    def params(d: int, old: Mapping[str, Any], _: int, padding: tuple[int, int]) -> dict[str, Any]:
        config = old["padding_config"]
        return {"padding_config": replaced(config, d, (*padding, config[d][2]))}

    for d in _padded(site):
        low, _, interior = map(int, site.params["padding_config"][d])
        taps = Tap(-low, dilation=interior + 1, fill=EdgeFill.GIVEN), Tap(), Tap()
        yield Slide((d, None), (d,), site.outs[0][d], taps, functools.partial(params, d))


def _piece_taps(pieces: Shapes, d: int) -> list[Tap]:
    starts = itertools.accumulate((shape[d] for shape in pieces[:-1]), initial=0)
    return [Tap(-start) for start in starts]


def _concatenate_slides(site: Site) -> Iterator[Slide]:
    d = site.params["dimension"]
    taps = *_piece_taps(site.ins, d), Tap()
    yield Slide((d,) * len(site.ins), (d,), site.outs[0][d], taps, placed=True)


def _split_slides(site: Site) -> Iterator[Slide]:
    d = site.params["axis"]
    taps = Tap(), *_piece_taps(site.outs, d)
    yield Slide((d,), (d,) * len(site.outs), site.ins[0][d], taps, placed=True)


def _tile(site: Site) -> Iterator[Split]:
    if len(site.ins[0]) == len(site.outs[0]):
        yield from along([d for d, n in enumerate(site.params["reps"]) if n == 1], site)


def _broadcast(site: Site) -> Iterator[Split]:
    shape = site.ins[0]
    source = {d: i for i, d in enumerate(site.params["broadcast_dimensions"]) if shape[i] != 1}
    if len(site.operands) == 1:
        yield from (Split((source.get(d),), (d,)) for d in range(len(site.outs[0])))


def _transpose(site: Site) -> Iterator[Split]:
    return (Split((i,), (d,)) for d, i in enumerate(site.params["permutation"]))


def _reshape(site: Site) -> Iterator[Split]:
    """Two axes that follow equally many elements cut the data alike, into any common divisor."""
    old, new = site.ins[0], site.outs[0]
    starts = {math.prod(old[:i]): i for i, extent in enumerate(old) if extent > 1}
    for d, extent in enumerate(new):
        if extent > 1 and (before := math.prod(new[:d])) in starts:
            yield Split((starts[before],), (d,))


def _stack(site: Site) -> Iterator[Split]:
    undone = Site(site.node, site.results, site.operands)
    return (Split(back.outs, back.ins) for back in dropping(undone, [site.params["axis"]]))


RULES = {
    "broadcast_in_dim": _VIEW.but(
        splits=_broadcast, resize=lambda _, new: {"shape": new.outs[0]}
    ).taking("shape broadcast_dimensions sharding"),
    "concatenate": _MOVE.but(
        splits=all_but(lambda site: [site.params["dimension"]]), slides=_concatenate_slides
    ).taking("dimension"),
    "iota": Rule(fusion=Fusion.INDEXED, mergeable=True).taking("dtype shape dimension sharding"),
    "pad": _MOVE.but(splits=all_but(_padded), slides=_pad_slides).taking("padding_config"),
    "reshape": _VIEW.but(
        splits=_reshape, resize=lambda _, new: {"new_sizes": new.outs[0]}, fusion=Fusion.ALIAS
    ).taking("new_sizes sharding", dimensions=is_none),
    # It transposes first. The front end writes it as those two steps.
    "transposed_reshape": _VIEW.but(primitive="reshape").taking("new_sizes sharding dimensions"),
    "rev": _MOVE.but(splits=all_but(lambda site: site.params["dimensions"])).taking("dimensions"),
    "slice": _MOVE.but(
        splits=all_but(_sliced), slides=_slice_slides, resize=following("limit_indices")
    ).taking("start_indices limit_indices strides"),
    "split": _MOVE.but(
        splits=all_but(lambda site: [site.params["axis"]]), slides=_split_slides
    ).taking("axis sizes"),
    "squeeze": _VIEW.but(splits=_reshape, fusion=Fusion.ALIAS).taking("dimensions"),
    "stack": _MOVE.but(splits=_stack).taking("axis"),
    "tile": _MOVE.but(splits=_tile).taking("reps"),
    "transpose": _VIEW.but(splits=_transpose).taking("permutation"),
    "unstack": _MOVE.but(splits=lambda site: dropping(site, [site.params["axis"]])).taking("axis"),
}
