"""Primitives that only move elements, to places that are known in advance."""

import math
from collections.abc import Iterator

from jaxckpt._planner.ir.ops.record import (
    ALL,
    FIRST,
    Fusion,
    Rule,
    Site,
    Split,
    all_but,
    along,
    dropping,
    following,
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
    if site.params.get("dimensions") is not None and "new_sizes" in site.params:
        return
    old, new = site.ins[0], site.outs[0]
    starts = {math.prod(old[:i]): i for i, extent in enumerate(old) if extent > 1}
    for d, extent in enumerate(new):
        if extent > 1 and (before := math.prod(new[:d])) in starts:
            yield Split((starts[before],), (d,))


def _stack(site: Site) -> Iterator[Split]:
    undone = Site(site.node, site.results, site.operands)
    return (Split(back.outs, back.ins) for back in dropping(undone, [site.params["axis"]]))


RULES = {
    "broadcast_in_dim": _VIEW.but(splits=_broadcast, resize=lambda _, new: {"shape": new.outs[0]}),
    "concatenate": _MOVE.but(splits=all_but(lambda site: [site.params["dimension"]])),
    "iota": Rule(fusion=Fusion.INDEXED, mergeable=True),
    "pad": _MOVE.but(splits=all_but(_padded)),
    "reshape": _VIEW.but(
        splits=_reshape, resize=lambda _, new: {"new_sizes": new.outs[0]}, fusion=Fusion.ALIAS
    ),
    "rev": _MOVE.but(splits=all_but(lambda site: site.params["dimensions"])),
    "slice": _MOVE.but(splits=all_but(_sliced), resize=following("limit_indices")),
    "split": _MOVE.but(splits=all_but(lambda site: [site.params["axis"]])),
    "squeeze": _VIEW.but(splits=_reshape, fusion=Fusion.ALIAS),
    "stack": _MOVE.but(splits=_stack),
    "tile": _MOVE.but(splits=_tile),
    "transpose": _VIEW.but(splits=_transpose),
    "unstack": _MOVE.but(splits=lambda site: dropping(site, [site.params["axis"]])),
}
