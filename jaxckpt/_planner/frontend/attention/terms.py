"""A jaxpr in which each value knows its producer, across calls, loops and branches."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxckpt._base.compat import inner_jaxprs, scan_arity, shard_map_like
from jaxckpt._base.jaxprs import has_effects
from jaxckpt._checkpoint.jaxprs import is_checkpoint
from jaxckpt._planner.frontend.inline import callee
from jaxckpt.layers._attention import written_out

_SOFTMAX_RULE = f"_softmax_jvp at {os.path.dirname(jax.__file__)}{os.sep}"


@dataclasses.dataclass(eq=False, slots=True)
class Term:
    """A value. It has a producer, or contents, or a position among the inputs, or none of these."""

    aval: Any
    op: "Op | None" = None
    contents: Any = None
    position: int | None = None
    readers: list["Op"] = dataclasses.field(default_factory=list)


class Block(NamedTuple):
    inputs: Sequence[Term]
    ops: list["Op"]
    outputs: Sequence[Term]


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """An equation. A call shares its terms with its body, as a scan does its constants."""

    eqn: JaxprEqn
    ins: Sequence[Term]
    parent: "Op | None"
    outs: Sequence[Term] = ()
    bodies: Sequence[Block] = ()

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def origin(self) -> Any:
        """As `_base.sources` takes it."""
        return self.eqn.source_info, self.parent and self.parent.origin

    @property
    def is_call(self) -> bool:
        return bool(self.bodies) and self.name not in ("scan", "cond", "shard_map")


class Replacement(NamedTuple):
    """What computes an op's one result instead, and from which terms."""

    function: Callable[..., Any]
    ins: Sequence[Term]


def terms_of(jaxpr: Jaxpr) -> Block:
    """A program whose inputs are the jaxpr's own, and then its consts."""
    variables = (*jaxpr.invars, *jaxpr.constvars)
    inputs = [Term(var.aval, position=i) for i, var in enumerate(variables)]
    return _block(jaxpr, inputs, dict(zip(variables, inputs, strict=True)), None)


def _block(jaxpr: Jaxpr, inputs: Sequence[Term], env: dict[Any, Term], parent: Op | None) -> Block:
    def read(atom: Any) -> Term:
        return Term(atom.aval, contents=atom.val) if isinstance(atom, Literal) else env[atom]

    ops = []
    for eqn in jaxpr.eqns:
        ops.append(op := Op(eqn, list(map(read, eqn.invars)), parent))
        op.bodies = [_body(called, ins, op) for called, ins in _callees(op)]
        if op.is_call:
            op.outs = op.bodies[0].outputs
        else:
            op.outs = [Term(var.aval, op) for var in eqn.outvars]
            for term in op.ins:
                term.readers.append(op)
        env.update(zip(eqn.outvars, op.outs, strict=True))
    return Block(inputs, ops, list(map(read, jaxpr.outvars)))


def _body(called: Any, inputs: Sequence[Term], parent: Op) -> Block:
    jaxpr = getattr(called, "jaxpr", called)
    consts = zip(jaxpr.constvars, getattr(called, "consts", ()), strict=True)
    env = {var: Term(var.aval, contents=const) for var, const in consts}
    return _block(jaxpr, inputs, env | dict(zip(jaxpr.invars, inputs, strict=True)), parent)


def _callees(op: Op) -> list[tuple[Any, Sequence[Term]]]:
    """Each program that an op runs, with its inputs. One with a derivative rule stays closed."""
    eqn, params = op.eqn, op.eqn.params
    if op.name == "scan":
        consts = scan_arity(eqn)[0]
        own = map(Term, params["jaxpr"].in_avals[consts:])
        return [(params["jaxpr"], [*op.ins[:consts], *own])]
    if op.name == "cond" and params.get("branches_platforms") is None:
        return [(branch, op.ins[1:]) for branch in params["branches"]]
    if op.name == "shard_map":
        return [(params["jaxpr"], [Term(var.aval) for var in params["jaxpr"].invars])]
    if op.name == "jit" and (layer := _without_tiles(eqn)):
        return [(layer, op.ins)]
    if (not op.name.startswith("custom_") or _is_softmax(eqn)) and (called := callee(eqn)):
        return [(called, op.ins)]
    # The planner drops the user's checkpoints in any case.
    bodies = inner_jaxprs(eqn) if is_checkpoint(eqn) else []
    ends = 0, len(eqn.invars), len(eqn.outvars)
    alike = (b for b in bodies[:1] if (len(b.constvars), len(b.invars), len(b.outvars)) == ends)
    return [(body, op.ins) for body in alike]


