"""Applying a policy to one program.

JAX shows a policy each operation alone, without its result's size, its later names or its readers.
Where those matter, the values to keep are chosen here and tagged, and JAX keeps what has a tag.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.ad_checkpoint import Offloadable, checkpoint_name
from jax.core import eval_jaxpr
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Var, primitives

from jaxckpt._base.private.equations import inner_jaxprs, name_given_by
from jaxckpt._base.sizes import nbytes
from jaxckpt._checkpoint.jaxprs import BODIES, Flat, as_function, chained, operands, part_of
from jaxckpt._checkpoint.policy import Fate, Policy, Value, dots, dots_no_batch, nothing
from jaxckpt._checkpoint.ties import unsafe_to_keep

_TAG = "jaxckpt:"


class Keeping:
    """What a policy keeps of a program, and of the programs that it calls.

    Attributes:
        tags: Whether the kept values are tagged. Otherwise JAX asks the policy itself.
        for_jax: The policy to give `jax.checkpoint`.
    """

    def __init__(self, jaxpr: Jaxpr, policy: Policy) -> None:
        self._policy = policy
        self.tags = not all(term._by_operation for term in policy._terms())
        self.for_jax: Callable[..., Any] | None = None if policy == nothing else policy
        self._unsafe: frozenset[Var] = frozenset()
        # These keep only sums, which tie with nothing.
        if policy in (nothing, dots, dots_no_batch):
            return
        self.tags = self.tags or bool(unsafe_to_keep(jaxpr, self._keeps))
        if not self.tags:
            return
        # Naming a value makes a new variable. All the names belong to the operation that made it.
        self._origin: dict[Any, Any] = {}
        self._names: dict[Any, list[str]] = collections.defaultdict(list)
        self._named_in_calls: dict[Any, list[str]] = collections.defaultdict(list)
        self._out_of_reach: dict[Var, str] = {}
        self._read_names(jaxpr, True)
        self._unsafe = unsafe_to_keep(jaxpr, self._keeps)
        judged = {name for names in self._names.values() for name in names}
        judged -= set(self._out_of_reach.values())
        judged |= {name for var, name in self._out_of_reach.items() if var in self._unsafe}
        self.for_jax = _KeepTagged(policy, frozenset(judged))

    def _read_names(self, jaxpr: Jaxpr, reached: bool) -> None:
        for eqn in jaxpr.eqns:
            if (given := name_given_by(eqn)) is not None and isinstance(eqn.invars[0], Var):
                var = eqn.outvars[0]
                if not reached:
                    self._out_of_reach[var] = given
                elif var not in self._origin:
                    self._origin[var] = self._origin.get(eqn.invars[0], eqn.invars[0])
                    self._names[self._origin[var]].append(given)
            for inner in inner_jaxprs(eqn):
                self._read_names(inner, reached and eqn.primitive.name in BODIES)
                if eqn.primitive.name == "jit":
                    for var, x in zip(inner.invars, eqn.invars, strict=True):
                        if isinstance(x, Var):
                            self._named_in_calls[self._origin.get(x, x)] += self._all_names(var)

    def _all_names(self, var: Var) -> list[str]:
        origin = self._origin.get(var, var)
        return [*self._names.get(origin, ()), *self._named_in_calls.get(origin, ())]

    def _keeps(self, eqn: JaxprEqn, var: Var, around: Sequence[JaxprEqn]) -> bool:
        if self.tags and all(call.primitive.name in BODIES for call in around):
            return bool(self._fate(eqn, var))
        if (given := name_given_by(eqn)) is not None:
            return bool(self._policy(primitives.name_p, var.aval, name=given))
        if self.tags or inner_jaxprs(eqn):
            return False
        return bool(self._policy(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params))

    def _fate(self, eqn: JaxprEqn, var: Var) -> Fate:
        if isinstance(var, DropVar) or not nbytes(var.aval) or var in self._unsafe:
            return False
        given = self._names.get(self._origin.get(var, var), [])
        if eqn.primitive.name in BODIES and not given:
            return False  # It was judged inside, by the operation that made it.
        primitive, params = eqn.primitive, eqn.params
        if var in self._origin:
            primitive, params = primitives.name_p, {"name": name_given_by(eqn)}
        avals = [x.aval for x in eqn.invars]
        return self._policy._fate(Value(primitive, avals, params, given, lambda: nbytes(var.aval)))

    def _fate_of_input(self, var: Var) -> Fate:
        """An input is on the device anyway. One offloaded by name is tagged for every reader."""
        fates = (self._policy(primitives.name_p, var.aval, name=n) for n in self._all_names(var))
        return next((fate for fate in fates if isinstance(fate, Offloadable)), False)

    def tagged(self, jaxpr: Jaxpr, *, outermost: bool) -> Flat:
        """A part of the program as a function. It is `outermost` if it is a whole checkpoint."""
        if not self.tags:
            return as_function(jaxpr)

        inputs = {var: outermost and self._fate_of_input(var) for var in jaxpr.invars}

        def step(eqn: JaxprEqn) -> tuple[Jaxpr, Flat]:
            part = part_of(jaxpr, operands(eqn), eqn.outvars, [eqn])
            # An input that is offloaded already needs no second copy under its name.
            fates = [
                not inputs.get(self._origin.get(var, var)) and self._fate(eqn, var)
                for var in eqn.outvars
            ]
            return part, lambda *args: [*map(_tag, eval_jaxpr(part, (), *args), fates)]

        run = chained(jaxpr, [step(eqn) for eqn in jaxpr.eqns])
        return lambda *args: run(*map(_tag, args, inputs.values()))


def _tag(value: Any, fate: Fate) -> Any:
    if isinstance(fate, Offloadable):
        return checkpoint_name(value, f"{_TAG}{fate.src}:{fate.dst}")
    return checkpoint_name(value, f"{_TAG}kept") if fate else value


@dataclasses.dataclass(frozen=True)
class _KeepTagged:
    """Keeps what has a tag, and asks `policy` about the names that tagging has not `judged`.

    Those are in a `shard_map`, say, or in the forward rule of a `jax.custom_vjp`.
    """

    policy: Policy
    judged: frozenset[str]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> Fate:
        if primitive.name != "name" or params["name"] in self.judged:
            return False
        if not params["name"].startswith(_TAG):
            return self.policy(primitive, *operands, **params)
        route = params["name"].split(":")[1:]
        return Offloadable(*route) if len(route) == 2 else True
