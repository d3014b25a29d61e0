"""From jaxpr equations to nodes.

Calls are inlined (see `rewrites.py`) and repeated work is merged, as XLA would do. That also undoes
the user's own checkpoints, which leaves the planner free to place better ones.
"""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import has_effects
from jaxckpt._base.sources import source_line
from jaxckpt._planner.frontend.equation import Equation, Rewrite
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._planner.frontend.rewrites import REWRITES
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Body, Graph, Node, Value


@dataclasses.dataclass
class Scope:
    """The nodes of the step, or of one loop body, so far."""

    nodes: list[int] = dataclasses.field(default_factory=list)
    known: dict[Hashable, tuple[int, ...]] = dataclasses.field(default_factory=dict)


class Inliner:
    """Numbers the values and nodes of a graph.

    Unless it `opens` control flow, it looks inside only the scans that have a transpose. It tries
    the `rewrites` of each equation's op, in order.

    Attributes:
        graph: The graph so far.
        avals: The JAX type of each value.
        producers: The node that writes each value.
    """

    def __init__(
        self, *, opens: bool = True, rewrites: Mapping[str, Sequence[Rewrite]] = REWRITES
    ) -> None:
        self.opens, self._rewrites = opens, rewrites
        self.avals: list[Any] = []
        self.producers: dict[int, Node] = {}
        self._scalars: dict[Hashable, int] = {}
        self._literals: dict[int, Any] = {}
        self._invariants: Scope | None = None
        self._cases: dict[tuple[int, int], tuple[int, ...]] = {}
        self.graph = Graph(
            [], [], Body((), (), (), ()), (), 0, self.avals, self._literals, locate=_locate
        )

    def value(self, aval: Any, *, zero: bool = False) -> int:
        """A new value of a type."""
        self.graph.values.append(value_of(aval, zero=zero))
        self.avals.append(aval)
        return len(self.avals) - 1

    def _constant(self, contents: Any, aval: Any) -> int:
        scalar = not aval.shape and not isinstance(contents, jax.Array)
        key = (aval, np.asarray(contents).tobytes()) if scalar else id(contents)
        if key not in self._scalars:
            zero = scalar and (aval.dtype == jax.dtypes.float0 or bool(contents == 0))
            self._scalars[key] = self.value(aval, zero=zero)
            self._literals[self._scalars[key]] = contents
        return self._scalars[key]

    def read(self, env: dict[Any, int], atom: Any) -> int:
        """The value of a jaxpr's variable or literal."""
        if isinstance(atom, Literal):
            return self._constant(atom.val, atom.aval)
        if atom not in env:
            # Inputs are numbered as they are first read, so their order does not matter.
            env[atom] = self.value(atom.aval)
        return env[atom]

    def run(
        self, scope: Scope, eqns: Sequence[JaxprEqn], env: dict[Any, int], origin: Any = None
    ) -> None:
        """Adds the nodes of some equations, and puts their results in `env`."""
        for eqn in eqns:
            ins = [self.read(env, atom) for atom in eqn.invars]
            outs = self._equation(scope, eqn, ins, origin)
            env.update(zip(eqn.outvars, outs, strict=True))

    def call(self, scope: Scope, callee: Any, ins: Sequence[int], origin: Any) -> list[int]:
        """Adds the nodes of a jaxpr, and returns its results."""
        jaxpr = getattr(callee, "jaxpr", callee)
        env = dict(zip(jaxpr.invars, ins, strict=True))
        for var, const in zip(jaxpr.constvars, getattr(callee, "consts", ()), strict=True):
            env[var] = self._constant(const, var.aval)
        self.run(scope, jaxpr.eqns, env, origin)
        return [self.read(env, atom) for atom in jaxpr.outvars]

    def _equation(self, scope: Scope, eqn: JaxprEqn, ins: list[int], origin: Any) -> Sequence[int]:
        """Adds the first of an equation's rewrites that applies, or else the equation itself."""
        op, where = op_of(eqn), (eqn.source_info, origin)

        def keep(operands: Sequence[int]) -> tuple[int, ...]:
            node = Node(
                op,
                tuple(operands),
                (),
                eqn.params,
                settings_of(eqn.params),
                equation_flops(eqn),
                has_effects(eqn),
                eqn=eqn,
                origin=where,
            )
            return self.add(scope, node, [var.aval for var in eqn.outvars])

        if op not in self._rewrites:
            return keep(ins)
        at = Equation(
            eqn,
            op,
            ins,
            where,
            opens=self.opens,
            values=self.graph.values,
            avals=self.avals,
            producers=self.producers,
            literals=self._literals,
            cases=self._cases,
            call=lambda called, operands: self.call(scope, called, operands, where),
            add=lambda node, avals: self.add(scope, node, avals),
            constant=self._constant,
            keep=keep,
        )
        for rewrite in self._rewrites[op]:
            if (outs := rewrite(at)) is not None:
                return outs
        return keep(ins)

    def _key(self, node: Node, avals: Sequence[Any]) -> Hashable | None:
        """What is equal for nodes that give the same results, or None if that can't be told."""
        rule = ops.rule(node.op)
        if node.effectful or not (rule.mergeable or node.op.startswith("random_")):
            return None
        # Code reads alike whatever it does, so a kernel's parameters are compared as objects.
        code = tuple(node.params.values()) if rule.opaque else ()
        return node.op, node.ins, node.settings, tuple(avals), node.eqn.ctx, code

    def add(self, scope: Scope, node: Node, avals: Sequence[Any]) -> tuple[int, ...]:
        """The results of a node, which is added unless they exist already."""
        if node.op == "iota" and self._invariants and avals[0].size in avals[0].shape:
            # Positions can be sliced only from outside a loop. Each dropout mask is made from them.
            scope = self._invariants
        key = self._key(node, avals) or object()
        if key not in scope.known:
            copies = node.op in ops.VIEWS or node.op in ("convert_element_type", "pvary")
            zero = copies and self.graph.values[node.ins[0]].zero
            scope.known[key] = outs = tuple(self.value(aval, zero=zero) for aval in avals)
            scope.nodes.append(len(self.graph.nodes))
            self.graph.nodes.append(dataclasses.replace(node, outs=outs))
            self.producers.update(dict.fromkeys(outs, self.graph.nodes[-1]))
        return scope.known[key]


def value_of(aval: Any, *, zero: bool = False) -> Value:
    """What a graph knows of a JAX type. What is no array, such as a ref, takes no bytes."""
    dtype = getattr(aval, "dtype", None)
    spec = getattr(getattr(aval, "sharding", None), "spec", ())
    sharded = tuple(d for d, names in enumerate(spec) if names)
    itemsize = dtype.itemsize if dtype is not None and isinstance(aval, ShapedArray) else 0
    return Value(tuple(getattr(aval, "shape", ())), str(dtype), itemsize, zero, sharded)


def _locate(node: Node) -> str:
    return str(source_line(node.origin) or "an unknown line")


def callee(eqn: JaxprEqn) -> Any:
    """The program that an equation calls, if it can be inlined; else None."""
    key = ops.rule(op_of(eqn)).calls
    return eqn.params[key] if key else None


def settings_of(params: Any) -> str:
    """The parameters that are not programs or functions, without addresses or a mesh's devices."""
    simple = {
        key: value
        for key, value in sorted(params.items())
        if not isinstance(getattr(value, "jaxpr", value), Jaxpr)
        and key not in ("branches", "callback")
    }
    return re.sub(r"0x[0-9a-f]{6,}|np\.int64|, device_kind=[^)]*", "", repr(simple))
