"""The families of primitives that the planner knows. Any other primitive is a black box."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# XLA computes these once and stores the result if it has several readers.
COSTLY = _names("""
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a igammac
    lgamma log log1p log2 log2p1 logistic polygamma pow regularized_incomplete_beta rem rsqrt sin
    sinh sinpi sqrt tan tanh tanpi zeta
""")
ELEMENTWISE = COSTLY | _names("""
    abs add add_any and ceil clamp clz complex conj convert_element_type eq eq_to floor fma fmuladd
    ge gt imag integer_pow is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count pvary real reduce_precision reshard round
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign square
    sub xor
""")
ALIASES = _names("reshape squeeze")
VIEWS = ALIASES | _names("broadcast_in_dim transpose")
# XLA computes these inside the loop of an elementwise reader, with no buffer in between.
FUSIBLE = (
    ELEMENTWISE
    | VIEWS
    | _names("""
        bitcast_convert_type concatenate dynamic_slice gather iota pad rev slice split stack tile
        unstack
    """)
)
REDUCTIONS = _names("""
    argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor
""")
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOWED = _names("""
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter_add
""")
# Their parameters are plain data, so two nodes that read alike are the same.
KNOWN = FUSIBLE | (REDUCTIONS | CUMULATIVE | WINDOWED) - {"reduce_window"}
KNOWN |= _names("conv_general_dilated dot_general sort threefry2x32 top_k")
