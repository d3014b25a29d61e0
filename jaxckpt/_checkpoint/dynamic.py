"""`dynamic=True`: checkpointing eager code by running it again, with no trace of its shapes.

One primitive runs the function. Its derivative is a second primitive, linear in the tangents, which
holds only the inputs, and runs the function again when it is evaluated or transposed. Unlike a
`custom_vjp`, the pair supports forward mode, and never traces the function abstractly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive, jaxprs_in_params, set_current_trace
from jax.interpreters import ad, batching

from jaxckpt._base.jaxprs import has_effects, is_unrepeatable
from jaxckpt._checkpoint.eager import EagerTrace
from jaxckpt._checkpoint.jaxprs import Flat
from jaxckpt._values import Replay, Snapshot

_SAMPLE = 1024
_FIX = "Return new values instead, draw random numbers from a JAX key, or leave out dynamic=True."


def call_dynamic(before: Snapshot, label: str) -> Any:
    """Calls the `fun` among a snapshot's roots on their `args` and `kwargs`."""

    def impure(what: str) -> Exception:
        return ValueError(
            f"{label} {what}, but with dynamic=True it runs again in the backward pass, so it must "
            f"be pure. {_FIX}"
        )

    replay = Replay(
        lambda roots: roots["fun"](*roots["args"], **roots["kwargs"]),
        before,
        lambda path: impure(f"changes {path}"),
    )
    return replay.finish(_run_p.bind(*replay.inputs, fun=replay, impure=impure))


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


def _run(*args: Any, fun: Flat, impure: Callable[[str], Exception]) -> Sequence[Any]:
    # The same kind of run as the later ones, so that its outputs share arrays as theirs do.
    moving = [i for i, x in enumerate(args) if _is_inexact(x)]
    with set_current_trace(_Watchful(impure)):
        outputs, _ = jax.vjp(_of(fun, args, moving), *(args[i] for i in moving))
    if any(isinstance(x, Tracer) for x in outputs):
        raise impure("uses a traced array that is not reachable from its arguments or closure")
    return outputs


def _run_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, fun: Flat, impure: Any
) -> tuple[Sequence[Any], Sequence[Any]]:
    outputs = _run_p.bind(*primals, fun=fun, impure=impure)
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and _is_inexact(t)]
    types = [jax.typeof(x) for x in outputs]
    samples = [_sample(x) for x in outputs]

    def rerun(*args: Any) -> list[Any]:
        return [x for x in _checked(fun(*args), types, impure) if _is_inexact(x)]

    def check(again: Sequence[Any]) -> None:
        first = (s for s, t in zip(samples, types, strict=True) if _is_inexact(t))
        if not all(map(_agree, first, map(_sample, again))):
            raise impure("gave other values when it was run again")

    avals = tuple(t.to_tangent_aval() for t in types if _is_inexact(t))
    linear = {"fun": rerun, "check": check, "moving": tuple(moving), "avals": avals}
    given = [tangents[i] for i in moving]
    found = iter(_tangent_p.bind(*primals, *given, **linear) if moving else map(ad.Zero, avals))
    return outputs, [next(found) if _is_inexact(t) else ad.Zero(t.to_tangent_aval()) for t in types]


def _checked(outputs: Sequence[Any], types: Sequence[Any], impure: Any) -> Sequence[Any]:
    if [(x.shape, x.dtype) for x in outputs] != [(t.shape, t.dtype) for t in types]:
        raise impure("gave outputs of other shapes when it was run again")
    return outputs


def _sample(x: Any) -> np.ndarray | None:
    """Enough of an output to notice a host's random draw, without keeping the output."""
    if isinstance(x, Tracer) or not _is_inexact(x):
        return None
    return np.asarray(x).ravel()[:: x.size // _SAMPLE + 1].astype(np.complex128)


def _agree(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    if first is None or second is None:
        return True
    # Sums on a GPU are not repeatable to the last bit.
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-2 * scale, equal_nan=True)


def _tangent(*args: Any, fun: Flat, check: Any, moving: Sequence[int], avals: Any) -> Sequence[Any]:
    primals, tangents = args[: -len(moving)], args[-len(moving) :]
    outputs, found = jax.jvp(_of(fun, primals, moving), [primals[i] for i in moving], [*tangents])
    check(outputs)
    return found


def _tangent_transpose(
    cotangents: Sequence[Any], *args: Any, fun: Flat, check: Any, moving: Sequence[int], avals: Any
) -> list[Any]:
    primals = args[: -len(moving)]
    used = [type(c) is not ad.Zero for c in cotangents]

    def used_outputs(*values: Any) -> tuple[list[Any], Sequence[Any]]:
        # A zero cotangent that is made an array could meet an infinite derivative.
        outputs = _of(fun, primals, moving)(*values)
        return [x for x, use in zip(outputs, used, strict=True) if use], outputs

    _, pull_back, outputs = jax.vjp(used_outputs, *(primals[i] for i in moving), has_aux=True)
    check(outputs)
    found = pull_back([c for c in cotangents if type(c) is not ad.Zero])
    wanted = map(ad.is_undefined_primal, args[-len(moving) :])
    return [None] * len(primals) + [c if w else None for c, w in zip(found, wanted, strict=True)]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    fun = _of(lambda *args: _tangent(*args, **params), primals, moving)
    return jax.jvp(fun, [primals[i] for i in moving], [tangents[i] for i in moving])


def _run_batched(args: Sequence[Any], axes: Sequence[Any], *, fun: Flat, impure: Any) -> Any:
    outputs = _run_p.bind(*args, fun=jax.vmap(fun, tuple(axes)), impure=impure)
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
_tangent_p.def_abstract_eval(lambda *_, avals, **__: avals)
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.primitive_batchers[_tangent_p] = _tangent_batched
