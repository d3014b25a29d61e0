"""The name by which all of the planner knows an equation. Rules and rewrites fail closed here.

    x.at[i].set(y)       scatter[update_jaxpr=None]   "scatter"
    x.at[i].apply(f)     scatter[update_jaxpr=f]      "scatter-apply"
    from a later JAX     scatter[new_option=1]        "unproved scatter"

A node's `op` is this name. Code that compares it with "scatter" therefore never meets an equation
that its author did not think of, and nothing has a rule or a rewrite for the last name.
"""

import jax
from jax.extend.core import JaxprEqn, Primitive, primitives

from jaxckpt._planner.ir import ops

_JAX_PRIMITIVES = {
    value.name: value
    for module in (primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}


def op_of(eqn: JaxprEqn) -> str:
    """The name of the rule that is proved for an equation. Match on it, not on the primitive's."""
    primitive = eqn.primitive
    # Anyone may define a primitive, and call it "square".
    if _JAX_PRIMITIVES.get(primitive.name, primitive) is not primitive:
        return ops.UNPROVED + primitive.name
    return ops.op_for(primitive.name, eqn.params)
