"""What the front end did in plan format 1, whose schedules refer to its nodes by number.

With `released=True` the front end builds that graph, and so applies no rewrite that came later.
"""

from typing import Any

# The primitives whose repeats were merged, besides those that start with "random_".
_MERGED = """
    abs acos acosh acospi add add_any and argmax argmin asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex
    concatenate conj conv_general_dilated convert_element_type cos cosh cospi cumlogsumexp cummax
    cummin cumprod cumsum digamma div dot_general dynamic_slice eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd gather ge gt igamma igamma_grad_a igammac imag integer_pow iota
    is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg
    nextafter not one_minus_square or pad polygamma polynomial population_count pow pvary real
    reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum
    reduce_window_max reduce_window_min reduce_window_sum reduce_xor regularized_incomplete_beta rem
    reshape reshard rev round rsqrt select_and_gather_add select_and_scatter_add select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    slice sort split sqrt square squeeze stack sub tan tanh tanpi threefry2x32 tile top_k transpose
    unstack xor zeta
"""
MERGED = frozenset(_MERGED.split())


def is_effect(eqn: Any) -> bool:
    """A Pallas kernel's writes to its own blocks counted as effects."""
    return eqn.primitive.name == "pallas_call"
