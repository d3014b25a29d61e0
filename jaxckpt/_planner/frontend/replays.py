"""The loss with its loops laid open, where that has to be done before it is differentiated.

Where a loss takes a derivative through a scan, as for forces, one scan stacks residuals for
another. The step then holds those, and as many cotangents. Here the second scan gets the first's
carries instead, and replays its step.

Under a checkpoint, a loop's transpose reads a second copy of it, and the two can't be planned as
one. Such checkpoints are taken away, as the graph does with all others.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt._base.compat import scan_arity
from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import has_effects
from jaxckpt._planner.frontend.inline import callee


class _Stacked(NamedTuple):
    """What a scan stacked, and all that it takes to run one of its steps again."""

    ys: list[Any]
    reverse: bool
    step: Callable[[list[Any], Any], tuple[list[Any], list[Any]]]
    carries: list[Any]
    xs: Any


def replayed(loss: Jaxpr) -> tuple[Jaxpr, int] | None:
    """The loss from (*inputs, *consts), and the most bytes that a change bears on; or None."""
    scans = (eqn.params for eqn in _equations(loss) if _is_scan(eqn))
    directions = {(params["length"], params["reverse"]) for params in scans}
    opposed = any((n, not reverse) in directions for n, reverse in directions)
    if not opposed and not any(map(_hides_loop, _equations(loss))):
        return None
    saved, count = [0], len(loss.invars)

    def run(*inputs: Any) -> list[Any]:
        return _run(loss, inputs[count:], inputs[:count], [], saved)

    closed = jax.make_jaxpr(run)(*(var.aval for var in (*loss.invars, *loss.constvars)))
    if closed.consts or not max(saved) or any(map(has_effects, loss.eqns)):
        return None
    return dce_jaxpr(closed.jaxpr, [True] * len(loss.outvars), instantiate=True)[0], max(saved)


def _equations(jaxpr: Any) -> Iterator[JaxprEqn]:
    """The equations that `_run` can reach: through calls and scans, and not under custom rules."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        if _is_scan(eqn) or (eqn.primitive.name in ("jit", "remat2") and callee(eqn)):
            yield from _equations(eqn.params["jaxpr"])


def _has_loop(jaxpr: Any) -> bool:
    return any(
        _is_scan(eqn) or (eqn.primitive.name in ("cond", "shard_map") and equation_flops(eqn))
        for eqn in _equations(jaxpr)
    )


def _hides_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "remat2" and _has_loop(eqn.params["jaxpr"])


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
            elif _hides_loop(eqn):
                inner = callee(eqn)
                saved.append(max(_size([v.aval for v in e.outvars]) for e in _equations(inner)))
                outs = _run(getattr(inner, "jaxpr", inner), (), ins, stacks, saved)
            elif eqn.primitive.name == "jit" and (inner := callee(eqn)) and _has_loop(inner):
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
    return sum(x.size * x.dtype.itemsize for x in arrays if hasattr(x, "dtype"))
