"""Running a traced program under `jax.checkpoint`.

Three things keep that from being one call:

- An effect or host callback must not run again, so the program is cut there, and only the pure
  spans between the cuts are checkpointed.
- Recomputing a scan as a whole stores every step's intermediates, so its body is checkpointed too.
- Some policies need more than JAX shows them, so `keeping` chooses for them, and tags the values.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jax.core import Tracer, eval_jaxpr
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    Var,
    primitives,
)

from jaxckpt._base.effects import has_effects_in_gradient, refusing_hidden_effects
from jaxckpt._base.jaxpr_key import jaxpr_key
from jaxckpt._base.jaxprs import contains
from jaxckpt._base.private.equations import inner_jaxprs, is_checkpoint, uses_remat3
from jaxckpt._base.remat import remat
from jaxckpt._base.sizes import nbytes
from jaxckpt._checkpoint.jaxprs import (
    BODIES,
    Flat,
    as_function,
    chained,
    opened,
    operands,
    part_of,
    rewritten,
    split,
)
from jaxckpt._checkpoint.keeping import Keeping
from jaxckpt._checkpoint.policy import Policy, everything
from jaxckpt._values import trace_flat


def run_checkpointed(closed: ClosedJaxpr, policy: Policy, prevent_cse: bool) -> Sequence[Any]:
    """Evaluates a program without arguments, so that its backward pass recomputes it."""
    if policy == everything or not any(isinstance(x, Tracer) for x in closed.consts):
        return eval_jaxpr(closed.jaxpr, closed.consts)
    jaxpr = opened(closed)
    key = jaxpr_key(jaxpr)
    if key is None:
        jaxpr = refusing_hidden_effects(jaxpr)
        keeping = Keeping(jaxpr, policy)
        direct = _as_one_operation(jaxpr, keeping, prevent_cse)
        return (direct or _checkpointed(jaxpr, keeping, prevent_cse))(*closed.consts)
    # Equal layers share one program, which JAX then differentiates and compiles only once.
    keyed = _Keyed((key, jaxpr.debug_info.func_src_info, uses_remat3()), jaxpr)
    return _cached(keyed, policy, prevent_cse)(*closed.consts)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _cached(keyed: _Keyed, policy: Policy, prevent_cse: bool) -> Flat:
    jaxpr, keeping = keyed.jaxpr, Keeping(keyed.jaxpr, policy)
    if direct := _as_one_operation(jaxpr, keeping, prevent_cse):
        return direct
    avals = [var.aval for var in jaxpr.invars]
    closed = trace_flat(_checkpointed(jaxpr, keeping, prevent_cse), avals, "checkpoint")
    return functools.partial(eval_jaxpr, closed.jaxpr, closed.consts)


def _as_one_operation(jaxpr: Jaxpr, keeping: Keeping, prevent_cse: bool) -> Flat | None:
    """A shortcut for when `_checkpointed` would trace the program again only to wrap it."""
    if keeping.tags or any(has_effects_in_gradient(e) or _holds_heavy_scan(e) for e in jaxpr.eqns):
        return None
    params = _remat_params(keeping.for_jax, prevent_cse, uses_remat3())
    if params is None:
        return None
    return functools.partial(primitives.remat_p.bind, **{**params, "jaxpr": jaxpr})


@functools.lru_cache(maxsize=256)
def _remat_params(policy: Any, prevent_cse: bool, remat3: bool) -> dict[str, Any] | None:
    """The parameters of the operation that `remat` makes, if it makes only that one."""
    probe = remat(lambda x: [-x], policy=policy, prevent_cse=prevent_cse)
    eqns = trace_flat(probe, [0.0], "probe").jaxpr.eqns
    return eqns[0].params if [e.primitive for e in eqns] == [primitives.remat_p] else None


def _checkpointed(jaxpr: Jaxpr, keeping: Keeping, prevent_cse: bool) -> Flat:
    """The program as a function, with its effects outside the checkpoints."""
    steps = []
    for part, pure in _cut(jaxpr):
        if pure:
            run = _recomputable(part, keeping, outermost=True)
            steps.append((part, remat(run, policy=keeping.for_jax, prevent_cse=prevent_cse)))
        else:
            within = functools.partial(_checkpointed, keeping=keeping, prevent_cse=prevent_cse)
            eqns = [rewritten(eqn, within) for eqn in part.eqns]
            steps.append((part, as_function(part_of(part, part.invars, part.outvars, eqns))))
    return chained(jaxpr, steps)


def _cut(jaxpr: Jaxpr) -> list[tuple[Jaxpr, bool]]:
    """Splits a program into as few alternating pure and effectful parts as its data flow allows."""
    effectful = [has_effects_in_gradient(eqn) for eqn in jaxpr.eqns]
    if not any(effectful):
        return [(jaxpr, True)]
    # Pure parts have even numbers. Effects keep their order.
    made_in: dict[Any, int] = {}
    parts, last_effect = collections.defaultdict(list), 1
    for eqn, effect in zip(jaxpr.eqns, effectful, strict=True):
        number = max((made_in.get(var, 0) for var in operands(eqn)), default=0)
        if effect:
            number = last_effect = max(number | 1, last_effect)
        else:
            number += number % 2
        parts[number].append(eqn)
        made_in.update(dict.fromkeys(eqn.outvars, number))
    numbers = sorted(parts)
    pieces = split(jaxpr, [parts[number] for number in numbers])
    return [(piece, number % 2 == 0) for piece, number in zip(pieces, numbers, strict=True)]


def _recomputable(jaxpr: Jaxpr, keeping: Keeping, *, outermost: bool = False) -> Flat:
    """A pure program as a function, with its scans' bodies checkpointed and kept values tagged."""
    eqns = []
    for eqn in jaxpr.eqns:
        if _is_heavy_scan(eqn):
            # XLA merges nothing across the steps of a loop.
            eqn = rewritten(eqn, lambda body: _checkpointed(body, keeping, False))
        elif keeping.tags or _holds_heavy_scan(eqn):
            eqn = rewritten(eqn, lambda body: _recomputable(body, keeping))
        eqns.append(eqn)
    return keeping.tagged(part_of(jaxpr, jaxpr.invars, jaxpr.outvars, eqns), outermost=outermost)


def _is_heavy_scan(eqn: JaxprEqn) -> bool:
    """Whether a step's intermediates outweigh its results, which a checkpoint per step stores."""
    if eqn.primitive.name != "scan" or eqn.params["length"] < 2:
        return False
    (body,) = inner_jaxprs(eqn)
    if any(contains(inner, is_checkpoint) for inner in body.eqns):
        return False
    results = {var for var in body.outvars if isinstance(var, Var)}
    return _bytes_made(body) >= 2 * sum(nbytes(var.aval) for var in results)


def _holds_heavy_scan(eqn: JaxprEqn) -> bool:
    bodies = inner_jaxprs(eqn) if eqn.primitive.name in BODIES else []
    return _is_heavy_scan(eqn) or any(_holds_heavy_scan(e) for body in bodies for e in body.eqns)


def _bytes_made(jaxpr: Jaxpr) -> int:
    return sum(
        max([sum(nbytes(var.aval) for var in eqn.outvars), *map(_bytes_made, inner_jaxprs(eqn))])
        for eqn in jaxpr.eqns
    )
