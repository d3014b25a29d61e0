"""`dynamic=True`: checkpointing eager code by running it again, with no trace of its shapes.

One primitive runs the function. Its derivative is a second primitive, linear in the tangents, which
holds only the inputs, and runs the function again when it is evaluated or transposed. Unlike a
`custom_vjp`, the pair supports forward mode, and never traces the function abstractly.

A later run gets the objects (`Replay`) and the surroundings (`Ambient`) of the first. What neither
can put back, such as a clock or a file, shows in what it computes (`Witness`), and is an error.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive, jaxprs_in_params, set_current_trace
from jax.interpreters import ad, batching

from jaxckpt._base.jaxprs import has_effects, is_unrepeatable
from jaxckpt._base.private.traces import EagerTrace
from jaxckpt._checkpoint.ambient import Ambient
from jaxckpt._checkpoint.jaxprs import Flat
from jaxckpt._checkpoint.witness import Witness
from jaxckpt._values import Replay, Snapshot

_FIX = "Return new values instead, draw random numbers from a JAX key, or leave out dynamic=True."


@dataclasses.dataclass(frozen=True, eq=False)
class _DynamicCall:
    """The parameter of both primitives.

    Attributes:
        moving: The inputs that the innermost transform differentiates. Every run that the witness
            sees differentiates these, so that all compute the same residuals.
    """

    fun: Flat
    impure: Callable[[str], Exception]
    ambient: Ambient
    witness: Witness
    moving: tuple[int, ...] = ()

    def check(self, args: Sequence[Any], outputs: Sequence[Any], pull_back: Any) -> None:
        kind = self.moving, tuple(map(jnp.shape, args))
        if not self.witness.agrees(kind, outputs, jax.tree.leaves(pull_back)):
            raise self.impure("computed other values when it was run again")


def call_dynamic(before: Snapshot, label: str) -> Any:
    """Calls the `fun` among a snapshot's roots on their `args` and `kwargs`."""

    def impure(what: str) -> Exception:
        return ValueError(
            f"{label} {what}, but with dynamic=True it runs again in the backward pass, so it must "
            f"be pure. {_FIX}"
        )

    replay = Replay(lambda roots: roots["fun"](*roots["args"], **roots["kwargs"]), before, impure)
    call = _DynamicCall(replay, impure, Ambient(before.objects.values()), Witness())
    return replay.finish(_run_p.bind(*replay.inputs, call=call))


def _is_inexact(x: Any) -> bool:
    aval = x if isinstance(x, ShapedArray) else jax.typeof(x)
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def _of(fun: Flat, args: Sequence[Any], positions: Sequence[int]) -> Flat:
    """`fun` as a function of the arguments at some positions."""

    def partial(*values: Any) -> Sequence[Any]:
        given = dict(zip(positions, values, strict=True))
        return list(fun(*(given.get(i, x) for i, x in enumerate(args))))

    return partial


class _Watchful(EagerTrace):
    """Eager evaluation that refuses effects."""

    def __init__(self, impure: Callable[[str], Exception]) -> None:
        super().__init__()
        self.impure = impure

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        if _is_effect(primitive, params):
            raise self.impure("uses a host callback or a ref")
        return super().process_primitive(primitive, args, params)


def _is_effect(primitive: Primitive, params: Any) -> bool:
    """`has_effects` for an operation about to run. Reading a ref counts, as it may change."""
    return (
        is_unrepeatable(primitive.name)
        or primitive.name in ("debug_print", "get", "swap", "addupdate")
        or any(has_effects(e) for inner in jaxprs_in_params(dict(params)) for e in inner.eqns)
    )


def _run(*args: Any, call: _DynamicCall) -> Sequence[Any]:
    # The same kind of run as the later ones, so that its outputs share arrays as theirs do.
    def run() -> Any:
        with set_current_trace(_Watchful(call.impure)):
            return jax.vjp(_of(call.fun, args, call.moving), *(args[i] for i in call.moving))

    outputs, pull_back = call.ambient.run(run)
    if any(isinstance(x, Tracer) for x in outputs):
        raise call.impure("uses a traced array that is not reachable from its arguments or closure")
    if call.moving:
        call.check(args, outputs, pull_back)
    return outputs


