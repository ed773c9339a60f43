"""The classes of JAX primitives that the analyses know.

Each analysis treats a name outside its classes conservatively: rows interact, every result element depends on every
operand element, and the function is not smooth.
"""


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


COMPARISONS = _parse_names("eq eq_to ge gt is_finite le le_to lt lt_to ne")
_SMOOTH_ELEMENTWISE = _parse_names(
    """acos acosh acospi add add_any asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    complex conj convert_element_type copy cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 fma fmuladd
    igamma igamma_grad_a igammac imag integer_pow lgamma log log1p log2 log2p1 logistic mul name neg one_minus_square
    polygamma polynomial pow real regularized_incomplete_beta rsqrt select_n sin sinh sinpi sqrt square stage sub tan
    tanh tanpi zeta"""
)
# A result element depends on the operand elements at the same index.
ELEMENTWISE = (
    _SMOOTH_ELEMENTWISE
    | COMPARISONS
    | _parse_names(
        """abs and ceil clamp clz floor max min mulhi nextafter not or population_count reduce_precision rem round
        shift_left shift_right_arithmetic shift_right_logical sign stop_gradient xor"""
    )
)
# Each result element is a copy of one operand element, at an index that does not depend on any value.
REARRANGEMENTS = _parse_names(
    """broadcast_in_dim concatenate optimization_barrier pad reshape rev slice split squeeze stack tile transpose
    unstack"""
)
REDUCTIONS = _parse_names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor")
CUMULATIVE = _parse_names("cumlogsumexp cummax cummin cumprod cumsum")
WINDOW_REDUCTIONS = _parse_names("reduce_window_max reduce_window_min reduce_window_sum")
SCATTERS = _parse_names("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
INDEXING = SCATTERS | _parse_names("dynamic_slice dynamic_update_slice gather")
# These act on the last two axes of their operand; the other axes are a batch.
FACTORISATIONS = _parse_names("cholesky eig eigh hessenberg lu qr schur svd tridiagonal")
CONTROL_FLOW = _parse_names("cond custom_linear_solve scan while")
CALLS = _parse_names("eval_jaxpr jit remat2")  # inlined when a jaxpr is flattened
CUSTOM_RULES = _parse_names("call_hi_primitive custom_jvp_call custom_root custom_vjp_call")
MUTATIONS = _parse_names("addupdate swap")  # these pass values on through a reference, not through a result
PLACEMENTS = _parse_names("device_put sharding_constraint")  # each result is its operand, perhaps on other devices
# Each of these has a rule of its own in the analyses.
SPECIAL_CASES = _parse_names(
    "bitcast_convert_type conv_general_dilated dot_general iota searchsorted sort triangular_solve"
)
# These are deliberately left to the conservative treatment.
UNANALYSED = _parse_names(
    """after_all all_gather all_to_all approx_top_k axis_index cholesky_update create_token
    custom_lin empty2 fft get householder_product lu_pivots_to_permutation ormqr pmax pmin ppermute psum
    psum_invariant ragged_all_to_all random_bits random_fold_in random_gamma random_seed random_split reduce
    reduce_window rng_bit_generator rng_uniform
    select_and_gather_add select_and_scatter select_and_scatter_add symmetric_product threefry2x32 top_k
    tridiagonal_solve"""
)

LAPACK_CALLS = FACTORISATIONS | _parse_names("custom_linear_solve triangular_solve tridiagonal_solve")
SMOOTH = (
    (_SMOOTH_ELEMENTWISE | REARRANGEMENTS | INDEXING | LAPACK_CALLS | CONTROL_FLOW) - {"scatter-max", "scatter-min"}
) | _parse_names(
    """and conv_general_dilated cumlogsumexp cumprod cumsum device_put dot_general fft iota not or reduce_and reduce_or
    reduce_prod reduce_sum reduce_window_sum sharding_constraint"""
)
