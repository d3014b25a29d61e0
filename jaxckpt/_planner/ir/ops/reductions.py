"""Primitives that combine or order the elements along some axes."""

from collections.abc import Callable, Iterator

from jaxckpt._planner.ir.ops.parameters import is_empty, named
from jaxckpt._planner.ir.ops.record import (
    ALL,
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
    dropping,
    each,
    repadding,
    unchanged,
)


def _sum(site: Site) -> Iterator[Split]:
    yield from dropping(site, site.params["axes"])
    yield from (Split((i,), (SUM,)) for i in site.params["axes"])


def _extreme(fill: EdgeFill) -> Callable[[Site], Iterator[Slide]]:
    return lambda site: (
        Slide((d,), (SUM,), site.ins[0][d], (Tap(fill=fill), Tap()), unchanged)
        for d in site.params["axes"]
        if site.results[0].is_float
    )


def _general(site: Site) -> Iterator[Split]:
    """Its operands are followed by an initial value for each."""
    count = len(site.results)
    for ins, outs in dropping(site, site.params["dimensions"]):
        yield Split(ins * count + (None,) * (len(site.operands) - count), outs)


def _windowed(site: Site) -> list[int]:
    params = site.params
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    return [
        d
        for d, padding in enumerate(params["padding"])
        if any(padding) or any(params[key][d] != 1 for key in keys if key in params)
    ]


def _window_taps(site: Site, fill: EdgeFill) -> Iterator[tuple[int, Tap]]:
    params, ones = site.params, [1] * len(site.ins[0])
    # Integers and most floats of 8 bits have no infinity to fill with.
    fillable = site.operands[0].is_float and site.operands[0].itemsize > 1
    if fillable:
        for d in _windowed(site):
            span = (params["window_dimensions"][d] - 1) * params.get("window_dilation", ones)[d] + 1
            if params.get("base_dilation", ones)[d] == 1:
                offset, stride = -int(params["padding"][d][0]), int(params["window_strides"][d])
                yield d, Tap(offset, stride, int(span), fill=fill)


def _pooling(fill: EdgeFill) -> Callable[[Site], Iterator[Slide]]:
    return lambda site: (
        Slide((d,), (d,), site.outs[0][d], (tap, Tap()), repadding(d))
        for d, tap in _window_taps(site, fill)
    )


def _unpooling(site: Site) -> Iterator[Slide]:
    fill = EdgeFill.LOWEST if site.params["select_prim"].name == "ge" else EdgeFill.HIGHEST
    for d, tap in _window_taps(site, fill):
        if tap.span >= tap.stride:
            taps = Tap(fill=EdgeFill.ZERO), tap, tap
            yield Slide((d, d), (d,), site.ins[0][d], taps, repadding(d))


_REDUCTION = Rule(
    lambda site: dropping(site, site.params["axes"]), fusion=Fusion.REDUCTION, mergeable=True
).taking("axes")
_EXTREME = _REDUCTION.but(selects=True).taking("out_sharding")
_CUMULATIVE = Rule(all_but(lambda site: [site.params["axis"]]), mergeable=True).taking(
    "axis reverse"
)
_WINDOWED = Rule(all_but(_windowed), mergeable=True).taking(
    "window_dimensions window_strides padding"
)
_DILATED = _WINDOWED.taking("base_dilation window_dilation")
_ORDERING = Rule(mergeable=True, selects=True, compares=True)

RULES = {
    **each("reduce_and reduce_or reduce_prod reduce_xor", _REDUCTION),
    "reduce_max": _EXTREME.but(slides=_extreme(EdgeFill.LOWEST), extreme=EdgeFill.LOWEST),
    "reduce_min": _EXTREME.but(slides=_extreme(EdgeFill.HIGHEST), extreme=EdgeFill.HIGHEST),
    **each("argmax argmin", _REDUCTION.but(compares=True).taking("index_dtype")),
    "reduce_sum": _REDUCTION.but(splits=_sum, additive=ALL).taking("out_sharding"),
    **each("cumlogsumexp cumprod", _CUMULATIVE),
    **each("cummax cummin", _CUMULATIVE.but(selects=True)),
    "cumsum": _CUMULATIVE.but(additive=ALL),
    "reduce_window": _DILATED.but(mergeable=False, selects=True).taking("jaxpr", consts=is_empty),
    "reduce_window_max": _DILATED.but(slides=_pooling(EdgeFill.LOWEST), selects=True),
    "reduce_window_min": _DILATED.but(slides=_pooling(EdgeFill.HIGHEST), selects=True),
    "reduce_window_sum": _DILATED.but(slides=_pooling(EdgeFill.ZERO), additive=ALL),
    "select_and_gather_add": _DILATED.taking(select_prim=named("ge le")),
    "select_and_scatter_add": _WINDOWED.but(
        slides=_unpooling, additive=FIRST, scratch=lambda site: 2 * site.results[0].size
    ).taking(select_prim=named("ge le")),
    "sort": _ORDERING.but(splits=all_but(lambda site: [site.params["dimension"]])).taking(
        "dimension is_stable num_keys"
    ),
    "top_k": _ORDERING.but(splits=all_but(lambda site: [site.params["axis"]])).taking(
        "k axis is_stable"
    ),
    "approx_top_k": _ORDERING.but(
        splits=all_but(lambda site: [site.params["reduction_dimension"]])
    ).taking(
        """
        k reduction_dimension recall_target is_max_k reduction_input_size_override
        aggregate_to_topk
        """
    ),
    "reduce": Rule(_general, fusion=Fusion.REDUCTION, selects=True).taking(
        "computation jaxpr dimensions"
    ),
    "fft": Rule(
        all_but(lambda site: range(-len(site.params["fft_lengths"]), 0)),
        mergeable=True,
        additive=ALL,
    ).taking("fft_lengths", fft_type=named("FFT IFFT RFFT IRFFT")),
}
