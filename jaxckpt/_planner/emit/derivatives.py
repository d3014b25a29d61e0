"""A derivative of a planned step, as a primitive that is planned when it is lowered.

Differentiating a planned step's own loops would stack every slice's values, and so undo them.
Instead, the tangents are one call of a jaxpr that starts again from the inputs. JAX can't see
into the call, and each further transformation makes another such call of the transformed jaxpr.
Only the last is ever planned.

A jaxpr's last input is a cotangent of 1. Its first use tells the planner where the backward half
begins.

The step itself has the effects. A tangent's call leaves out the prints and callbacks that it would
repeat, and works on copies of the refs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax import numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxckpt._base.effects import for_second_run, unrepeatable
from jaxckpt._base.jaxprs import with_consts_as_inputs
from jaxckpt._planner.emit.step import unit_cotangent


class DerivativePlanner(Protocol):
    """Plans the derivatives of one planned step."""

    def __call__(self, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        """Plans a jaxpr for these operands, which are all its inputs but the last, and runs it."""
        ...

    def for_gradient(self) -> "DerivativePlanner":
        """That for another gradient of the same loss, which the step's own budget covers."""
        ...


class AsItIs:
    """The `DerivativePlanner` for a schedule that has no budget. It only runs the jaxpr."""

    def __call__(self, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
        return _evaluate(jaxpr, operands, unit_cotangent(jaxpr.invars[-1].aval))

    def for_gradient(self) -> "AsItIs":
        return self


AS_IT_IS = AsItIs()
# From a tuple of operands, and a cotangent of 1, to a pytree of arrays.
Unplanned = Callable[[Any, Any], Any]

_call = Primitive("jaxckpt_planned_call")
_call.multiple_results = True


def _run(*operands: Any, jaxpr: Jaxpr, planner: DerivativePlanner) -> list[Any]:
    return planner(jaxpr, operands)


def planned(
    function: Unplanned,
    operands: Any,
    one: Any,
    planner: DerivativePlanner,
    *,
    repeats: bool = False,
) -> Any:
    """`function(operands, 1)` as a call, where `one` is the type of the 1.

    If it `repeats` work that is also done elsewhere, its effects are left to that.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(operands, one)
    jaxpr = with_consts_as_inputs(closed.jaxpr)
    if repeats:
        jaxpr = for_second_run(jaxpr, "A derivative of a planned gradient computes the loss again")
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    results = _call.bind(*closed.consts, *jax.tree.leaves(operands), jaxpr=jaxpr, planner=planner)
    return jax.tree.structure(shapes).unflatten(results)


def tangents_of(
    function: Unplanned, primals: Any, tangents: Any, one: Any, planner: DerivativePlanner
) -> Any:
    """The tangents of the results of `function`. Zero `tangents` may be symbolic."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {
        i: tangent
        for i, tangent in enumerate(tree.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.dtypes.float0
    }

    shapes: list[Any] = []

    def changes(operands: Any, one: Any) -> list[Any]:
        leaves, moving = operands

        def varied(values: dict[int, Any]) -> Any:
            return function(tree.unflatten(values.get(i, x) for i, x in enumerate(leaves)), one)

        results, found = jax.jvp(varied, ({i: leaves[i] for i in moving},), (moving,))
        shapes.append(jax.eval_shape(lambda: results))
        return [x for x in jax.tree.leaves(found) if x.dtype != jax.dtypes.float0]

    supply = iter(planned(changes, (leaves, moving), one, planner, repeats=True))

    def tangent(like: Any) -> Any:
        inexact = jnp.issubdtype(like.dtype, jnp.inexact)
        return next(supply) if inexact else np.zeros(like.shape, jax.dtypes.float0)

    return jax.tree.map(tangent, shapes[0])


def no_tangents(values: Any) -> Any:
    return zero_from_primal(values, symbolic_zeros=True)


def _evaluate(jaxpr: Jaxpr, operands: Sequence[Any], one: Any) -> list[Any]:
    return eval_jaxpr(jaxpr, (), *operands, one)


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, planner: DerivativePlanner) -> Any:
    function, one = functools.partial(_evaluate, jaxpr), jaxpr.invars[-1].aval
    changes = tangents_of(function, list(primals), list(tangents), one, planner)
    return _call.bind(*primals, jaxpr=jaxpr, planner=planner), changes


def _transpose(
    cotangents: Any, *operands: Any, jaxpr: Jaxpr, planner: DerivativePlanner
) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    given = {i: ct for i, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero)}

    def transposed(arguments: Any, one: Any) -> dict[int, Any]:
        known, given = arguments

        def function(values: dict[int, Any]) -> dict[int, Any]:
            results = _evaluate(jaxpr, [(known | values)[i] for i in range(len(operands))], one)
            return {i: results[i] for i in given}

        return jax.linear_transpose(function, linear)(given)[0]

    found = planned(transposed, (known, given), jaxpr.invars[-1].aval, planner) if given else {}
    return [found.get(i) for i in range(len(operands))]


def _batch(operands: Any, axes: Any, *, jaxpr: Jaxpr, planner: DerivativePlanner) -> Any:
    mapped = jax.vmap(functools.partial(_evaluate, jaxpr), (list(axes), None))
    results = planned(mapped, list(operands), jaxpr.invars[-1].aval, planner)
    return results, [0] * len(results)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Drops the results that nothing reads, such as the loss's tangent beside the gradient's."""
    eqn = rest[-1]  # Newer versions of JAX pass more before it.
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    jaxpr, _ = pe.dce_jaxpr(eqn.params["jaxpr"], used, instantiate=True)
    outvars = [var for var, keep in zip(eqn.outvars, used, strict=True) if keep]
    params = eqn.params | {"jaxpr": jaxpr}
    return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)


def _types(*_: Any, jaxpr: Jaxpr, planner: DerivativePlanner) -> tuple[list[Any], set[Any]]:
    """A transpose has the effects of the backward rules that only it runs."""
    return [var.aval for var in jaxpr.outvars], unrepeatable(jaxpr)


_call.def_impl(_run)
_call.def_effectful_abstract_eval(_types)
mlir.register_lowering(_call, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch
pe.dce_rules[_call] = _prune
