"""Rewrites of a `cond` that needs no branching: its branch is known, or all of them are cheap."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxckpt._base.jaxprs import contains
from jaxckpt._planner.frontend.equation import Equation
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.ir import ops

_FREE = ("cond", "copy", "name", "optimization_barrier", "stop_gradient")
_CHEAP = frozenset((*ops.FUSIBLE, *ops.REDUCTIONS, *ops.CALLS, *_FREE))


def known(at: Equation) -> list[int] | None:
    """The branch that a constant index picks."""
    index, *operands = at.ins
    if index not in at.literals or at.params.get("branches_platforms") is not None:
        return None
    branches = at.params["branches"]
    return at.call(branches[np.clip(int(at.literals[index]), 0, len(branches) - 1)], operands)


def outside_kernels(at: Equation) -> list[int] | None:
    """As in `jnp.diagonal`. The first branch is only ever taken inside a Pallas kernel."""
    if at.params.get("branches_platforms") != (("mosaic",), None):
        return None
    return at.call(at.params["branches"][1], at.ins[1:])


def selected(at: Equation) -> list[int] | None:
    """`all_branches`, for formulas that cost about as much as copying their results."""
    return all_branches(at) if at.opens and not contains(at.eqn, _is_dear) else None


def all_branches(at: Equation) -> list[int]:
    """All the branches and a choice among their results, which XLA can fuse."""
    index, results = at.ins[0], []
    for i, branch in enumerate(at.params["branches"]):
        # A residual of this branch needs no choice first.
        operands = [cases[i] if (cases := at.cases.get((index, v))) else v for v in at.ins[1:]]
        results.append(at.call(branch, operands))
    outs = []
    for cases in zip(*results, strict=True):
        alike = len(set(cases)) == 1
        outs += cases[:1] if alike else at.apply(lax.select_n, (index, *cases))
        at.cases[index, outs[-1]] = cases
    return outs


def _is_dear(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [var.aval for var in eqn.outvars]
    return (
        op_of(eqn) not in _CHEAP
        or eqn.params.get("branches_platforms") is not None
        or not all(isinstance(a, ShapedArray) and a.dtype != jax.dtypes.float0 for a in avals)
    )
