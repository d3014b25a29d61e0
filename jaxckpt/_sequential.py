"""Checkpointing a chain of functions in segments.

The chain is traced once, so that its Python runs once even though the cuts depend on what every
function costs. The traced program is then cut where one function ends and the next begins.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxckpt._base.sizes import nbytes
from jaxckpt._checkpoint.jaxprs import Flat, as_function, chained, opened, split
from jaxckpt._checkpoint.names import warn_of_idle_names
from jaxckpt._checkpoint.policy import Policy, PolicyLike, as_policy, everything
from jaxckpt._checkpoint.program import run_checkpointed
from jaxckpt._loops.levels import check_count
from jaxckpt._values import Snapshot, capture

_SCOPE = "sequential_"


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    x: Any,
    *,
    segments: int | None = None,
    policy: PolicyLike = None,
) -> Any:
    """Applies `functions` to `x` in order, and stores only what passes between segments of them.

    The last segment is not recomputed, since the backward pass needs its values at once.

    Args:
        functions: Functions of one argument, each given the result of the one before. As with
            `checkpoint`, they may take, return and change any Python values, and run once.
        x: The argument of the first.
        segments: How many runs of about equally many functions to make. By default, the cuts go
            where they leave the least memory, judged by what each function stores and returns.
        policy: What to store inside the segments after all, as for `checkpoint`.

    Returns:
        The result of the last function.

    Examples:
        >>> import jax.numpy as jnp
        >>> float(jax.grad(lambda x: checkpoint_sequential([jnp.sin] * 9, x))(0.0))
        1.0
    """
    chain = _listed(functions)
    kept = as_policy(policy)
    if segments is not None:
        segments = check_count(segments, argument="segments", least=1)

    def call() -> tuple[list[Any], Any]:
        value = x
        for i, function in enumerate(chain):
            with jax.named_scope(f"{_SCOPE}{i}"):
                value = function(value)
        return [], value

    captured = capture(call, watch=Snapshot({"x": x, "functions": chain}))
    try:
        jaxpr = opened(captured.jaxpr)
        warn_of_idle_names(kept, jaxpr, "checkpoint_sequential")
        offsets = _offsets(jaxpr.eqns, len(chain))
        if segments is None:
            starts = choose_cuts(*_costs(_parts(jaxpr, offsets)))
        else:
            count = min(segments, len(chain))
            starts = [len(chain) * i // count for i in range(count)]
        cuts = [offsets[i] for i in starts]
        return captured.finish(_segmented(jaxpr, cuts, kept)(*captured.jaxpr.consts))
    except BaseException:
        captured.discard()
        raise


def choose_cuts(inputs: Sequence[int], stored: Sequence[int]) -> list[int]:
    """The first function of each segment, for the least peak and then the least recomputation.

    Args:
        inputs: The bytes that each function takes from the one before, which a cut there keeps.
        stored: The further bytes that each function stores for its backward pass.

    Examples:
        >>> choose_cuts([1] * 6, [3] * 6)
        [0, 2, 3, 4, 5]
    """
    count = len(inputs)
    total = np.cumsum([0, *np.add(inputs, stored)])

    def within(limit: int) -> list[int] | None:
        # held[i] is the least that is kept for the segments before a cut at i.
        held, previous = np.zeros(count + 1), [0] * (count + 1)
        for end in range(1, count + 1):
            fits = held[:end] + total[end] - total[:end] <= limit
            if not fits.any():
                return None
            after = np.where(fits, held[:end] + inputs[:end], np.inf)
            previous[end] = int(after.argmin() if end < count else fits.argmax())
            held[end] = after[previous[end]]
        starts = [count]
        while starts[-1]:
            starts.append(previous[starts[-1]])
        return starts[:0:-1]

    low, high = 0, int(total[-1])
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if within(middle) is None else (low, middle)
    return within(low) or []


def _listed(functions: Any) -> list[Callable[[Any], Any]]:
    if not isinstance(functions, Iterable):
        raise TypeError(
            f"functions is a {type(functions).__name__}. Pass a list of functions, such as the "
            "`layers` of a Sequential."
        )
    chain = list(functions)
    for i, function in enumerate(chain):
        if not callable(function):
            raise TypeError(f"functions[{i}] is {function!r}. Pass only callables.")
    return chain


def _offsets(eqns: Sequence[JaxprEqn], count: int) -> list[int]:
    """The index of each function's first equation, found by the scope that it was traced in."""
    scopes = (re.match(rf"{_SCOPE}(\d+)", str(eqn.source_info.name_stack)) for eqn in eqns)
    owners = list(itertools.accumulate((int(scope[1]) if scope else 0 for scope in scopes), max))
    return np.searchsorted(owners, range(count)).tolist()


def _parts(jaxpr: Jaxpr, offsets: Sequence[int]) -> list[Jaxpr]:
    """Cuts a program at the given equations."""
    ends = itertools.pairwise([*offsets, len(jaxpr.eqns)])
    return split(jaxpr, [jaxpr.eqns[start:end] for start, end in ends])


def _costs(parts: Sequence[Jaxpr]) -> tuple[list[int], list[int]]:
    """The arguments of `choose_cuts`."""
    inputs, passed = [], 0
    for part in parts:
        inputs.append(passed)
        if part.outvars:  # Otherwise the function hands its argument on.
            passed = sum(nbytes(var.aval) for var in part.outvars)
    return inputs, [_stored(part) for part in parts]


def _stored(part: Jaxpr) -> int:
    """The bytes that autodiff keeps for a program, besides its inputs and outputs."""

    def linearized(*args: Any) -> Any:
        return jax.linearize(as_function(part), *args)

    try:
        traced = jax.make_jaxpr(linearized)(*(var.aval for var in part.invars)).jaxpr
    except (ValueError, TypeError, NotImplementedError):
        return 0  # It has no derivative, so no gradient can be passing through it.
    results, residuals = traced.outvars[: len(part.outvars)], traced.outvars[len(part.outvars) :]
    made = {var for eqn in traced.eqns for var in eqn.outvars}
    made -= {x for x in results if isinstance(x, Var)}
    return sum(nbytes(var.aval) for var in made & {x for x in residuals if isinstance(x, Var)})


def _segmented(jaxpr: Jaxpr, offsets: Sequence[int], policy: Policy) -> Flat:
    """The program as a function, with a checkpoint on each part but the last."""
    parts = _parts(jaxpr, offsets)

    def run(part: Jaxpr, *args: Any) -> Sequence[Any]:
        segment = jax.make_jaxpr(lambda: as_function(part)(*args))()
        return run_checkpointed(segment, everything if part is parts[-1] else policy, True)

    return chained(jaxpr, [(part, functools.partial(run, part)) for part in parts])
