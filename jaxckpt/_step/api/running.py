"""Running a planned step: moving its arguments to their places, and losing none if it fails."""

import collections
import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.api_util import shaped_abstractify

from jaxckpt._base.jaxprs import has_effects
from jaxckpt._planner.devices.placement import sharding_of
from jaxckpt._step.driver.boundary import CARD, Boundary, as_argument, is_on_host
from jaxckpt._step.driver.planned import Planned
from jaxckpt._step.driver.tracing import StepCall, Tracing
from jaxckpt._step.emit.iterations import fetch


class Moves:
    """Notes the arrays that steps move between the card and the host, inside a `with` block.

    What holds state for the user, such as an NNX module, can then hold it in its new place.
    """

    current = contextvars.ContextVar["Moves | None"]("moves", default=None)

    def __enter__(self) -> "Moves":
        # Holding each old array keeps its id from being used again.
        self.found: dict[int, tuple[Any, Any]] = {}
        self._token = self.current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        self.current.reset(self._token)

    def now(self, x: Any) -> Any:
        """The array that has taken the place of `x`, or else `x`."""
        _, new = self.found.get(id(x), (x, x))
        return x if new is x or new.is_deleted() else new


class Runner:
    """Runs a plan on arguments that are where those of one call were.

    Args:
        planned: The plan.
        leaves: That call's leaves.
        attached: If the plan is for a card that is only named, its boundary on the call's devices.

    Attributes:
        shortcut: The jitted program, once it may be called directly on such arguments.
    """

    def __init__(self, planned: Planned, leaves: Sequence[Any], attached: Boundary | None) -> None:
        self._planned, self._is_named = planned, attached is not None
        self.boundary = boundary = attached or planned.boundary
        self._jitted = planned.program.jitted(attached) if attached else None
        self._misplaced = _misplaced(boundary, planned.program.hosted, leaves)
        self._has_run = False
        self._has_tokens = not all(hasattr(aval, "shape") for aval in boundary.closed.in_avals)
        # A shortcut is taken where JAX may trace nothing, and a callback might.
        self._is_pure = not any(map(has_effects, boundary.closed.jaxpr.eqns))
        self.shortcut: Any = None

    def place(self, tracing: Tracing, call: StepCall) -> list[Any]:
        """The call's leaves, each where the program wants it. Those that left are consumed."""
        with self._placed(tracing, call) as leaves:
            return leaves

    def __call__(self, tracing: Tracing, call: StepCall) -> Any:
        planned = self._planned
        with self._placed(tracing, call) as leaves:
            # The jitted function finds the checked executable in JAX's cache. Only it has JAX's
            # handling of `debug_nans`, and only it takes tokens.
            debugs = jax.config.jax_debug_nans or jax.config.jax_debug_infs
            if (
                self._is_named
                or debugs
                or self._has_tokens
                or (self._has_run and planned.is_settled)
            ):
                program = self._jitted or planned.jitted
                self.shortcut = program if self._is_pure and not self._misplaced else None
            else:
                program = planned.executable
            assert program
            outputs = program(*leaves)
        self._has_run = True
        return self.boundary.result.of(outputs, leaves)

    @contextlib.contextmanager
    def _placed(self, tracing: Tracing, call: StepCall) -> Iterator[list[Any]]:
        """Moves the leaves. If the block fails, the error has the copies of those consumed."""
        given, leaves, target = call.leaves, list(call.leaves), self.boundary.target
        if not self._has_run and not self._is_named:
            self._planned.reserve_host()
        if not self._misplaced:
            with target.explaining():
                yield leaves
            return
        for i, x in enumerate(given):
            if isinstance(x, jax.Array) and x.is_deleted():
                raise RuntimeError(
                    f"{tracing.describe(call, i)} has been deleted, as by an earlier call that it "
                    "was donated to. Pass the array that came back in its place."
                )
        leaving = {i: s for i, s in self._misplaced.items() if is_on_host(s)}
        spent = self._spent(given)
        try:
            with target.explaining():
                self._move(leaving, leaves)
                # What has left the card must make room for what arrives, and for the step.
                if target.quirks.separate_host_memory:
                    _delete(spent.intersection(leaving), given, leaves)
                self._move({i: s for i, s in self._misplaced.items() if i not in leaving}, leaves)
                yield leaves
        except BaseException as error:
            saved = [i for i in spent if given[i].is_deleted() and not leaves[i].is_deleted()]
            if saved:
                error.arguments = call.arguments(leaves)  # pyright: ignore[reportAttributeAccessIssue]
                error.add_note(
                    f"Donated arrays, such as {tracing.describe(call, min(saved))}, had been moved "
                    "to the host. Nothing is lost: error.arguments has the call's (args, kwargs)."
                )
            raise
        _delete(spent, given, leaves)

    def _spent(self, given: Sequence[Any]) -> set[int]:
        """The donated arrays that cross between the card and the host, and are passed only once."""
        donated = [i for i in self._misplaced if self.boundary.donated[i]]
        crossing = [i for i in donated if _crosses(given[i], self._misplaced[i])]
        counts = collections.Counter(map(id, given)) if crossing else {}
        return {i for i in crossing if counts[id(given[i])] == 1}

    @staticmethod
    def _move(places: dict[int, Any], leaves: list[Any]) -> None:
        moves = Moves.current.get()
        for i, sharding in places.items():
            old, leaves[i] = leaves[i], put(leaves[i], sharding)
            if moves and _crosses(old, sharding):
                moves.found[id(old)] = old, leaves[i]


def put(x: Any, sharding: Any) -> jax.Array:
    """`jax.device_put`. On a CPU, jax 0.12.1's can't fetch a jitted result from the host."""
    is_fetched = _crosses(x, sharding) and not is_on_host(sharding)
    if is_fetched and next(iter(x.devices())).platform == "cpu":
        x = jax.jit(fetch, out_shardings=x.sharding.with_memory_kind(CARD))(x)
    return jax.device_put(x, sharding)


def _crosses(x: Any, sharding: Any) -> bool:
    return isinstance(x, jax.Array) and is_on_host(x.sharding) != is_on_host(sharding)


def _delete(spent: set[int], given: Sequence[Any], copies: Sequence[Any]) -> None:
    for i in spent:
        if not given[i].is_deleted():
            if not copies[i].is_deleted():
                copies[i].block_until_ready()
            given[i].delete()


def _misplaced(boundary: Boundary, hosted: frozenset[int], leaves: Sequence[Any]) -> dict[int, Any]:
    """The leaves that JAX would not take as they are, each with where to put it."""
    types, forwarded = boundary.placed_types(hosted), set(boundary.result.forwarded.values())

    def is_misplaced(i: int) -> bool:
        x, like = leaves[i], types[i]
        if i in forwarded and not isinstance(x, jax.Array):
            return True  # It is handed back, and results are arrays.
        if like.sharding is None:
            return False
        # The type has the mesh and the memory space. JAX itself copies what is not committed.
        if jax.typeof(x) != shaped_abstractify(as_argument(like)):
            return True
        now = sharding_of(x)
        return now is not None and not now.is_equivalent_to(like.sharding, like.ndim)

    return {i: types[i].sharding for i in boundary.arrays if is_misplaced(i)}
