"""From the jaxpr of a gradient step to a graph, with control flow and its transpose as one loop.

Each body, from the step inwards, goes through the same passes:

1. Its equations are added. Calls are inlined, and what a checkpoint repeats is merged into its
   first run, control flow included (`builder.py`, `repeats.py`).
2. The caller's `rewrite` runs, which fuses attention.
3. Dead nodes are dropped, and control flow is paired with its transposes (`transposes.py`).
4. Control flow is opened, which makes the bodies inside it (`control.py`).

The step then gets its other forms (`stacks.py`, `invariants.py`, `time_blocks.py`).
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr

from jaxckpt._planner.frontend import invariants, joins, pairs, stacks, transposes
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.control import Opening
from jaxckpt._planner.frontend.inline import Scope
from jaxckpt._planner.frontend.repeats import merge_repeat
from jaxckpt._planner.frontend.rewriting import Halves
from jaxckpt._planner.frontend.scopes import BodyScope, Place
from jaxckpt._planner.frontend.time_blocks import in_time_blocks
from jaxckpt._planner.frontend.unopened import KINDS
from jaxckpt._planner.ir import ops
from jaxckpt._planner.ir.graph import Body, Form, Graph, Node

# Changes the nodes of a scope, given how many are forward and its results, whose numbers it keeps.
# It returns how many are forward now.
BodyRewrite = Callable[[Builder, Scope, int, list[int]], int]
# The forms of `stacks.py` and of `invariants.py`.
_REPLAYED, _SELF_CONTAINED = "replayed scans", "self-contained steps"


def flatten(
    builder: Builder, step: Jaxpr, outputs: int, rewrite: BodyRewrite | None = None
) -> None:
    """Builds the graph of a jaxpr from (*inputs, cotangent) to (*outputs, *gradients).

    Args:
        builder: A new builder, whose `graph` it becomes.
        step: The jaxpr.
        outputs: How many of its results are not gradients.
        rewrite: What is done to each body before the loops in it are opened.
    """
    builder.merge = merge_repeat
    env: dict[Any, int] = {}
    bodies = _Bodies(builder, rewrite)
    body = bodies.step(step, outputs, env)
    *inputs, cotangent = given = [builder.read(env, var) for var in step.invars]
    external, forms = _external(builder, body), []
    for name, gain in sorted(bodies.gains.items()):
        if gain:
            env = dict(zip(step.invars, given, strict=True))
            other = _Bodies(builder, rewrite, name).step(step, outputs, env)
            external |= _external(builder, other)
            forms.append(Form(name, _as_results(builder, other, body), gain))
    builder.finish(step=body, inputs=tuple(inputs), cotangent=cotangent, external=external)
    if builder.opens:
        for form in [Form("", body, 0), *forms]:
            forms += in_time_blocks(builder, form)
    builder.finish(forms=tuple(forms))


def graph_of(step: Jaxpr, outputs: int) -> Graph:
    """The graph that `flatten` builds."""
    flatten(builder := Builder(), step, outputs)
    return builder.graph


@dataclasses.dataclass
class _Bodies:
    """Makes the bodies of one form of a step.

    Attributes:
        form: Its name, or nothing for the step itself.
        gains: For each other form, the most bytes that it would gain in one place.
    """

    builder: Builder
    rewrite: BodyRewrite | None
    form: str = ""
    gains: dict[str, int] = dataclasses.field(default_factory=dict)

    def step(self, step: Jaxpr, outputs: int, env: dict[Any, int]) -> Body:
        builder, scope, cotangent = self.builder, BodyScope(), step.invars[-1]
        readers = (i for i, eqn in enumerate(step.eqns) if any(v is cotangent for v in eqn.invars))
        boundary = next(readers, len(step.eqns))
        builder.run(scope, step.eqns[:boundary], env)
        scope.turn()
        scope.late.add(builder.read(env, cotangent))
        builder.run(scope, step.eqns[boundary:], env)
        results = [builder.read(env, var) for var in step.outvars]
        builder.positions = {env[var]: i for i, var in enumerate(step.invars) if var in env}
        self._rewrite(scope, results)
        halves = joins.interleaved(builder, Halves(scope.nodes, scope.boundary, results))
        halves = pairs.untangled(builder, halves)
        scope.nodes, scope.settled, results = halves
        return self._opened(scope, results[:outputs], results[outputs:])

    def _body(self, scope: BodyScope, outputs: Sequence[int], gradients: Sequence[int]) -> Body:
        self._rewrite(scope, [*outputs, *gradients])
        return self._opened(scope, outputs, gradients)

    def _rewrite(self, scope: BodyScope, results: list[int]) -> None:
        if self.rewrite:
            count = len(scope.nodes)
            scope.settled = self.rewrite(self.builder, scope, scope.boundary, results)
            if len(scope.nodes) != count:
                self.builder.changes += 1

    def _opened(self, scope: BodyScope, outputs: Sequence[int], gradients: Sequence[int]) -> Body:
        """A scope's live nodes, with its control flow opened."""
        builder, results, hoisted = self.builder, (*outputs, *gradients), Scope()
        if builder.hoists or not builder.opens:
            self._open_all(scope, results)
        else:
            with builder.hoisting(hoisted):
                self._open_all(scope, results)
        forward = {*hoisted.nodes, *scope.nodes[: scope.boundary]}
        live = builder.graph.needed((*hoisted.nodes, *scope.nodes), results)
        return Body(
            tuple(n for n in live if n in forward),
            tuple(n for n in live if n not in forward),
            tuple(outputs),
            tuple(gradients),
        )

    def _open_all(self, scope: BodyScope, results: Sequence[int]) -> None:
        builder, nodes = self.builder, self.builder.graph.nodes
        live = builder.graph.needed(scope.nodes, results)
        if not any(nodes[n].op in KINDS for n in live):
            return
        if self.form == _SELF_CONTAINED:
            invariants.move_inside(builder, scope, results)
            live = builder.graph.needed(scope.nodes, results)
        else:
            self._note(_SELF_CONTAINED, invariants.largest(builder, scope, results))
        readers = transposes.readers_of(nodes, live, results)
        partners = transposes.pair(builder, scope, live, readers)
        live = builder.graph.needed(scope.nodes, results)
        forward = set(scope.nodes[: scope.boundary])
        if gain := stacks.avoidable(builder, [n for n in live if n in forward], readers, partners):
            self._note(_REPLAYED, gain)
            if self.form == _REPLAYED:
                stacks.recompute(builder, live, results, partners)
                readers = transposes.readers_of(nodes, live, results)
        made, alive = scope.positions(nodes), set(live)
        for index, n in enumerate(scope.nodes):
            if n in alive and self._opens(n, partners):
                place = Place(scope, made, index)
                Opening(builder, self._body, place, readers, n, partners.get(n)).open()

    def _note(self, form: str, gain: int) -> None:
        self.gains[form] = max(self.gains.get(form, 0), gain)

    def _opens(self, n: int, partners: Mapping[int, int]) -> bool:
        node = self.builder.graph.nodes[n]
        if node.op not in KINDS:
            return False
        return n in partners or (self.builder.can_open(node) and node.params.get("length") != 0)


