"""Primitives that combine or order the elements along some axes."""

from collections.abc import Iterator

from jaxckpt._planner.ir.ops.record import (
    ALL,
    FIRST,
    SUM,
    Fusion,
    Rule,
    Site,
    Split,
    all_but,
    dropping,
    each,
)


def _sum(site: Site) -> Iterator[Split]:
    yield from dropping(site, site.params["axes"])
    yield from (Split((i,), (SUM,)) for i in site.params["axes"])


def _windowed(site: Site) -> list[int]:
    params = site.params
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return [
        d
        for d, padding in enumerate(params["padding"])
        if any(padding) or any(params[key][d] != 1 for key in keys if key in params)
    ]


_REDUCTION = Rule(
    lambda site: dropping(site, site.params["axes"]), fusion=Fusion.REDUCTION, mergeable=True
)
_CUMULATIVE = Rule(all_but(lambda site: [site.params["axis"]]), mergeable=True)
_WINDOWED = Rule(all_but(_windowed), mergeable=True)
_ORDERING = Rule(mergeable=True, selects=True, compares=True)

RULES = {
    **each("reduce_and reduce_or reduce_prod reduce_xor", _REDUCTION),
    **each("reduce_max reduce_min", _REDUCTION.but(selects=True)),
    **each("argmax argmin", _REDUCTION.but(compares=True)),
    "reduce_sum": _REDUCTION.but(splits=_sum, additive=ALL),
    **each("cumlogsumexp cumprod", _CUMULATIVE),
    **each("cummax cummin", _CUMULATIVE.but(selects=True)),
    "cumsum": _CUMULATIVE.but(additive=ALL),
    "reduce_window": _WINDOWED.but(mergeable=False, selects=True),
    **each("reduce_window_max reduce_window_min", _WINDOWED.but(selects=True)),
    "reduce_window_sum": _WINDOWED.but(additive=ALL),
    "select_and_gather_add": _WINDOWED,
    "select_and_scatter_add": _WINDOWED.but(
        additive=FIRST, scratch=lambda site: 2 * site.results[0].size
    ),
    "sort": _ORDERING.but(splits=all_but(lambda site: [site.params["dimension"]])),
    "top_k": _ORDERING.but(splits=all_but(lambda site: [site.params.get("axis", -1)])),
    "fft": Rule(all_but(lambda site: range(-len(site.params["fft_lengths"]), 0))),
}
