"""A step's outline: the gradient regions that the planner schedules, and the equations between.

`regions.py` finds them. They are also sought inside control flow that holds a whole gradient.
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
from jaxckpt._planner.driver.gradient import Gradient
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.attention.readings import readings_of
from jaxckpt._planner.frontend.inline import callee
from jaxckpt._planner.frontend.program import Program
from jaxckpt._planner.frontend.proved import op_of
from jaxckpt._step import regions
from jaxckpt._step.regions import is_differentiated, is_transposed, variables

# The name of the jit that holds a region.
PLANNED = "jaxckpt_region"
# The parameters that hold the bodies which regions are sought in.
_BODIES = {"while": "body_jaxpr", "cond": "branches"}
_BODIES |= dict.fromkeys(("scan", "shard_map", "jit", "placed_jit"), "jaxpr")

Bindings = dict[Any, Any]
# From a program's inputs to its outputs and its gradients.
RegionFunction = Callable[..., tuple[Sequence[Any], Sequence[Any]]]


def _as_call(function: Callable[..., Any]) -> Any:
    """A function as a call by which a flow knows a region."""

    def call(*inputs: Any) -> Any:
        return function(*inputs)

    call.__name__ = PLANNED
    return jax.jit(call)


@dataclasses.dataclass(eq=False)
class GradientRegion:
    """Equations that are scheduled as one `program`, from the variables `ins` to `outs`.

    Attributes:
        parameters: This many of the first inputs are known to be no examples.
        sources: For each of `ins`, the step's input that it is, or None.
    """

    program: Program
    eqns: Sequence[JaxprEqn]
    ins: Sequence[Any]
    outs: Sequence[Any]
    parameters: int
    sources: Sequence[int | None]


class Outline:
    """A step, divided.

    Args:
        closed: Its jaxpr.
        prepare: Gives what is scheduled for a region. It is called under the region's mesh axes.

    Attributes:
        regions: Its regions, at any depth and in order, each with what `prepare` gave.
    """

    def __init__(self, closed: Any, prepare: Callable[[GradientRegion], Gradient]) -> None:
        self.regions: dict[GradientRegion, Gradient] = {}
        self._closed, self._prepare = closed, prepare
        self._outlines: dict[int, tuple[Any, list[JaxprEqn | GradientRegion]]] = {}
        # A body is outlined inside its own `shard_map`, if it has one, and so under a trace.
        self.traced({})

    def traced(self, functions: Mapping[GradientRegion, RegionFunction]) -> Any:
        """The step's closed jaxpr, with `functions` in the place of their regions."""
        return self._traced(self._closed, functions)

    def _traced(self, closed: Any, functions: Mapping[GradientRegion, RegionFunction]) -> Any:
        return jax.make_jaxpr(functools.partial(self._run, closed, functions))(*closed.in_avals)

    def _run(
        self, called: Any, functions: Mapping[GradientRegion, RegionFunction], *args: Any
    ) -> list[Any]:
        if id(called) not in self._outlines:
            self._outlines[id(called)] = self._outline(called)
        closed, items = self._outlines[id(called)]
        env = _entered(closed, args)
        for item in items:
            if isinstance(item, GradientRegion):
                function = functions.get(item) or functools.partial(_as_written, item)
                outs = _as_call(function)(*_read(env, item.ins))
                env.update(zip(item.outs, jax.tree.leaves(outs), strict=True))
            elif _has_bodies(item):
                self._run_bodies(item, functions, env)
            else:
                _bind(item, env)
        return _read(env, closed.jaxpr.outvars)

    def _run_bodies(
        self, eqn: JaxprEqn, functions: Mapping[GradientRegion, RegionFunction], env: Bindings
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

    def _outline(self, called: Any) -> tuple[Any, list[JaxprEqn | GradientRegion]]:
        """A body with its calls opened, and its regions and other equations in order."""
        closed = _opened(called)
        given = {var: i for i, var in enumerate(closed.jaxpr.invars) if called is self._closed}
        items = list(_items(closed, given))
        for region in (item for item in items if isinstance(item, GradientRegion)):
            self.regions[region] = self._prepare(region)
        return closed, items


def _holds_gradient(eqn: JaxprEqn) -> bool:
    """Whether a whole gradient is inside an equation that is not itself part of one."""
    inner = (each for jaxpr in inner_jaxprs(eqn) for each in jaxpr.eqns)
    return not is_differentiated(eqn) and any(contains(each, is_transposed) for each in inner)


def _has_bodies(eqn: JaxprEqn) -> bool:
    return op_of(eqn) in _BODIES and _holds_gradient(eqn)


def _opened(called: Any) -> Any:
    """A closed jaxpr, with the calls that hold gradients inlined."""

    def run(called: Any, *args: Any) -> list[Any]:
        env, jaxpr = _entered(called, args), getattr(called, "jaxpr", called)
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "jit" and (inner := callee(eqn)) and _holds_gradient(eqn):
                with written_at((eqn.source_info, None)), eqn.ctx.manager:
                    outs = run(inner, *_read(env, eqn.invars))
                env.update(zip(eqn.outvars, outs, strict=True))
            else:
                _bind(eqn, env)
        return _read(env, jaxpr.outvars)

    avals = (var.aval for var in getattr(called, "jaxpr", called).invars)
    return jax.make_jaxpr(functools.partial(run, called))(*avals)


def _items(closed: Any, given: Mapping[Any, int]) -> Iterator[JaxprEqn | GradientRegion]:
    """The outline of a body, of whose inputs some are `given` to the step."""
    eqns, shapes = closed.jaxpr.eqns, regions.StateShapes(closed.jaxpr)
    apart = list(map(_has_bodies, eqns))
    last = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    last.update(dict.fromkeys(variables(closed.jaxpr.outvars), len(eqns)))
    core = regions.cores(eqns, apart, shapes)
    for start, stop in regions.ranges(eqns, apart, shapes):
        if apart[start] or not any(core[start:stop]):
            yield from eqns[start:stop]
            continue
        before, own, after = regions.divided(eqns[start:stop], core[start:stop], shapes)
        read = {v for eqn in own for v in eqn.outvars if last.get(v, 0) >= stop}
        read.update(v for eqn in after for v in variables(eqn.invars))
        yield from (*before, _region(closed, own, read, given), *after)


def _region(
    closed: Any, eqns: Sequence[JaxprEqn], read: set[Any], given: Mapping[Any, int]
) -> GradientRegion:
    order = {var: i for i, var in enumerate((*closed.jaxpr.constvars, *closed.jaxpr.invars))}
    halves = regions.halves(eqns, read, order)
    program = _program(halves, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True)))
    outs, sources = [*halves.outputs, *halves.gradients], list(map(given.get, halves.ins))
    return GradientRegion(program, eqns, halves.ins, outs, halves.weights, sources)


def _program(halves: regions.RegionHalves, consts: Bindings) -> Program:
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
    env = dict(zip(region.ins, inputs, strict=True))
    for eqn in region.eqns:
        _bind(eqn, env)
    return _read(env, region.outs)


def _entered(called: Any, args: Sequence[Any]) -> Bindings:
    jaxpr = getattr(called, "jaxpr", called)
    given = (*getattr(called, "consts", ()), *args)
    return dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))


def _read(env: Bindings, atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _bind(eqn: JaxprEqn, env: Bindings, **changes: Any) -> None:
    outs = applied(eqn, _read(env, eqn.invars), eqn.params | changes, (eqn.source_info, None))
    env.update(zip(eqn.outvars, outs, strict=True))
