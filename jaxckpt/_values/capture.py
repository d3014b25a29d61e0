"""Tracing a call once, with its Python result and its changes to the caller's objects."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.api_util import shaped_abstractify
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    DebugInfo,
    get_opaque_trace_state,
    take_current_trace,
)
from jax.extend.linear_util import wrap_init
from jax.interpreters.partial_eval import trace_to_jaxpr_dynamic

from jaxckpt._base.private.traces import trace_of
from jaxckpt._values import kinds
from jaxckpt._values.exchange import Exchange
from jaxckpt._values.snapshot import Part, Snapshot


@dataclasses.dataclass(frozen=True)
class Capture:
    """A traced call. The watched objects hold its tracers until `finish` or `discard` is called.

    Attributes:
        jaxpr: The call's array operations. Its consts are the arrays and outer tracers that the
            call used. Its outputs are the leading arrays, then each new tracer in the result and
            in the watched objects.
    """

    jaxpr: ClosedJaxpr
    _before: Snapshot
    _exchange: Exchange
    _roots: dict[str, Any]
    _leading: int
    _stamps: list[Any]

    def finish(self, values: Sequence[Any]) -> Any:
        """Puts one value for each output of `jaxpr` in its place, and returns the call's result."""
        # Evaluating a jaxpr gives an output that is a literal as a Python or NumPy value.
        arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in values]
        self._exchange.apply([*arrays[self._leading :], *self._stamps])
        return self._roots["result"]

    def discard(self) -> None:
        """Restores the watched objects to what they were before the call."""
        self._before.restore()


def capture(
    call: Callable[..., tuple[Sequence[Any], Any]],
    avals: Sequence[Any] = (),
    *,
    watch: dict[str, Any] | Snapshot,
) -> Capture:
    """Traces `call(*tracers)` exactly once. If it raises, the watched objects are restored.

    Args:
        call: Returns a list of arrays, which become the jaxpr's first outputs, and any value.
        avals: An array or `ShapeDtypeStruct` for each argument of `call`.
        watch: What the call may change: its function and arguments, by the names that error
            messages give them.
    """
    before = watch if isinstance(watch, Snapshot) else Snapshot(watch)
    outer = get_opaque_trace_state()
    found = []

    def traced(*tracers: Any) -> list[Any]:
        with take_current_trace() as trace:
            pass
        inner = get_opaque_trace_state()
        # No change is lost here, so what may be changed outside may be changed inside.
        stamps = _stamps(before, outer)
        Exchange(before.parts, stamps).apply([inner] * len(stamps))

        leading, result = call(*tracers)

        changes = before.changes()
        new = before.additions(result, changes)
        made = [x for x in new.leaves if trace_of(x) is trace]
        stamps = _stamps(new, inner)
        exchange = Exchange(new.parts, [*made, *stamps])
        exchange.check({"result": result, **before.roots})
        found.extend([changes, exchange, new.roots, len(leading), [outer] * len(stamps)])
        return [*leading, *made]

    try:
        # The new tracers outlive their trace on purpose, until `finish` or `discard`.
        with jax.check_tracer_leaks(False):
            jaxpr = trace_flat(traced, avals, getattr(call, "__name__", "call"))
        changes, *rest = found
        _check_constants(jaxpr, changes, before)
    except BaseException:
        before.restore()
        raise
    finally:
        found.clear()
    return Capture(jaxpr, before, *rest)


def trace_flat(fun: Callable[..., Sequence[Any]], avals: Sequence[Any], name: str) -> ClosedJaxpr:
    """`jax.make_jaxpr(fun)(*avals)` for flat lists, without the cost of building a jit for it."""
    wrapped = wrap_init(fun, debug_info=DebugInfo("jaxckpt", name, ("",) * len(avals), None))
    jaxpr, _, consts = trace_to_jaxpr_dynamic(wrapped, [shaped_abstractify(x) for x in avals])
    return ClosedJaxpr(jaxpr, consts)


def _stamps(snapshot: Snapshot, stamp: Any) -> list[Any]:
    return [x for x in snapshot.leaves if type(x) is kinds.Stamp and x == stamp]


def _check_constants(
    jaxpr: ClosedJaxpr, changes: Sequence[tuple[Part, Part]], before: Snapshot
) -> None:
    """A trace refers to a NumPy array without copying it, and so sees only its last contents."""
    for (array, kind, _), _ in changes:
        if kind is kinds.ARRAY_DATA and any(
            not isinstance(const, jax.Array | jax.Ref) and np.may_share_memory(const, array)
            for const in jaxpr.consts
        ):
            raise ValueError(
                f"{before.path(array)} is a NumPy array that the call both changes in place and "
                "passes to JAX, which would see only its last contents. Pass JAX a `.copy()` of it."
            )
