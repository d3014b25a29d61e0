"""What the user's own checkpoints save, found by compiling the step without them."""

import collections
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxckpt._base.costs import equation_flops, flops
from jaxckpt._base.private.equations import definition, inner_jaxprs, is_checkpoint
from jaxckpt._base.sources import Line, source_line, user_line
from jaxckpt._checkpoint.jaxprs import (
    BODIES,
    Flat,
    as_function,
    chained,
    opened,
    operands,
    part_of,
    rewritten,
)
from jaxckpt._planner.api.inspection import Inspection
from jaxckpt._report.reports import Checkpoint

# Each costs a compile, so only those with the most FLOPs in them are measured.
_MOST_MEASURED = 6


def measure_checkpoints(inspected: Inspection) -> tuple[tuple[Checkpoint, ...], float, float]:
    """The outermost checkpoints by line, the share of FLOPs they add, and the time without them."""
    program = inspected.program
    forward = jax.make_jaxpr(program.loss)(*(var.aval for var in program.step.invars[:-1]))
    sites = collections.defaultdict(list)
    for line, eqn, calls in _checkpoints(forward.jaxpr.eqns, None, 1):
        sites[line].append((eqn, calls))
    if not sites:
        return (), 0.0, inspected.seconds

    def step(dropped: Container[Line | None]) -> Callable[..., Any]:
        loss = functools.partial(_without(opened(forward), dropped), *forward.consts)
        return inspected.step_of(loss)

    @functools.cache
    def compiled(*dropped: Line | None) -> Any:
        return inspected.target.compile(step(dropped))

    order = sorted(sites, key=lambda line: -sum(equation_flops(e) * n for e, n in sites[line]))
    found = tuple(
        Checkpoint(
            source=str(line or ""),
            code=line.code if line else "",
            calls=sum(calls for _, calls in sites[line]),
            memory_without=compiled(line).memory if rank < _MOST_MEASURED else None,
        )
        for rank, line in enumerate(order)
    )
    bare = compiled(*order)
    least = flops(jax.make_jaxpr(step(sites))(*forward.in_avals).jaxpr)
    return found, max(program.flops - least, 0) / max(least, 1), bare.forecast()


def _body(eqn: JaxprEqn) -> Jaxpr | None:
    """The program that the equation checkpoints, if it is a checkpoint."""
    return inner_jaxprs(eqn)[0] if is_checkpoint(eqn) else None


def _site(eqn: JaxprEqn, outer: Any) -> Line | None:
    """The line that calls a checkpoint or, where a cached trace has lost that, its first line."""
    inner = (user_line((e.source_info, None)) for e in getattr(_body(eqn), "eqns", ()))
    called = user_line((eqn.source_info, None))
    return called or next(filter(None, inner), None) or source_line((eqn.source_info, outer))


def _checkpoints(
    eqns: Sequence[JaxprEqn], outer: Any, times: int
) -> Iterator[tuple[Any, JaxprEqn, int]]:
    for eqn in eqns:
        if _body(eqn) is not None:
            yield _site(eqn, outer), eqn, times
        elif eqn.primitive.name in BODIES:
            calls = times * eqn.params.get("length", 1)
            for inner in inner_jaxprs(eqn):
                yield from _checkpoints(inner.eqns, (eqn.source_info, outer), calls)


def _without(jaxpr: Jaxpr, dropped: Container[Any] | None, outer: Any = None) -> Flat:
    """A program without consts as a function, less the `dropped` checkpoints or, if None, all."""

    def step(eqn: JaxprEqn) -> tuple[Jaxpr, Flat]:
        if _body(eqn) is None and any(_checkpoints([eqn], None, 1)):
            origin = eqn.source_info, outer
            eqn = rewritten(eqn, lambda body: _without(body, dropped, origin))
        part = part_of(jaxpr, operands(eqn), eqn.outvars, [eqn])
        if _body(eqn) is None or not (dropped is None or _site(eqn, outer) in dropped):
            return part, as_function(part)

        def inlined(*args: Any) -> Sequence[Any]:
            values: dict[Any, Any] = dict(zip(part.invars, args, strict=True))
            return _inline(
                eqn, [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
            )

        return part, inlined

    return chained(jaxpr, [step(eqn) for eqn in jaxpr.eqns])


def _inline(checkpoint: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    if checkpoint.primitive.name == "cond":
        closed, args = checkpoint.params["branches"][-1], args[1:]
    elif expand := definition(checkpoint):
        closed = jax.make_jaxpr(expand)(*(x.aval for x in checkpoint.invars))
    else:
        return _without(checkpoint.params["jaxpr"], None)(*args)
    return _without(opened(closed), None)(*closed.consts, *args)
