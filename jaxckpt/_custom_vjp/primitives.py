"""Two primitives that carry a rule to the places that `jax.custom_vjp` does not reach.

JAX allows a function a forward-mode or a reverse-mode rule but not both, and inlines the function,
rule lost, where it hoists work out of a differentiated scan. A primitive is never inlined.

`attach` returns its first operands, with derivatives of our choosing. `linear` is a linear map
that is given together with its transpose. Here a zero tangent is None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[Any]
Map = Callable[[Arrays, Arrays], Any]


def attach(operands: Arrays, count: int, *, ruled: int, jvp: Map) -> list[Any]:
    """Returns `operands[:count]`, whose values and tangents are `jvp(operands, tangents)`.

    The tangents of the first `ruled` may depend on operands that their values do not.
    """
    return _attach_p.bind(*operands, count=count, ruled=ruled, jvp=jvp)


def linear(fixed: Arrays, tangents: Arrays, avals: Arrays, *, push: Map, pull: Map) -> list[Any]:
    """Returns `push(fixed, tangents)`, of types `avals`. Its transpose is `pull(fixed, grads)`."""
    return _linear_p.bind(
        *fixed, *tangents, split=len(fixed), avals=tuple(avals), push=push, pull=pull
    )


def partial_jvp(fun: Callable[[Arrays], Arrays], primals: Arrays, tangents: Arrays) -> Any:
    """`jax.jvp`, with respect to the primals whose tangents are not None."""
    moving = {i: t for i, t in enumerate(tangents) if t is not None}

    def partial(values: dict[int, Any]) -> list[Any]:
        return list(fun([values.get(i, x) for i, x in enumerate(primals)]))

    return jax.jvp(partial, ({i: primals[i] for i in moving},), (moving,))


def _nonzero(tangents: Arrays) -> list[Any]:
    return [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]


def _attach_jvp(primals: Arrays, tangents: Arrays, *, jvp: Map, **_: Any) -> Any:
    outputs, found = jvp(list(primals), _nonzero(tangents))
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs)
    return outputs, [zero if t is None else t for t, zero in zip(found, zeros, strict=True)]


def _vmap(fun: Any, axis: Any, in_axes: Any, out_axes: Any = 0) -> Any:
    return jax.vmap(fun, in_axes, out_axes, axis.name, axis.size, axis.spmd_name)


def _to_front(axis: Any, arrays: Arrays, dims: Arrays) -> list[Any]:
    return _vmap(list, axis, (list(dims),))(list(arrays))


def _attach_batched(
    axis: Any, args: Arrays, dims: Arrays, *, count: int, ruled: int, jvp: Map
) -> Any:
    args, dims = list(args), list(dims)
    if any(dim is not None for dim in dims):
        args[:ruled], dims[:ruled] = _to_front(axis, args[:ruled], dims[:ruled]), [0] * ruled
        jvp = _vmap(jvp, axis, (dims, dims), (dims[:count], dims[:count]))
    return attach(args, count, ruled=ruled, jvp=jvp), dims[:count]


def _push(*args: Any, split: int, push: Map, **_: Any) -> list[Any]:
    return list(push(list(args[:split]), list(args[split:])))


def _linear_jvp(primals: Arrays, tangents: Arrays, **params: Any) -> Any:
    return partial_jvp(lambda args: _push(*args, **params), primals, _nonzero(tangents))


def _linear_transpose(grads: Arrays, *args: Any, split: int, pull: Map, **_: Any) -> list[Any]:
    found = pull(list(args[:split]), _nonzero(grads))
    wanted = map(ad.is_undefined_primal, args[split:])
    return [None] * split + [g if want else None for g, want in zip(found, wanted, strict=True)]


def _linear_batched(axis: Any, args: Arrays, dims: Arrays, *, split: int, **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return _linear_p.bind(*args, split=split, **params), [None] * len(params["avals"])
    maps = {name: _vmap(params[name], axis, (list(dims[:split]), 0)) for name in ("push", "pull")}
    avals = [unmapped_aval(axis.size, 0, aval) for aval in params["avals"]]
    tangents = _to_front(axis, args[split:], dims[split:])
    return linear(args[:split], tangents, avals, **maps), [0] * len(avals)


_attach_p = Primitive("attach_rule")
_attach_p.multiple_results = True
_attach_p.def_impl(lambda *args, count, **_: [jnp.asarray(x) for x in args[:count]])
_attach_p.def_abstract_eval(lambda *avals, count, **_: avals[:count])
mlir.register_lowering(_attach_p, lambda _, *args, count, **__: args[:count])
ad.primitive_jvps[_attach_p] = _attach_jvp
batching.fancy_primitive_batchers[_attach_p] = _attach_batched

_linear_p = Primitive("linear_rule")
_linear_p.multiple_results = True
_linear_p.def_impl(_push)
_linear_p.def_abstract_eval(lambda *_, avals, **__: avals)
mlir.register_lowering(_linear_p, mlir.lower_fun(_push, multiple_results=True))
ad.primitive_jvps[_linear_p] = _linear_jvp
ad.primitive_transposes[_linear_p] = _linear_transpose
batching.fancy_primitive_batchers[_linear_p] = _linear_batched