def _without_tiles(eqn: JaxprEqn) -> Any:
    """For a call of `layers.attention`, a program that says what its tiles compute."""
    avals: list[Any] = [var.aval for var in eqn.invars]
    if (function := written_out(eqn.params["name"], avals)) is None:
        return None
    if any(aval.sharding.mesh.explicit_axes for aval in avals):
        return None
    with eqn.ctx.manager:
        traced = jax.make_jaxpr(function)(*avals)
    return traced if traced.out_avals == [var.aval for var in eqn.outvars] else None


def _is_softmax(eqn: JaxprEqn) -> bool:
    """Whether it is JAX's own, whose rule gives the true derivative."""
    rule = eqn.params.get("jvp_jaxpr_fun")
    return bool(rule) and (rule.debug_info.func_src_info or "").startswith(_SOFTMAX_RULE)


def ops_in(block: Block) -> Iterator[Op]:
    """The ops at any depth, each before those of its bodies."""
    for op in block.ops:
        yield op
        for body in op.bodies:
            yield from ops_in(body)


def live_terms(block: Block, replaced: Mapping[Op, Sequence[Term]]) -> set[Term]:
    """The terms that are needed, if some ops read other terms than their own."""
    live = set(block.outputs)

    def visit(ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if op.is_call:
                visit(op.bodies[0].ops)
            elif not live.isdisjoint(op.outs) or has_effects(op.eqn):
                # What a body shares with its caller is needed only if the body needs it.
                shared = {term for body in op.bodies for term in body.inputs}
                live.update(term for term in replaced.get(op, op.ins) if term not in shared)
                if op.name == "scan":
                    live.update(op.ins[scan_arity(op.eqn)[0] :])
                for body in op.bodies:
                    live.update(body.outputs)
                    visit(body.ops)

    visit(block.ops)
    return live


def evaluated(block: Block, replaced: Mapping[Op, Replacement], *inputs: Any) -> list[Any]:
    """Runs a program with some ops replaced. A call with no part in that stays a call."""
    opened: set[Op] = set()
    for op in (*replaced, *(term.op for each in replaced.values() for term in each.ins)):
        while op and (op := op.parent):
            opened.add(op)
    return _Evaluator(replaced, opened).run(block, dict(zip(block.inputs, inputs, strict=True)))


@dataclasses.dataclass(frozen=True)
class _Evaluator:
    replaced: Mapping[Op, Replacement]
    opened: Collection[Op]

    def run(self, block: Block, env: dict[Term, Any]) -> list[Any]:
        for op in block.ops:
            info = op.eqn.source_info
            scope = source_info_util.current_name_stack() + info.name_stack
            with (
                source_info_util.user_context(info.traceback, name_stack=scope),
                op.eqn.ctx.manager,
            ):
                env.update(zip(op.outs, self._results(op, env), strict=True))
        return _read(env, block.outputs)

    def _results(self, op: Op, env: dict[Term, Any]) -> Sequence[Any]:
        primitive, params = op.eqn.primitive, op.eqn.params
        if op in self.replaced:
            function, ins = self.replaced[op]
            return [function(*_read(env, ins))]
        if op not in self.opened:
            outs = primitive.bind(*_read(env, op.ins), **primitive.get_bind_params(params))
            return outs if primitive.multiple_results else [outs]
        if op.is_call:
            return self.run(op.bodies[0], env)
        if op.name == "cond":
            branches = [lambda body=body: self.run(body, dict(env)) for body in op.bodies]
            return lax.switch(_read(env, op.ins[:1])[0], branches)
        if op.name == "shard_map":

            def local(*inputs: Any) -> tuple[Any, ...]:
                (body,) = op.bodies
                return tuple(self.run(body, dict(zip(body.inputs, inputs, strict=True))))

            mapped = shard_map_like(params, local, params["in_specs"], params["out_specs"])
            return mapped(*_read(env, op.ins))
        (consts, carries), (body,) = scan_arity(op.eqn), op.bodies

        def step(carry: Any, xs: Any) -> Any:
            outs = self.run(body, env | dict(zip(body.inputs[consts:], carry + xs, strict=True)))
            return outs[:carries], outs[carries:]

        given = _read(env, op.ins[consts:])
        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        return jax.tree.leaves(lax.scan(step, given[:carries], given[carries:], **options))


def _read(env: Mapping[Term, Any], terms: Sequence[Term]) -> list[Any]:
    return [env[term] if term.contents is None else term.contents for term in terms]