def _run_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: _DynamicCall
) -> tuple[Sequence[Any], Sequence[Any]]:
    moving = tuple(i for i, t in enumerate(tangents) if type(t) is not ad.Zero and _is_inexact(t))
    call = dataclasses.replace(call, moving=call.moving or moving)
    outputs = _run_p.bind(*primals, call=call)
    types = tuple(jax.typeof(x) for x in outputs)
    if moving:
        given = [tangents[i] for i in moving]
        found = iter(_tangent_p.bind(*primals, *given, call=call, moving=moving, types=types))
    else:
        found = map(ad.Zero, _tangent_types(types=types))
    return outputs, [next(found) if _is_inexact(t) else ad.Zero(t.to_tangent_aval()) for t in types]


def _tangent_types(*_: Any, types: Sequence[Any], **__: Any) -> list[Any]:
    return [t.to_tangent_aval() for t in types if _is_inexact(t)]


def _rerun(call: _DynamicCall, types: Sequence[Any], *args: Any) -> Sequence[Any]:
    outputs = call.fun(*args)
    if [(x.shape, x.dtype) for x in outputs] != [(t.shape, t.dtype) for t in types]:
        raise call.impure("gave outputs of other shapes when it was run again")
    return outputs


def _tangent(*args: Any, call: _DynamicCall, moving: Sequence[int], types: Any) -> Sequence[Any]:
    primals, tangents = args[: -len(moving)], args[-len(moving) :]
    _run_p.bind(*primals, call=call)  # Forward mode has no residuals to show the witness.
    fun = _of(functools.partial(_rerun, call, types), primals, moving)
    _, found = call.ambient.run(lambda: jax.jvp(fun, [primals[i] for i in moving], [*tangents]))
    return [x for x, t in zip(found, types, strict=True) if _is_inexact(t)]


def _tangent_transpose(
    cotangents: Sequence[Any], *args: Any, call: _DynamicCall, moving: Sequence[int], types: Any
) -> list[Any]:
    primals = args[: -len(moving)]
    used = [type(c) is not ad.Zero for c in cotangents]

    def used_outputs(*values: Any) -> tuple[list[Any], Sequence[Any]]:
        # A zero cotangent that is made an array could meet an infinite derivative.
        outputs = _of(functools.partial(_rerun, call, types), primals, moving)(*values)
        inexact = filter(_is_inexact, outputs)
        return [x for x, use in zip(inexact, used, strict=True) if use], outputs

    _, pull_back, outputs = call.ambient.run(
        lambda: jax.vjp(used_outputs, *(primals[i] for i in moving), has_aux=True)
    )
    if moving == call.moving and not any(isinstance(x, Tracer) for x in primals):
        call.check(primals, outputs, pull_back)
    else:
        _run_p.bind(*primals, call=call)  # The witness needs values, which this run lacks.
    found = pull_back([c for c in cotangents if type(c) is not ad.Zero])
    wanted = map(ad.is_undefined_primal, args[-len(moving) :])
    return [None] * len(primals) + [c if w else None for c, w in zip(found, wanted, strict=True)]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    fun = _of(lambda *args: _tangent(*args, **params), primals, moving)
    return jax.jvp(fun, [primals[i] for i in moving], [tangents[i] for i in moving])


def _run_batched(args: Sequence[Any], axes: Sequence[Any], *, call: _DynamicCall) -> Any:
    outputs = _run_p.bind(
        *args, call=dataclasses.replace(call, fun=jax.vmap(call.fun, tuple(axes)))
    )
    return outputs, [0] * len(outputs)


def _tangent_batched(args: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    outputs = jax.vmap(lambda *args: _tangent(*args, **params), tuple(axes))(*args)
    return outputs, [0] * len(outputs)


_run_p = Primitive("dynamic_checkpoint")
_run_p.multiple_results = True
_run_p.def_impl(_run)
ad.primitive_jvps[_run_p] = _run_jvp
batching.primitive_batchers[_run_p] = _run_batched

_tangent_p = Primitive("dynamic_checkpoint_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(_tangent_types)
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.primitive_batchers[_tangent_p] = _tangent_batched
