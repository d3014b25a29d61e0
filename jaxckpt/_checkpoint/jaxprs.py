"""Taking a program apart, and running its parts as one function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.core import eval_jaxpr
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
)

from jaxckpt._values import trace_flat

Flat = Callable[..., Sequence[Any]]

# The parameter that holds the programs of each operation that is rewritten from within.
BODIES = {"jit": "jaxpr", "scan": "jaxpr", "cond": "branches"}


def operands(eqn: JaxprEqn) -> list[Var]:
    """The variables that an equation reads, once each."""
    return list(dict.fromkeys(x for x in eqn.invars if isinstance(x, Var)))


def opened(closed: ClosedJaxpr) -> Jaxpr:
    """The program with its consts as its first inputs, and no reference to their values."""
    jaxpr = closed.jaxpr
    inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(constvars=[], invars=inputs, debug_info=names)


def part_of(
    whole: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Any], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    """A program that is only ever evaluated, and so needs no list of effects."""
    return Jaxpr([], inputs, outputs, eqns, debug_info=whole.debug_info.with_unknown_names())


def split(jaxpr: Jaxpr, groups: Sequence[Sequence[JaxprEqn]]) -> list[Jaxpr]:
    """A program for each group of equations. Each may read only from the groups before it."""
    needed = {x for x in jaxpr.outvars if isinstance(x, Var)}
    parts = []
    for eqns in reversed(groups):
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        inputs = list({x: None for eqn in eqns for x in operands(eqn) if x not in made})
        parts.append(part_of(jaxpr, inputs, [x for x in made if x in needed], eqns))
        needed.update(inputs)
    return parts[::-1]


def as_function(jaxpr: Jaxpr) -> Flat:
    return lambda *args: eval_jaxpr(jaxpr, (), *args)


def chained(jaxpr: Jaxpr, steps: Sequence[tuple[Jaxpr, Flat]]) -> Flat:
    """The program as a function, given a function for each of its parts."""
    if len(steps) == 1 and steps[0][0] is jaxpr:
        return steps[0][1]

    def run(*args: Any) -> list[Any]:
        values: dict[Any, Any] = dict(zip(jaxpr.invars, args, strict=True))
        for part, function in steps:
            results = function(*(values[var] for var in part.invars))
            values.update(zip(part.outvars, results, strict=True))
        return [x.val if isinstance(x, Literal) else values[x] for x in jaxpr.outvars]

    return run


def rewritten(eqn: JaxprEqn, rewrite: Callable[[Jaxpr], Flat]) -> JaxprEqn:
    """A jit, scan or cond whose programs are replaced by `rewrite`; any other equation as it is."""
    parameter = BODIES.get(eqn.primitive.name)
    if parameter is None:
        return eqn

    def retraced(closed: ClosedJaxpr) -> ClosedJaxpr:
        run = rewrite(opened(closed))
        return trace_flat(functools.partial(run, *closed.consts), closed.in_avals, "checkpoint")

    old = eqn.params[parameter]
    new = tuple(map(retraced, old)) if isinstance(old, tuple) else retraced(old)
    return eqn.replace(params={**eqn.params, parameter: new})
