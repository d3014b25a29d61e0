"""A loss whose own derivative of a scan computes each step's residuals again.

Where a loss takes a derivative through a scan, as for forces, one scan stacks residuals for
another. The step then holds those, and as many cotangents. Here the second scan gets the first's
carries instead, and replays its step. That has to be done before the loss is differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt._base.compat import inner_jaxprs, scan_arity
from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._planner.frontend.inline import callee


class _Stacked(NamedTuple):
    """What a scan stacked, and all that it takes to run one of its steps again."""

    ys: list[Any]
    reverse: bool
    step: Callable[[list[Any], Any], tuple[list[Any], list[Any]]]
    carries: list[Any]
    xs: Any


def replayed(loss: Jaxpr) -> tuple[Jaxpr, int] | None:
    """The loss from (*inputs, *consts), and the most bytes that a scan now avoids; or None."""
    directions = set(_directions(loss))
    if not any((n, not reverse) in directions for n, reverse in directions):
        return None
    saved, count = [0], len(loss.invars)

    def run(*inputs: Any) -> list[Any]:
        return _run(loss, inputs[count:], inputs[:count], [], saved)

    closed = jax.make_jaxpr(run)(*(var.aval for var in (*loss.invars, *loss.constvars)))
    if closed.consts or not max(saved) or any(map(has_effects, loss.eqns)):
        return None
    return dce_jaxpr(closed.jaxpr, [True] * len(loss.outvars), instantiate=True)[0], max(saved)


def _directions(jaxpr: Jaxpr) -> Iterator[tuple[int, bool]]:
    for eqn in jaxpr.eqns:
        if _is_scan(eqn):
            yield eqn.params["length"], eqn.params["reverse"]
        for inner in inner_jaxprs(eqn):
            yield from _directions(inner)


def _is_scan(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "scan"


def _run(
    jaxpr: Any, consts: Sequence[Any], args: Sequence[Any], stacks: list[_Stacked], saved: list[int]
) -> list[Any]:
    """Evaluates a jaxpr. `stacks` has the scans so far, and `saved` gets the bytes each avoids."""
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        ins, info = list(map(read, eqn.invars)), eqn.source_info
        scope = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=scope), eqn.ctx.manager:
            if _is_scan(eqn):
                outs = _scan(eqn, ins, stacks, saved)
            elif eqn.primitive.name == "jit" and (inner := callee(eqn)) and contains(eqn, _is_scan):
                outs = _run(inner.jaxpr, inner.consts, ins, stacks, saved)
            else:
                outs = eqn.primitive.bind(*ins, **eqn.primitive.get_bind_params(eqn.params))
                outs = outs if eqn.primitive.multiple_results else [outs]
        env.update(zip(eqn.outvars, outs, strict=True))
    return list(map(read, jaxpr.outvars))


def _scan(eqn: JaxprEqn, ins: list[Any], stacks: list[_Stacked], saved: list[int]) -> list[Any]:
    body, reverse, (fixed, count) = eqn.params["jaxpr"], eqn.params["reverse"], scan_arity(eqn)
    xs, places = ins[fixed + count :], dict[int, tuple[int, int]]()
    sources: list[_Stacked] = []
    for stack in (stack for stack in stacks if stack.reverse != reverse):
        numbers = {id(y): j for j, y in enumerate(stack.ys)}
        found = {i: numbers[id(x)] for i, x in enumerate(xs) if id(x) in numbers}
        if (gain := _size([xs[i] for i in found]) - _size(stack.carries)) > 0:
            places.update((i, (len(sources), j)) for i, j in found.items())
            sources.append(stack)
            saved.append(gain)

    def step(carry: list[Any], rows: Any) -> tuple[list[Any], list[Any]]:
        own, others = rows
        again = [source.step(*row)[1] for source, row in zip(sources, others, strict=True)]
        row = [again[places[i][0]][places[i][1]] if i in places else x for i, x in enumerate(own)]
        outs = _run(body.jaxpr, body.consts, [*ins[:fixed], *carry, *row], [], saved)
        return outs[:count], outs[count:]

    def stacking(carry: list[Any], rows: Any) -> tuple[list[Any], Any]:
        new, ys = step(carry, rows)
        return new, (ys, carry)

    own = [None if i in places else x for i, x in enumerate(xs)]
    rows = own, [(source.carries, source.xs) for source in sources]
    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    final, (ys, carries) = lax.scan(stacking, ins[fixed : fixed + count], rows, **options)
    stacks.append(_Stacked(ys, reverse, step, carries, rows))
    return [*final, *ys]


def _size(arrays: Sequence[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)
