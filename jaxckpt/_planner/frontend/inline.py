"""From jaxpr equations to nodes.

Calls are inlined and repeated work is merged, as XLA would do. That also undoes the user's own
checkpoints, which leaves the planner free to place better ones.
"""

import dataclasses
import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._base.sources import is_users_barrier, source_line
from jaxckpt._planner.frontend import equinox
from jaxckpt._planner.frontend.expansions import expansion
from jaxckpt._planner.frontend.indexing import batched_form, selected_form
from jaxckpt._planner.frontend.maxima import blocked_form
from jaxckpt._planner.frontend.offsets import shifted_form
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import (
    Body,
    Graph,
    Node,
    Value,
)

_CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call", "eval_jaxpr"), "call_jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_IDENTITIES = ("copy", "name", "optimization_barrier", "stop_gradient")


@dataclasses.dataclass
class Scope:
    """The nodes of the step, or of one loop body, so far."""

    nodes: list[int] = dataclasses.field(default_factory=list)
    known: dict[Hashable, tuple[int, ...]] = dataclasses.field(default_factory=dict)


class Inliner:
    """Numbers the values and nodes of a graph.

    Unless it `opens` control flow, it looks inside only the scans that have a transpose.

    Attributes:
        avals: The JAX type of each value.
    """

    def __init__(self, *, opens: bool = True) -> None:
        self._opens_control_flow = opens
        self.avals: list[Any] = []
        self._producers: dict[int, Node] = {}
        self._scalars: dict[Hashable, int] = {}
        self._literals: dict[int, Any] = {}
        self._invariants: Scope | None = None
        self._cases: dict[tuple[int, int], tuple[int, ...]] = {}
        self._graph = Graph(
            [], [], Body((), (), (), ()), (), 0, self.avals, self._literals, locate=_locate
        )

    def _value(self, aval: Any, *, zero: bool = False) -> int:
        dtype = getattr(aval, "dtype", None)
        spec = getattr(getattr(aval, "sharding", None), "spec", ())
        sharded = tuple(d for d, names in enumerate(spec) if names)
        itemsize = dtype.itemsize if dtype is not None and isinstance(aval, ShapedArray) else 0
        shape = tuple(getattr(aval, "shape", ()))
        self._graph.values.append(Value(shape, str(dtype), itemsize, zero, sharded))
        self.avals.append(aval)
        return len(self.avals) - 1

    def _constant(self, contents: Any, aval: Any) -> int:
        scalar = not aval.shape and not isinstance(contents, jax.Array)
        key = (aval, np.asarray(contents).tobytes()) if scalar else id(contents)
        if key not in self._scalars:
            self._scalars[key] = self._value(aval, zero=scalar and bool(contents == 0))
            self._literals[self._scalars[key]] = contents
        return self._scalars[key]

    def _read(self, env: dict[Any, int], atom: Any) -> int:
        if isinstance(atom, Literal):
            return self._constant(atom.val, atom.aval)
        if atom not in env:
            # Inputs are numbered as they are first read, so their order does not matter.
            env[atom] = self._value(atom.aval)
        return env[atom]

    def _run(
        self, scope: Scope, eqns: Sequence[JaxprEqn], env: dict[Any, int], origin: Any = None
    ) -> None:
        for eqn in eqns:
            ins = [self._read(env, atom) for atom in eqn.invars]
            outs = self._equation(scope, eqn, ins, origin)
            env.update(zip(eqn.outvars, outs, strict=True))

    def _call(self, scope: Scope, callee: Any, ins: Sequence[int], origin: Any) -> list[int]:
        jaxpr = getattr(callee, "jaxpr", callee)
        env = dict(zip(jaxpr.invars, ins, strict=True))
        for var, const in zip(jaxpr.constvars, getattr(callee, "consts", ()), strict=True):
            env[var] = self._constant(const, var.aval)
        self._run(scope, jaxpr.eqns, env, origin)
        return [self._read(env, atom) for atom in jaxpr.outvars]

    def _equation(self, scope: Scope, eqn: JaxprEqn, ins: list[int], origin: Any) -> Sequence[int]:
        name, params = eqn.primitive.name, eqn.params
        where = (eqn.source_info, origin)
        if name == "optimization_barrier" and is_users_barrier(eqn.source_info):
            # It keeps XLA from simplifying across it. One for each operand does so too, and slices.
            barrier = Node(name, (), (), eqn=eqn, origin=where)
            each = (dataclasses.replace(barrier, ins=(v,)) for v in ins)
            return [self._add(scope, node, [self.avals[node.ins[0]]])[0] for node in each]
        if name in _IDENTITIES:
            return ins
        if name == "attach_rule":
            # It marks the outputs of a `jaxckpt.custom_vjp`, whose rule has been applied by now.
            return ins[: params["count"]]
        if name == "linear_rule":
            pushed = jax.make_jaxpr(lambda *xs: eqn.primitive.impl(*xs, **params))
            with eqn.ctx.manager:
                return self._call(scope, pushed(*(self.avals[v] for v in ins)), ins, where)
        if name in _CALLS and not _constrains(eqn):
            return self._call(scope, params[_CALLS[name]], ins, where)
        if name == "cond" and ins[0] in self._literals and params.get("branches_platforms") is None:
            branch = np.clip(int(self._literals[ins[0]]), 0, len(params["branches"]) - 1)
            return self._call(scope, params["branches"][branch], ins[1:], where)
        if params.get("branches_platforms") == (("mosaic",), None):
            # As in `jnp.diagonal`. The first branch is only ever taken inside a Pallas kernel.
            return self._call(scope, params["branches"][1], ins[1:], where)
        if name == "cond" and self._opens_control_flow and _is_cheap_cond(eqn):
            return self._selected(scope, eqn, ins, where)
        if self._opens_control_flow and (assertion := equinox.assertion(eqn)):
            return self._asserted(scope, eqn, assertion, ins, where)
        if name == "custom_linear_solve" and self._opens_control_flow:
            # Its other programs serve only to differentiate it.
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            operands = [*ins[start : start + counts.solve], *ins[sum(counts) :]]
            return self._call(scope, params["jaxprs"].solve, operands, where)
        if (
            name == "convert_element_type"
            and ins[0] in self._literals
            and self.avals[ins[0]].dtype == bool
            and not self.avals[ins[0]].shape
        ):
            aval: Any = eqn.outvars[0].aval
            return [self._constant(np.asarray(self._literals[ins[0]], aval.dtype), aval)]
        rewritten = batched_form(eqn, ins, self._producers, self._graph.values)
        if not rewritten:
            known = self._producers, self._graph.values
            rewritten = (
                selected_form(eqn, ins, self._graph.values)
                or shifted_form(eqn, ins, *known, self._literals)
                or blocked_form(eqn, ins, *known)
            )
        if self._opens_control_flow and (defined := equinox.definition(eqn)):
            rewritten = defined, ins
        function, operands = rewritten or (expansion(eqn), ins)
        if function:
            with eqn.ctx.manager:
                expanded = jax.make_jaxpr(function)(*(self.avals[v] for v in operands))
            return self._call(scope, expanded, operands, where)
        if (
            name == "transpose"
            and (producer := self._producers.get(ins[0]))
            and producer.op == name
        ):
            combined = [producer.params["permutation"][d] for d in params["permutation"]]
            if combined == sorted(combined):
                return producer.ins
        if name == "concatenate":
            # A growing stack of features is then a view of its pieces, not of a chain of copies.
            ins = [piece for v in ins for piece in self._pieces(v, params["dimension"])]
        node = Node(
            name,
            tuple(ins),
            (),
            params,
            settings_of(params),
            equation_flops(eqn),
            has_effects(eqn),
            None,
            eqn,
            where,
        )
        return self._add(scope, node, [var.aval for var in eqn.outvars])

    def _selected(self, scope: Scope, eqn: JaxprEqn, ins: list[int], origin: Any) -> list[int]:
        """A `cond` as all its branches and a choice among their results, which XLA can fuse."""
        index, results = ins[0], []
        for i, branch in enumerate(eqn.params["branches"]):
            # A residual of this branch needs no choice first.
            operands = [cases[i] if (cases := self._cases.get((index, v))) else v for v in ins[1:]]
            results.append(self._call(scope, branch, operands, origin))
        outs = []
        for cases in zip(*results, strict=True):
            with eqn.ctx.manager:
                choice = jax.make_jaxpr(jax.lax.select_n)(*(self.avals[v] for v in (index, *cases)))
            alike = len(set(cases)) == 1
            outs += cases[:1] if alike else self._call(scope, choice, (index, *cases), origin)
            self._cases[index, outs[-1]] = cases
        return outs

    def _asserted(
        self, scope: Scope, eqn: JaxprEqn, assertion: Any, ins: list[int], origin: Any
    ) -> list[int]:
        """A `cond` that raises an error, as a node with no effect that its results wait for."""
        with eqn.ctx.manager:
            closed = jax.make_jaxpr(assertion)(*(self.avals[v] for v in ins))
            env = dict(zip(closed.jaxpr.invars, ins, strict=True))
            *leading, test = closed.jaxpr.eqns
            self._run(scope, leading, env, origin)
            operands = tuple(self._read(env, atom) for atom in test.invars)
            node = Node("assertion", operands, (), test.params, eqn=test, origin=origin)
            failed = self._add(scope, node, closed.out_avals)
            outs = []
            for v in self._call(scope, eqn.params["branches"][0], ins[1:], origin):
                waiting = jax.make_jaxpr(equinox.unless)(*closed.out_avals, self.avals[v])
                outs += self._call(scope, waiting, (*failed, v), origin)
        return outs

    def _pieces(self, v: int, axis: int) -> Sequence[int]:
        producer = self._producers.get(v)
        joined = producer and producer.op == "concatenate" and producer.params["dimension"] == axis
        return producer.ins if producer and joined else (v,)

    def _add(self, scope: Scope, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        if node.op == "iota" and self._invariants and avals[0].size in avals[0].shape:
            # Positions can be sliced only from outside a loop. Each dropout mask is made from them.
            scope = self._invariants
        plain = ops.rule(node.op).mergeable
        mergeable = not node.effectful and (plain or node.op.startswith("random_"))
        # Code reads alike whatever it does, so a kernel's parameters are compared as objects.
        code = tuple(node.params.values()) if ops.rule(node.op).opaque else ()
        key = (
            (node.op, node.ins, node.settings, tuple(avals), node.eqn.ctx, code)
            if mergeable
            else object()
        )
        if key not in scope.known:
            copies = node.op in ops.VIEWS or node.op in ("convert_element_type", "pvary")
            zero = copies and self._graph.values[node.ins[0]].zero
            scope.known[key] = outs = tuple(self._value(aval, zero=zero) for aval in avals)
            scope.nodes.append(len(self._graph.nodes))
            self._graph.nodes.append(dataclasses.replace(node, outs=outs))
            self._producers.update(dict.fromkeys(outs, self._graph.nodes[-1]))
        return scope.known[key]


def _locate(node: Node) -> str:
    return str(source_line(node.origin) or "an unknown line")


def callee(eqn: JaxprEqn) -> Any:
    """The program that an equation calls, if it can be inlined; else None."""
    key = _CALLS.get(eqn.primitive.name)
    return eqn.params[key] if key and not _constrains(eqn) else None


def _is_cheap_cond(eqn: JaxprEqn) -> bool:
    """Whether a `cond` only picks among formulas that cost about as much as copying its results."""
    cheap = {*ops.FUSIBLE, *ops.REDUCTIONS, *_CALLS, *_IDENTITIES, "cond"}

    def is_dear(inner: JaxprEqn) -> bool:
        avals: list[Any] = [var.aval for var in inner.outvars]
        return (
            inner.primitive.name not in cheap
            or inner.params.get("branches_platforms") is not None
            or not all(isinstance(a, ShapedArray) and a.dtype != jax.dtypes.float0 for a in avals)
        )

    return not contains(eqn, is_dear)


def _constrains(eqn: JaxprEqn) -> bool:
    """Whether a jit sets shardings or layouts, which inlining would lose."""
    keys = ("in_shardings", "out_shardings", "in_layouts", "out_layouts")
    given = (x for key in keys for x in eqn.params.get(key, ()))
    return any(x is not None and type(x).__name__ != "UnspecifiedValue" for x in given)


def settings_of(params: Any) -> str:
    """The parameters that are not programs or functions, without addresses or a mesh's devices."""
    simple = {
        key: value
        for key, value in sorted(params.items())
        if not isinstance(getattr(value, "jaxpr", value), Jaxpr)
        and key not in ("branches", "callback")
    }
    return re.sub(r"0x[0-9a-f]{6,}|np\.int64|, device_kind=[^)]*", "", repr(simple))
