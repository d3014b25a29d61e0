"""Primitives that work on each element by itself."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxckpt._planner.ir.ops.parameters import is_none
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
    keeps_precision,
)

_EVERY_AXIS = all_but(lambda site: ())
_CHEAP = Rule(_EVERY_AXIS, fusion=Fusion.ELEMENTWISE, mergeable=True)
_COSTLY = _CHEAP.but(costly=True)


def _are_names(axes: Iterable[Any]) -> bool:
    """Under `vmap`, a collective may reduce axes of its operand too. Those are numbers."""
    return not any(isinstance(axis, int) for axis in axes)


def _leading(site: Site) -> Iterator[Split]:
    """The operand or the result has one more axis at the end, for the words of each element."""
    return along(range(min(len(site.ins[0]), len(site.outs[0]))), site)


def _is_threefry(site: Site) -> bool:
    """Other generators draw for a whole batch of keys from its first."""
    return site.operands[0].dtype == "key<fry>"


def _keys(site: Site) -> Iterator[Split]:
    if _is_threefry(site):
        yield from (Split((d,), (d,)) for d in range(len(site.ins[0])))


_LINEAR = _CHEAP.but(additive=ALL)
# These work on each element too, but XLA fuses nothing into them.
_ALONE = Rule(_EVERY_AXIS)
_PASSED = _ALONE.but(additive=ALL)
_HASH = _ALONE.but(mergeable=True)
_OVER_DEVICES = Rule(additive=ALL).taking("axis_name axis_index_groups axis_size tiled")

RULES = {
    **each(
        """
        acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
        cosh cospi digamma erf erf_inv exp2m1 igamma igamma_grad_a igammac lgamma log2p1 polygamma
        pow regularized_incomplete_beta rem sinh sinpi tanpi zeta
        """,
        _COSTLY,
    ),
    **each(
        "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh",
        _COSTLY.taking("accuracy"),
    ),
    **each(
        """
        abs and ceil clz complex floor fma fmuladd imag is_finite mulhi nextafter not
        one_minus_square or population_count real shift_left shift_right_arithmetic
        shift_right_logical square xor
        """,
        _CHEAP,
    ),
    "conj": _CHEAP.taking("input_dtype"),
    "integer_pow": _CHEAP.taking("y"),
    "polynomial": _CHEAP.taking("unroll"),
    "reduce_precision": _CHEAP.taking("exponent_bits mantissa_bits"),
    "round": _CHEAP.taking("rounding_method"),
    **each("add add_any sub neg", _LINEAR),
    "pvary": _LINEAR.taking(axes=_are_names),
    # An order is a promise about a sum's last bits, which a sum in parts would not keep.
    "reshard": _LINEAR.taking("dst_sharding concrete_mesh", reduction_order=is_none),
    "sharding_constraint": _LINEAR.taking("sharding layout context_mesh unconstrained_dims"),
    **each("eq eq_to ge gt le le_to lt lt_to ne sign", _CHEAP.but(compares=True)),
    **each("clamp max min", _CHEAP.but(selects=True)),
    "bitcast_convert_type": _HASH.but(splits=_leading, fusion=Fusion.INDEXED).taking("new_dtype"),
    "convert_element_type": _CHEAP.but(additive=FIRST, exact=keeps_precision).taking(
        "new_dtype weak_type sharding"
    ),
    "div": _COSTLY.but(additive=FIRST),
    "mul": _CHEAP.but(multiplicative=True, exact=keeps_precision).taking("out_dtype"),
    "layout_constraint": _PASSED.taking("layout"),
    # The front end gives each operand a barrier of its own.
    "optimization_barrier": _PASSED.but(mergeable=True),
    "random_bits": Rule(_keys, mergeable=True).taking("bit_width shape num_streams out_sharding"),
    "select_n": _CHEAP.but(additive=slice(1, None)),
    "threefry2x32": _HASH.but(scratch=lambda site: 2 * site.results[0].size),
    **each("philox2x32 philox4x32 threefry4x32", _HASH),
    **each("random_clone random_unwrap", Rule(_leading)),
    **each("random_seed random_wrap", Rule(_leading).taking("impl")),
    "random_fold_in": Rule(lambda site: _EVERY_AXIS(site) if _is_threefry(site) else ()),
    "random_gamma_grad": _ALONE,
    "random_split": Rule(_keys).taking("shape out_sharding"),
    **each("pmax pmin pxor", _ALONE.taking("axis_index_groups", axes=_are_names)),
    "ppermute": _PASSED.taking("axis_name perm"),
    "xla_metadata_value": _PASSED.taking("xla_metadata_kvs"),
    "psum_invariant": _PASSED.taking(axes=_are_names),
    "psum": Rule(additive=ALL).taking("axes axis_index_groups"),
    "all_gather": _OVER_DEVICES.taking("all_gather_dimension"),
    "reduce_scatter": _OVER_DEVICES.taking("scatter_dimension"),
}
