"""Primitives that read or write at places that are computed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt._planner.ir.ops.parameters import applies, is_empty, is_none, named, takes
from jaxckpt._planner.ir.ops.record import (
    FIRST,
    SUM,
    EdgeFill,
    Fusion,
    Rule,
    Site,
    Slide,
    Split,
    Tap,
    all_but,
    following,
    unchanged,
)


def _differing(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [d for d, (x, y) in enumerate(zip(a, b, strict=True)) if x != y]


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


def _gather(site: Site) -> Iterator[Split]:
    axes = _indexed(site.params["dimension_numbers"], site.ins[0], site.outs[0])
    return (Split((table, index), (d,)) for table, index, d in axes)


def _fills_with_zero(site: Site) -> bool:
    """Any other value for an index out of bounds, NaN included, is a constant term."""
    return site.params["mode"].name != "FILL_OR_DROP" or site.params["fill_value"] == 0


def _writes_once(site: Site) -> bool:
    """Of several rows for one place, a GPU may keep another in each part of a sum."""
    return site.params["unique_indices"] or math.prod(site.ins[1][:-1]) == 1


def _scatter(site: Site) -> Iterator[Split]:
    axes = _indexed(site.params["dimension_numbers"], site.ins[0], site.ins[2])
    return (Split((t, index, d), (t,)) for t, index, d in axes if t is not None)


def _scatter_add(site: Site) -> Iterator[Split]:
    for t, index, d in _indexed(site.params["dimension_numbers"], site.ins[0], site.ins[2]):
        # Each slice's part of a sum would add the operand again, unless that is zero.
        if t is not None or site.operands[0].zero:
            yield Split((t, index, d), (SUM if t is None else t,))


def _addressed(site: Site) -> list[int]:
    """The axes of the table along which each index picks one element."""
    _, collapsed, addressed, *_ = site.params["dimension_numbers"]
    return [t for t in addressed if t in collapsed]


def _gather_slides(site: Site) -> Iterator[Slide]:
    """Each window of the table gives the rows that it has, and zeros for the others."""
    if site.results[0].is_float:
        for t in _addressed(site):
            yield Slide((t, None), (SUM,), site.ins[0][t], (Tap(),) * 3, placed=True)


def _scatter_slides(site: Site) -> Iterator[Slide]:
    # A window drops what is not its own, and so couldn't also clip the indices of another axis.
    if site.params["mode"].name != "CLIP" or site.ins[1][-1] == 1:
        for t in _addressed(site):
            yield Slide((t, None, None), (t,), site.ins[0][t], (Tap(),) * 4, placed=True)


_INDEXING = takes(
    "dimension_numbers indices_are_sorted unique_indices out_sharding",
    mode=named("CLIP FILL_OR_DROP PROMISE_IN_BOUNDS"),
)
_READ = Rule(fusion=Fusion.INDEXED, mergeable=True, additive=FIRST, indices=slice(1, None))
_WRITE = Rule(_scatter, _INDEXING, slides=_scatter_slides, indices=slice(1, 2)).taking(
    update_consts=is_empty
)
_TABLE_AND_ROWS = slice(0, 3, 2)


def _extreme(fill: EdgeFill) -> Rule:
    def slides(site: Site) -> Iterator[Slide]:
        yield from _scatter_slides(site)
        # Each tile starts from the operand, which does a maximum no harm.
        for t, index, d in _indexed(site.params["dimension_numbers"], site.ins[0], site.ins[2]):
            if t is None and site.results[0].is_float:
                taps = Tap(), Tap(), Tap(fill=fill), Tap()
                yield Slide((None, index, d), (SUM,), site.ins[2][d], taps, unchanged)

    return _WRITE.but(slides=slides, extreme=fill, selects=True)


RULES = {
    "dynamic_slice": _READ.but(
        splits=all_but(lambda site: _differing(site.params["slice_sizes"], site.ins[0])),
        resize=following("slice_sizes"),
    ).taking("slice_sizes"),
    "dynamic_update_slice": Rule(
        all_but(lambda site: _differing(*site.ins[:2])), additive=slice(2), indices=slice(2, None)
    ),
    "gather": _READ.but(
        splits=_gather,
        params=_INDEXING | takes("slice_sizes fill_value"),
        slides=_gather_slides,
        resize=following("slice_sizes"),
        exact=_fills_with_zero,
    ),
    "scatter": _WRITE.but(additive=_TABLE_AND_ROWS, exact=_writes_once).taking(
        update_jaxpr=is_none
    ),
    # `x.at[i].apply(f)`. Its rows are only zeros, and `f` may be anything.
    "scatter-apply": _WRITE.but(primitive="scatter").taking("update_jaxpr"),
    "scatter-add": _WRITE.but(splits=_scatter_add, additive=_TABLE_AND_ROWS).taking(
        update_jaxpr=applies("add")
    ),
    "scatter-max": _extreme(EdgeFill.LOWEST).taking(update_jaxpr=applies("max")),
    "scatter-min": _extreme(EdgeFill.HIGHEST).taking(update_jaxpr=applies("min")),
    "scatter-mul": _WRITE.taking(update_jaxpr=applies("mul")),
    "scatter-sub": _WRITE.taking(update_jaxpr=applies("sub")),
}
