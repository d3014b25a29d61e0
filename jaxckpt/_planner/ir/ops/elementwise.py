"""Primitives that work on each element by itself."""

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
    each,
)

_EVERY_AXIS = all_but(lambda site: ())
_CHEAP = Rule(_EVERY_AXIS, fusion=Fusion.ELEMENTWISE, mergeable=True)
_COSTLY = _CHEAP.but(costly=True)


def _loses_nothing(site: Site) -> bool:
    """Whether a conversion is from one float to another that holds each of its values."""
    (source,), (result,) = site.operands, site.results
    wider = source.dtype == result.dtype or result.itemsize > source.itemsize
    return source.is_float and wider


def _leading(site: Site) -> Iterator[Split]:
    """The operand or the result has one more axis at the end, for the words of each element."""
    return along(range(min(len(site.ins[0]), len(site.outs[0]))), site)


def _is_threefry(site: Site) -> bool:
    """Other generators draw for a whole batch of keys from its first."""
    return site.operands[0].dtype == "key<fry>"


def _keys(site: Site) -> Iterator[Split]:
    if _is_threefry(site):
        yield from (Split((d,), (d,)) for d in range(len(site.ins[0])))


RULES = {
    **each(
        """
        acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
        cbrt cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a
        igammac lgamma log log1p log2 log2p1 logistic polygamma pow regularized_incomplete_beta rem
        rsqrt sin sinh sinpi sqrt tan tanh tanpi zeta
        """,
        _COSTLY,
    ),
    **each(
        """
        abs and ceil clz complex conj floor fma fmuladd imag integer_pow is_finite mulhi nextafter
        not one_minus_square or polynomial population_count real reduce_precision round shift_left
        shift_right_arithmetic shift_right_logical square xor
        """,
        _CHEAP,
    ),
    **each("add add_any sub neg pvary reshard sharding_constraint", _CHEAP.but(additive=ALL)),
    **each("eq eq_to ge gt le le_to lt lt_to ne sign", _CHEAP.but(compares=True)),
    **each("clamp max min", _CHEAP.but(selects=True)),
    "bitcast_convert_type": Rule(_leading, fusion=Fusion.INDEXED, mergeable=True),
    "convert_element_type": _CHEAP.but(additive=FIRST, exact=_loses_nothing),
    "div": _COSTLY.but(additive=FIRST),
    "mul": _CHEAP.but(multiplicative=True),
    "layout_constraint": Rule(_EVERY_AXIS, additive=ALL),
    # The front end gives each operand a barrier of its own.
    "optimization_barrier": Rule(_EVERY_AXIS, mergeable=True, additive=ALL),
    "random_bits": Rule(_keys, mergeable=True),
    "select_n": _CHEAP.but(additive=slice(1, None)),
    "threefry2x32": Rule(
        _EVERY_AXIS, mergeable=True, scratch=lambda site: 2 * site.results[0].size
    ),
    **each("philox2x32 philox4x32 threefry4x32", Rule(_EVERY_AXIS, mergeable=True)),
    **each("random_clone random_seed random_wrap random_unwrap", Rule(_leading)),
    "random_fold_in": Rule(lambda site: _EVERY_AXIS(site) if _is_threefry(site) else ()),
    "random_gamma_grad": Rule(_EVERY_AXIS),
    "random_split": Rule(_keys),
    **each("pmax pmin pxor", Rule(_EVERY_AXIS)),
    **each("ppermute xla_metadata_value", Rule(_EVERY_AXIS, additive=ALL)),
    "psum_invariant": Rule(_EVERY_AXIS, additive=ALL),
    **each("all_gather psum reduce_scatter", Rule(additive=ALL)),
}