def _as_results(builder: Builder, other: Body, step: Body) -> Body:
    """Another form of the step, which gives its results under the step's own numbers."""
    halves, done = [list(other.forward), list(other.backward)], set[int]()
    for half, ours, theirs in zip(
        halves, (step.outputs, step.gradients), (other.outputs, other.gradients), strict=True
    ):
        for v, u in zip(ours, theirs, strict=True):
            if v in builder.producers and v not in done:
                done.add(v)
                eqn = jax.make_jaxpr(lambda x: x.copy())(builder.avals[v]).eqns[0]
                origin = builder.producers[v].origin
                half.append(builder.append(Node("same", (u,), (v,), eqn=eqn, origin=origin)))
    return Body(tuple(halves[0]), tuple(halves[1]), step.outputs, step.gradients)


def _external(builder: Builder, step: Body) -> frozenset[int]:
    """The results, and the values that turn into them in place."""
    nodes, values = builder.graph.nodes, builder.graph.values
    readers = collections.Counter(v for n in step.backward for v in set(nodes[n].ins))
    made = {v for n in step.backward for v in nodes[n].outs}
    found = list(step.gradients)
    for v in found:
        producer = builder.producers.get(v)
        if producer and (
            producer.op in ops.ELEMENTWISE | ops.VIEWS or producer.op == "scatter-add"
        ):
            size = values[v].elements * values[v].itemsize
            alike = [u for u in producer.ins if values[u].elements * values[u].itemsize == size]
            alike = [u for u in alike if u in made and readers[u] == 1]
            # XLA scatters straight into the other operand of a sum.
            scattered = [u for u in alike if builder.producers[u].op == "scatter-add"]
            found += scattered + [u for u in alike if u not in scattered][:1]
    return frozenset((*step.outputs, *found))
