"""The local rewrites: for each op, what may stand in its place. The first that applies is taken.

For example, `transpose(transpose(x, (1, 0)), (1, 0))` adds no node, and its result is `x`. What a
rewrite adds is rewritten in turn.

An entry is found by `proved.op_of`, so it sees only the parameters that the op's record in
`ir/ops` declares. It must hold for all of those values, or return None.
"""

from collections.abc import Sequence

import numpy as np

from jaxckpt._base.sources import is_users_barrier
from jaxckpt._planner.frontend import branches, equinox, expansions, indexing, maxima, offsets
from jaxckpt._planner.frontend.equation import Equation, Rewrite
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Node

IDENTITIES = ("copy", "name", "stop_gradient")


def operands(at: Equation) -> Sequence[int]:
    return at.ins


def inlined(at: Equation) -> list[int]:
    return at.call(at.params[ops.rule(at.op).calls], at.ins)


def _users_barriers(at: Equation) -> list[int] | None:
    """It keeps XLA from simplifying across it. One for each operand does so too, and slices."""
    if not is_users_barrier(at.eqn.source_info):
        return None
    barriers = (Node(at.op, (v,), (), eqn=at.eqn, origin=at.origin) for v in at.ins)
    return [at.add(node, [at.avals[node.ins[0]]])[0] for node in barriers]


def _marked(at: Equation) -> Sequence[int]:
    """It marks the outputs of a `jaxckpt.custom_vjp`, whose rule has been applied by now."""
    return at.ins[: at.params["count"]]


def _pushed(at: Equation) -> list[int]:
    return at.apply(lambda *xs: at.eqn.primitive.impl(*xs, **at.params), at.ins)


def _solved(at: Equation) -> list[int] | None:
    """The other programs of a `custom_linear_solve` serve only to differentiate it."""
    if not at.opens:
        return None
    counts = at.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    given = [*at.ins[start : start + counts.solve], *at.ins[sum(counts) :]]
    return at.call(at.params["jaxprs"].solve, given)


def _constant_flag(at: Equation) -> list[int] | None:
    """A constant boolean as a constant number, so that a `cond` on it has a known branch."""
    (v,), (result,) = at.ins, at.eqn.outvars
    if v not in at.literals or at.values[v].dtype != "bool" or at.values[v].shape:
        return None
    return [at.constant(np.asarray(at.literals[v], at.params["new_dtype"]), result.aval)]


def _transposed_back(at: Equation) -> Sequence[int] | None:
    if (first := at.made_by(at.ins[0], "transpose")) is None:
        return None
    combined = [first.params["permutation"][d] for d in at.params["permutation"]]
    return first.ins if combined == sorted(combined) else None


def _joined_at_once(at: Equation) -> Sequence[int]:
    """A growing stack of features is then a view of its pieces, not of a chain of copies."""

    def pieces(v: int) -> Sequence[int]:
        inner = at.made_by(v, "concatenate")
        return inner.ins if inner and inner.params["dimension"] == at.params["dimension"] else (v,)

    return at.keep([piece for v in at.ins for piece in pieces(v)])


REWRITES: dict[str, tuple[Rewrite, ...]] = {
    **dict.fromkeys(ops.CALLS, (inlined,)),
    **dict.fromkeys(expansions.EXPANSIONS, (expansions.expanded,)),
    **dict.fromkeys(equinox.DEFINED, (equinox.defined,)),
    **dict.fromkeys(IDENTITIES, (operands,)),
    "attach_rule": (_marked,),
    "concatenate": (_joined_at_once,),
    "cond": (branches.known, branches.outside_kernels, branches.selected, equinox.asserted),
    "convert_element_type": (_constant_flag, maxima.over_axes),
    "custom_linear_solve": (_solved,),
    "dynamic_slice": (offsets.shifted,),
    "dynamic_update_slice": (offsets.shifted,),
    "eq": (maxima.over_segments,),
    "gather": (indexing.batched, offsets.shifted),
    "linear_rule": (_pushed,),
    "optimization_barrier": (_users_barriers, operands),
    "rev": (offsets.mirrored_border,),
    "scatter": (offsets.shifted,),
    "scatter-add": (indexing.batched, indexing.selected, offsets.shifted),
    "transpose": (_transposed_back,),
}
