"""Why a primitive has no rule, in the words that a refusal gives to the user.

A test lists every primitive of the installed JAX, and fails on one that is neither here nor in
`RULES`. Each entry is the rest of a sentence that starts with the primitive's name, and a fix.
"""

Why = tuple[str, str]

_DECLARE = "Declare its independent axes with jaxckpt.sliceable."
_SMALLER = "Apply it to a smaller array, or to one part at a time with jax.lax.map."

EFFECT = (
    "has a side effect, which must happen exactly once",
    "Give it a small summary, such as a mean, or return the value as aux.",
)
SHARDED = (
    "works along an axis that its type spreads over devices",
    "Shard another axis, or use jax.shard_map, inside which each device's part is sliced.",
)
MIXES = "If its work is independent along some axis, apply it with jax.vmap over that axis."
PAIRS = "Let each example meet only its own group, or compute the pairs from smaller arrays."
SUMS = "Take the statistic over each example, as a layer norm does, or use a running one."
LOOP = "Move the work on the whole array out of the loop, or all of it in."
OVERLAP = "Use a smaller receptive field or shift, or a larger input."
UNKNOWN = "has no slicing rule", _DECLARE
NAMESAKE = "is not JAX's primitive of that name, and has no slicing rule", _DECLARE


def unproved(settings: str) -> Why:
    return f"has {settings}, for which no slicing rule is proved", _DECLARE


_GROUPS: dict[Why, str] = {
    # The front end replaces these with what they stand for, so no graph has them as a rule.
    (
        "is a call that sets shardings or layouts",
        "Set them with jax.lax.with_sharding_constraint.",
    ): """
        placed_jit
    """,
    ("is replaced by its definition before planning", _DECLARE): """
        broadcast_to call jit call_hi_primitive call_hi_primitive_linearized closed_call
        copy custom_jvp_call custom_jvp_call_jaxpr custom_lin custom_vjp_call eval_jaxpr name remat2
        remat_opt stage stop_gradient zeros_like
    """,
    ("is a loop or a branch whose body could not be sliced", _SMALLER): """
        cond custom_linear_solve scan shard_map while
    """,
    ("runs code that the planner can't look into", _DECLARE): """
        call_exported composite core_map cudnn_fusion custom_partitioning custom_vmap_call
        linear_call mpmd_map run_state xla_metadata_call
    """,
    ("only appears inside the kernel that wraps it", _DECLARE): """
        dot_product_attention_bwd dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd
        dot_product_attention_fwd scaled_matmul
    """,
    ("has a result that is a maximum over the whole batch", "Use bfloat16 attention."): """
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd_wrapper
    """,
    ("may answer differently each time that it is called", _DECLARE): """
        pure_callback
    """,
    EFFECT: """
        accum_grad_in_ref addupdate after_all box_get box_set check create_linear create_token
        dce_sink debug_callback debug_print empty_ref free_ref freeze get inspect_sharding
        io_callback log_extend log_read new_box new_log new_ref pin shape_assertion swap tie unpin
        unreachable
    """,
    ("moves data between devices", _SMALLER): """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all all_to_all_done all_to_all_start
        global_array_to_host_local_array host_local_array_to_global_array pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax_scatter pmin_scatter ppermute_done ppermute_start
        precv psend psum psum_done psum_invariant_start psum_start ragged_all_to_all reduce_scatter
        reduce_scatter_done reduce_scatter_start unreduced_pmax unreduced_pmin unreduced_psum
        unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
    """,
    ("keeps a sum over devices open", _SMALLER): """
        preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
    """,
    ("sets where or how a whole array is stored", "Leave that to the compiler."): """
        device_put relayout with_memory_space_constraint
    """,
    (
        "draws numbers that depend on the shape of the whole array",
        "Use JAX's default generator, threefry2x32, with jax_threefry_partitionable on.",
    ): """
        iota_2x32_shape random_gamma random_poisson rng_bit_generator rng_uniform
    """,
    ("changes the number of axes that a type hides", _SMALLER): """
        from_edtype raw_bits to_edtype
    """,
    ("has no array operand to slice", _SMALLER): """
        axis_index dim_as_value dimension_size empty empty2 iota platform_index
    """,
    ("is a kernel that is already compiled", _DECLARE): """
        tpu_custom_call
    """,
    ("calls functions of its own on each window", "Use a maximum, a minimum or a sum."): """
        select_and_scatter
    """,
}
REASONS = {name: why for why, names in _GROUPS.items() for name in names.split()}
