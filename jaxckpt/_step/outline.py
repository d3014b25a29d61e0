"""A step's outline: the gradient regions that the planner schedules, and the equations between.

A region is a gradient of `jaxckpt.value_and_grad`, or what `regions.py` finds: a stock gradient, or
a forward pass. They are also sought inside control flow that holds a whole gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxckpt._base.costs import flops
from jaxckpt._base.jaxprs import applied, contains, held, held_consts
from jaxckpt._base.private.equations import inner_jaxprs, shard_map_like
from jaxckpt._base.sources import written_at
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.attention.readings import readings_of
from jaxckpt._planner.frontend.inline import callee
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._step import regions
from jaxckpt._step.regions import is_differentiated, is_transposed, variables

# The name of the jit that holds a region starts with this.
PLANNED = "jaxckpt_"
# The parameters that hold the bodies which regions are sought in.
_BODIES = {"while": "body_jaxpr", "cond": "branches"}
_BODIES |= dict.fromkeys(("scan", "shard_map", "jit", "placed_jit"), "jaxpr")

Env = dict[Any, Any]
# From a program's inputs to its outputs and its gradients.
Function = Callable[..., tuple[Sequence[Any], Sequence[Any]]]


class Marks:
    """The gradients with no budget that were met while a step was traced, and their `options`."""

    def __init__(self) -> None:
        self.options: dict[Program, Options] = {}
        self._marked: dict[str, tuple[Program, Any]] = {}

    def __call__(self, program: Program, options: Options) -> Function:
        """The plain gradient, as a call that can be found again."""
        self.options[program] = options
        name = f"{PLANNED}gradient_{len(self._marked)}"
        jitted = _named(plain_step(program.step, program.outputs), name)

        def marked(*inputs: Any) -> Any:
            self._marked[name] = program, jitted.trace(*inputs).jaxpr
            return jitted(*inputs)

        return marked

    def program(self, eqn: JaxprEqn) -> Program | None:
        """The gradient that an equation calls, unless a transformation has changed it."""
        if eqn.primitive.name != "jit" or eqn.params["name"] not in self._marked:
            return None
        (program, ours), theirs = self._marked[eqn.params["name"]], eqn.params["jaxpr"]
        ends = len(program.step.invars) - 1, len(program.step.outvars)
        same = list(map(id, ours.eqns)) == list(map(id, theirs.eqns))
        return program if same and ends == (len(eqn.invars), len(eqn.outvars)) else None


def _named(function: Callable[..., Any], name: str) -> Any:
    def call(*inputs: Any) -> Any:
        return function(*inputs)

    call.__name__ = name
    return jax.jit(call)


@dataclasses.dataclass(eq=False)
class GradientRegion:
    """Equations that are scheduled as one program, from the atoms `ins` to the variables `outs`.

    Attributes:
        parameters: This many of the first inputs are known to be no examples.
        manual: Whether it is inside a `shard_map`, and so has the shapes of one device.
        sources: For each of `ins`, the step's input that it is, or None.
    """

    program: Program
    eqns: Sequence[JaxprEqn]
    ins: Sequence[Any]
    outs: Sequence[Any]
    parameters: int = 0
    manual: bool = False
    sources: Sequence[int | None] = ()


class Outline:
    """A step, divided.

    Args:
        closed: Its jaxpr.
        marks: Its gradients.
        rewrite: Gives the program that is scheduled for a region's own.

    Attributes:
        regions: Its regions, at any depth, in order.
    """

    def __init__(self, closed: Any, marks: Marks, rewrite: Callable[[Program], Program]) -> None:
        self._rewrite = functools.cache(rewrite)
        self.regions: list[GradientRegion] = []
        self._closed, self._marks = closed, marks
        self._outlines: dict[int, tuple[Any, list[JaxprEqn | GradientRegion]]] = {}
        # A body is outlined inside its own `shard_map`, if it has one, and so under a trace.
        self.traced({})

    def traced(self, functions: Mapping[GradientRegion, Function]) -> Any:
        """The step's closed jaxpr, with `functions` in the place of their regions."""
        return self._traced(self._closed, functions)

    def _traced(self, closed: Any, functions: Mapping[GradientRegion, Function]) -> Any:
        return jax.make_jaxpr(functools.partial(self._run, closed, functions))(*closed.in_avals)

    def _run(
        self, called: Any, functions: Mapping[GradientRegion, Function], *args: Any
    ) -> list[Any]:
        if id(called) not in self._outlines:
            self._outlines[id(called)] = self._outline(called)
        closed, items = self._outlines[id(called)]
        env = _entered(closed, args)
        for item in items:
            if isinstance(item, GradientRegion):
                function = functions.get(item) or functools.partial(_as_written, item)
                outs = _named(function, f"{PLANNED}region")(*_read(env, item.ins))
                env.update(zip(item.outs, jax.tree.leaves(outs), strict=True))
            elif self._has_bodies(item):
                self._run_bodies(item, functions, env)
            else:
                _bind(item, env)
        return _read(env, closed.jaxpr.outvars)

    def _run_bodies(
        self, eqn: JaxprEqn, functions: Mapping[GradientRegion, Function], env: Env
    ) -> None:
        key, params = _BODIES[op_of(eqn)], eqn.params
        if eqn.primitive.name == "shard_map":
            mapped = shard_map_like(
                params,
                lambda *args: tuple(self._run(params[key], functions, *args)),
                params["in_specs"],
                params["out_specs"],
            )
            with eqn.ctx.manager:
                env.update(zip(eqn.outvars, mapped(*_read(env, eqn.invars)), strict=True))
            return
        with eqn.ctx.manager:
            if key == "branches":
                new = tuple(self._traced(branch, functions) for branch in params[key])
            else:
                new = self._traced(params[key], functions)
        _bind(eqn, env, **{key: new})

    def _holds_gradient(self, eqn: JaxprEqn) -> bool:
        """Whether a whole gradient is inside an equation that is not itself part of one."""
        return not is_differentiated(eqn) and any(
            contains(inner, lambda each: is_transposed(each) or bool(self._marks.program(each)))
            for jaxpr in inner_jaxprs(eqn)
            for inner in jaxpr.eqns
        )

    def _has_bodies(self, eqn: JaxprEqn) -> bool:
        return op_of(eqn) in _BODIES and self._holds_gradient(eqn)

    def _opened(self, called: Any, opens: Callable[[JaxprEqn], bool]) -> Any:
        """A closed jaxpr with some calls inlined."""

        def run(called: Any, *args: Any) -> list[Any]:
            env, jaxpr = _entered(called, args), getattr(called, "jaxpr", called)
            for eqn in jaxpr.eqns:
                if eqn.primitive.name == "jit" and (inner := callee(eqn)) and opens(eqn):
                    with written_at((eqn.source_info, None)), eqn.ctx.manager:
                        operands = _read(env, eqn.invars)
                        if program := self._marks.program(eqn):
                            step = plain_step(program.step, program.outputs)
                            outs = jax.tree.leaves(step(*operands))
                        else:
                            outs = run(inner, *operands)
                    env.update(zip(eqn.outvars, outs, strict=True))
                else:
                    _bind(eqn, env)
            return _read(env, jaxpr.outvars)

        avals = (var.aval for var in getattr(called, "jaxpr", called).invars)
        return jax.make_jaxpr(functools.partial(run, called))(*avals)

    def _outline(self, called: Any) -> tuple[Any, list[JaxprEqn | GradientRegion]]:
        """A body with its calls opened, and its regions and other equations in order."""

        def opens(eqn: JaxprEqn) -> bool:
            changed = eqn.params["name"].startswith(PLANNED)
            return not self._marks.program(eqn) and (changed or self._holds_gradient(eqn))

        closed = self._opened(called, opens)
        shapes = regions.Shapes(closed.jaxpr)
        handing = self._handing(closed.jaxpr, shapes)
        if handing:
            closed = self._opened(closed, lambda eqn: id(eqn) in handing)
        items = list(self._items(closed, shapes, list(handing.values())))
        given = {id(var): i for i, var in enumerate(closed.jaxpr.invars) if called is self._closed}
        for region in (item for item in items if isinstance(item, GradientRegion)):
            region.manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
            region.sources = [given.get(id(atom)) for atom in region.ins]
            _ = region.program.graph  # Building it traces, and so needs this context too.
            self.regions.append(region)
        return closed, items

    def _handing(self, jaxpr: Any, shapes: regions.Shapes) -> dict[int, Options]:
        """The options of our gradients that take or give large values, by their equations' `id`.

        Logits that a gradient hands on can be sliced only with the metrics that read them. So such
        a gradient is opened, and becomes part of a region as a stock one does.
        """
        made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
        read = {var for eqn in jaxpr.eqns for var in variables(eqn.invars)}
        handed = set(filter(shapes.is_handed, made & read))
        return {
            id(eqn): self._marks.options[program]
            for eqn in jaxpr.eqns
            if (program := self._marks.program(eqn))
            and not handed.isdisjoint(variables((*eqn.invars, *eqn.outvars)))
        }

    def _items(
        self, closed: Any, shapes: regions.Shapes, options: Sequence[Options]
    ) -> Iterator[JaxprEqn | GradientRegion]:
        """The outline of a body, in which gradients with these `options` have been opened."""
        eqns, marked = closed.jaxpr.eqns, self._marks.program
        apart = [bool(marked(eqn)) or self._has_bodies(eqn) for eqn in eqns]
        last = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
        last.update(dict.fromkeys(variables(closed.jaxpr.outvars), len(eqns)))
        core = regions.cores(eqns, apart, shapes)
        for start, stop in regions.ranges(eqns, apart, shapes):
            if program := marked(eqn := eqns[start]):
                ends = eqn.invars, eqn.outvars
                yield GradientRegion(self._rewrite(program), [eqn], *ends, program.parameters)
            elif apart[start] or not any(core[start:stop]):
                yield from eqns[start:stop]
            else:
                before, own, after = regions.divided(eqns[start:stop], core[start:stop], shapes)
                read = {v for eqn in own for v in eqn.outvars if last.get(v, 0) >= stop}
                read.update(v for eqn in after for v in variables(eqn.invars))
                yield from (*before, self._region(closed, own, read, options), *after)

    def _region(
        self, closed: Any, eqns: Sequence[JaxprEqn], read: set[Any], options: Sequence[Options]
    ) -> GradientRegion:
        order = {var: i for i, var in enumerate((*closed.jaxpr.constvars, *closed.jaxpr.invars))}
        halves = regions.halves(eqns, read, order)
        program = _program(halves, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True)))
        if options:
            self._marks.options[program] = functools.reduce(Options.over, options)
        outs = [*halves.outputs, *halves.gradients]
        return GradientRegion(self._rewrite(program), eqns, halves.ins, outs, halves.weights)


