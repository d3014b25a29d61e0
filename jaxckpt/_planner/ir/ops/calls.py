"""Primitives that the front end replaces, or opens as a loop.

They have no splits of their own. Their records declare the parameters that the front end is proved
for, and with any other they stay closed.
"""

from collections.abc import Iterable
from typing import Any

from jaxckpt._base.private.classes import is_unspecified
from jaxckpt._planner.ir.ops.parameters import is_empty, takes
from jaxckpt._planner.ir.ops.record import Rule, each


def _are_unspecified(placements: Iterable[Any]) -> bool:
    return all(map(is_unspecified, placements))


_PLACEMENTS = "in_shardings out_shardings in_layouts out_layouts"
_JIT = takes("jaxpr name ctx_mesh donated_invars inline keep_unused", compiler_options_kvs=is_empty)
_CUSTOM = takes("call_jaxpr num_consts symbolic_zeros")

RULES = {
    "jit": Rule(params=_JIT | dict.fromkeys(_PLACEMENTS.split(), _are_unspecified), calls="jaxpr"),
    # Inlining it would lose the shardings or layouts that it sets.
    "placed_jit": Rule(params=_JIT | takes(_PLACEMENTS), primitive="jit"),
    "remat2": Rule(params=takes("jaxpr differentiated policy prevent_cse"), calls="jaxpr"),
    **each("closed_call eval_jaxpr", Rule(params=takes("call_jaxpr"), calls="call_jaxpr")),
    "custom_jvp_call": Rule(params=_CUSTOM | takes("jvp_jaxpr_fun"), calls="call_jaxpr"),
    "custom_vjp_call": Rule(
        params=_CUSTOM | takes("fwd_jaxpr_thunk bwd out_trees"), calls="call_jaxpr"
    ),
    "custom_linear_solve": Rule(params=takes("const_lengths jaxprs")),
    "call_hi_primitive": Rule(params=takes("_prim")),
    **each("copy stop_gradient", Rule()),
    "name": Rule(params=takes("name")),
    "iota_2x32_shape": Rule(params=takes("shape out_sharding")),
    # Control flow. Before jax 0.11 a scan counts its operands, and since then it has their trees.
    "cond": Rule(params=takes("branches branches_platforms")),
    "scan": Rule(params=takes("jaxpr length reverse unroll num_consts num_carry ft_in ft_out")),
    "while": Rule(params=takes("cond_jaxpr cond_nconsts body_jaxpr body_nconsts")),
    "shard_map": Rule(params=takes("jaxpr mesh in_specs out_specs check_vma newly_manual_axes")),
    # Those of `jaxckpt.custom_vjp`.
    "attach_rule": Rule(params=takes("count ruled jvp")),
    "linear_rule": Rule(params=takes("split avals push pull")),
    # Those of Equinox and Lineax.
    "linear_solve": Rule(params=takes("treedef static flatten")),
    "maybe_set": Rule(params=takes("i_static i_treedef kwargs makes_false_steps")),
    "nonbatchable": Rule(params=takes("msg allow_constant_across_batch")),
    "nondifferentiable_backward": Rule(params=takes("msg symbolic")),
    "nontraceable": Rule(params=takes("name")),
    "select_if_vmap": Rule(),
    "vprim": Rule(params=takes("prim params __axis_size __axis_name __batch_axes")),
}