def _program(halves: regions.RegionHalves, consts: Env) -> Program:
    """The program of a region, in a body that closes over `consts`."""
    forward, backward, ins, _, outputs, gradients = halves
    known = {i: consts[var] for i, var in enumerate(ins) if var in consts}
    inside = held_consts([*forward, *backward]) if known else set()

    def step(*inputs: Any) -> list[Any]:
        env = dict(zip(ins, inputs[:-1], strict=True))
        env.update((ins[i], held(const)) for i, const in known.items() if id(const) in inside)
        for eqn in forward:
            _bind(eqn, env)
        lax.neg(inputs[-1])  # The backward half starts at the first use of the cotangent.
        for eqn in backward:
            _bind(eqn, env)
        return _read(env, (*outputs, *gradients))

    jaxpr = jax.make_jaxpr(step)(*(var.aval for var in ins), ShapedArray((), np.float32)).jaxpr
    plain = plain_step(jaxpr, len(outputs))
    return Program(
        lambda *inputs: plain(*inputs)[0],
        jaxpr,
        len(gradients),
        flops(jaxpr),
        readings=readings_of(known),
    )


def _as_written(region: GradientRegion, *inputs: Any) -> list[Any]:
    pairs = zip(region.ins, inputs, strict=True)
    env = {atom: x for atom, x in pairs if not isinstance(atom, Literal)}
    for eqn in region.eqns:
        _bind(eqn, env)
    return _read(env, region.outs)


def _entered(called: Any, args: Sequence[Any]) -> Env:
    jaxpr = getattr(called, "jaxpr", called)
    given = (*getattr(called, "consts", ()), *args)
    return dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))


def _read(env: Env, atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _bind(eqn: JaxprEqn, env: Env, **changes: Any) -> None:
    outs = applied(eqn, _read(env, eqn.invars), eqn.params | changes, (eqn.source_info, None))
    env.update(zip(eqn.outvars, outs, strict=True))
