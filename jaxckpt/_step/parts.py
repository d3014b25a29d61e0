"""Finding the parts of a step that the planner schedules, and running it with their schedules.

A part is a gradient of `jaxckpt.value_and_grad`, or a stretch of other work on the batch: a stock
gradient with what is computed from its per-example results, or a forward pass. A stretch ends where
its values take the shapes of the step's state, which is where the optimizer begins.

JAX's name stacks tell which equations are differentiated and which transposed. They are only hints:
any stretch, cut anywhere, is a program that the planner's proofs hold for.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxckpt._base.compat import inner_jaxprs
from jaxckpt._base.costs import equation_flops, flops
from jaxckpt._base.jaxprs import contains, has_effects
from jaxckpt._base.sizes import nbytes
from jaxckpt._planner.driver.budget import Options
from jaxckpt._planner.emit.step import plain_step
from jaxckpt._planner.frontend.inline import callee
from jaxckpt._planner.frontend.program import Program
from jaxckpt._step import tuning

# The name of the jit that holds a part starts with this.
PLANNED = "jaxckpt_"
# The parameters that hold the bodies which parts are sought in.
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches", "shard_map": "jaxpr"}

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
class Part:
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


class Parts:
    """A step, divided.

    Args:
        closed: Its jaxpr.
        marks: Its gradients.
        rewrite: Gives the program that is scheduled for one of those.

    Attributes:
        found: Its parts, at any depth, in order.
        stock: Whether it has a gradient that `jaxckpt.value_and_grad` did not take.
    """

    def __init__(self, closed: Any, marks: Marks, rewrite: Callable[[Program], Program]) -> None:
        self._rewrite = functools.cache(rewrite)
        self.found: list[Part] = []
        self.stock = False
        self._closed, self._marks = closed, marks
        self._outlines: dict[int, tuple[Any, list[JaxprEqn | Part]]] = {}
        # A body is outlined inside its own `shard_map`, if it has one, and so under a trace.
        self.traced({})

    def traced(self, functions: Mapping[Part, Function]) -> Any:
        """The step's closed jaxpr, with `functions` in the place of their parts."""
        return self._traced(self._closed, functions)

    def _traced(self, closed: Any, functions: Mapping[Part, Function]) -> Any:
        return jax.make_jaxpr(functools.partial(self._run, closed, functions))(*closed.in_avals)

    def _run(self, called: Any, functions: Mapping[Part, Function], *args: Any) -> list[Any]:
        if id(called) not in self._outlines:
            self._outlines[id(called)] = self._outline(called)
        closed, items = self._outlines[id(called)]
        env = _entered(closed, args)
        for item in items:
            if isinstance(item, Part):
                function = functions.get(item) or functools.partial(_as_written, item)
                outs = _named(function, f"{PLANNED}part")(*_read(env, item.ins))
                env.update(zip(item.outs, jax.tree.leaves(outs), strict=True))
            elif self._has_bodies(item):
                self._run_bodies(item, functions, env)
            else:
                _bind(item, env)
        return _read(env, closed.jaxpr.outvars)

    def _run_bodies(self, eqn: JaxprEqn, functions: Mapping[Part, Function], env: Env) -> None:
        key, params = _BODIES.get(eqn.primitive.name, "jaxpr"), eqn.params
        if eqn.primitive.name == "shard_map":
            mapped = jax.shard_map(
                lambda *args: tuple(self._run(params[key], functions, *args)),
                mesh=params["mesh"],
                in_specs=params["in_specs"],
                out_specs=params["out_specs"],
                axis_names=params.get("newly_manual_axes") or params["manual_axes"],
                check_vma=params["check_vma"],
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
        return not _is_differentiated(eqn) and any(
            contains(inner, lambda each: is_transposed(each) or bool(self._marks.program(each)))
            for jaxpr in inner_jaxprs(eqn)
            for inner in jaxpr.eqns
        )

    def _has_bodies(self, eqn: JaxprEqn) -> bool:
        return eqn.primitive.name in (*_BODIES, "jit") and self._holds_gradient(eqn)

    def _opened(self, called: Any, opens: Callable[[JaxprEqn], bool]) -> Any:
        """A closed jaxpr with some calls inlined."""

        def run(called: Any, *args: Any) -> list[Any]:
            env, jaxpr = _entered(called, args), getattr(called, "jaxpr", called)
            for eqn in jaxpr.eqns:
                if eqn.primitive.name == "jit" and (inner := callee(eqn)) and opens(eqn):
                    with _context(eqn), eqn.ctx.manager:
                        operands = _read(env, eqn.invars)
                        if program := self._marks.program(eqn):
                            step = plain_step(self._rewrite(program).step, program.outputs)
                            outs = jax.tree.leaves(step(*operands))
                        else:
                            outs = run(inner, *operands)
                    env.update(zip(eqn.outvars, outs, strict=True))
                else:
                    _bind(eqn, env)
            return _read(env, jaxpr.outvars)

        avals = (var.aval for var in getattr(called, "jaxpr", called).invars)
        return jax.make_jaxpr(functools.partial(run, called))(*avals)

    def _outline(self, called: Any) -> tuple[Any, list[JaxprEqn | Part]]:
        marked = self._marks.program

        def opens(eqn: JaxprEqn) -> bool:
            changed = eqn.params["name"].startswith(PLANNED)
            return not marked(eqn) and (changed or self._holds_gradient(eqn))

        closed = self._opened(called, opens)
        shapes = _Shapes(closed.jaxpr)
        made = {var for eqn in closed.jaxpr.eqns for var in eqn.outvars}
        read = {var for eqn in closed.jaxpr.eqns for var in _variables(eqn.invars)}
        # Logits that a gradient hands on can be sliced only with the metrics that read them.
        handing = {
            id(eqn)
            for eqn in closed.jaxpr.eqns
            if marked(eqn)
            and any(
                var in made and var in read and shapes.is_handed(var)
                for var in _variables((*eqn.invars, *eqn.outvars))
            )
        }
        if handing:
            closed = self._opened(closed, lambda eqn: id(eqn) in handing)

        eqns, items = closed.jaxpr.eqns, list[JaxprEqn | Part]()
        apart = [bool(marked(eqn)) or self._has_bodies(eqn) for eqn in eqns]
        last = {var: i for i, eqn in enumerate(eqns) for var in _variables(eqn.invars)}
        last.update(dict.fromkeys(_variables(closed.jaxpr.outvars), len(eqns)))
        core = _core(eqns, apart, shapes)
        for start, stop in _ranges(eqns, apart, shapes):
            if program := marked(eqn := eqns[start]):
                ends = eqn.invars, eqn.outvars
                items.append(Part(self._rewrite(program), [eqn], *ends, program.parameters))
            elif apart[start]:
                items.append(eqn)
            else:
                later = {v for e in eqns[start:stop] for v in e.outvars if last.get(v, 0) >= stop}
                items += _stretch(eqns[start:stop], core[start:stop], later, shapes)
                self.stock |= not handing and any(map(is_transposed, eqns[start:stop]))
        given = {id(var): i for i, var in enumerate(closed.jaxpr.invars) if called is self._closed}
        for part in (item for item in items if isinstance(item, Part)):
            part.manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
            part.sources = [given.get(id(atom)) for atom in part.ins]
            _ = part.program.graph  # Building it traces, and so needs this context too.
            self.found.append(part)
        return closed, items


class _Shapes:
    """Tells the values that have the batch in them from those that are like the step's state."""

    def __init__(self, jaxpr: Any) -> None:
        ends = [var.aval for var in (*jaxpr.invars, *jaxpr.outvars)]
        self._state = {getattr(aval, "shape", ()) for aval in ends} | {()}
        self.largest = max((nbytes(var.aval) for var in jaxpr.invars), default=0)

    def is_inner(self, var: Any) -> bool:
        return getattr(var.aval, "shape", ()) not in self._state

    def is_handed(self, var: Any) -> bool:
        return self.is_inner(var) and nbytes(var.aval) >= tuning.HANDED_SHARE * self.largest


def _transforms(eqn: JaxprEqn) -> set[str]:
    stack = eqn.source_info.name_stack.stack
    return {part.name for part in stack if type(part).__name__ == "Transform"}


def is_transposed(eqn: JaxprEqn) -> bool:
    return "transpose" in _transforms(eqn)


def _is_differentiated(eqn: JaxprEqn) -> bool:
    return not _transforms(eqn).isdisjoint(("jvp", "transpose"))


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _core(eqns: Sequence[JaxprEqn], apart: Sequence[bool], shapes: _Shapes) -> list[bool]:
    """Which equations belong to a part for certain. An optimizer's own matmuls don't."""
    found, updated = [], set()
    for eqn, gradient in zip(eqns, apart, strict=True):
        late = not updated.isdisjoint(_variables(eqn.invars))
        if late or gradient or is_transposed(eqn):
            updated.update(eqn.outvars)
        size = max((nbytes(var.aval) for var in eqn.outvars), default=0)
        heavy = (not late or size > shapes.largest) and equation_flops(eqn) > 0
        found.append(_is_differentiated(eqn) or (heavy and any(map(shapes.is_inner, eqn.outvars))))
    return found


def _ranges(
    eqns: Sequence[JaxprEqn], apart: Sequence[bool], shapes: _Shapes
) -> Iterator[tuple[int, int]]:
    """Cuts a list around the equations that are apart, and where another gradient begins."""
    differentiated = [i for i, eqn in enumerate(eqns) if _is_differentiated(eqn)]
    last = {var: i for i in differentiated for var in _variables(eqns[i].invars)}
    cuts, reach, transposed = {0, len(eqns)}, 0, False
    for i, eqn in enumerate(eqns):
        if apart[i]:
            cuts |= {i, i + 1}
            transposed = False
        elif _is_differentiated(eqn):
            if transposed and i > reach and not is_transposed(eqn):
                cuts.add(i)
                transposed = False
            transposed |= is_transposed(eqn)
            reach = max([reach, *(last.get(v, 0) for v in eqn.outvars if shapes.is_inner(v))])
    return itertools.pairwise(sorted(cuts))


def _stretch(
    eqns: Sequence[JaxprEqn], core: Sequence[bool], later: Collection[Any], shapes: _Shapes
) -> list[JaxprEqn | Part]:
    """`eqns`, with the `core` ones and their neighbours as a part. Others read `later`."""
    if not any(core):
        return list(eqns)
    ins = [_variables(eqn.invars) for eqn in eqns]
    inside = [each or has_effects(eqn) for each, eqn in zip(core, eqns, strict=True)]
    inner: set[Any] = set()
    for i, eqn in enumerate(eqns):
        inside[i] |= not inner.isdisjoint(ins[i])
        inner.update(filter(shapes.is_inner, eqn.outvars) if inside[i] else ())
    below, above, wanted = [False] * len(eqns), set(), set()
    made: set[Any] = set()
    for i, eqn in enumerate(eqns):
        below[i] = inside[i] or not made.isdisjoint(ins[i])
        made.update(eqn.outvars if below[i] else ())
    for i, eqn in reversed(list(enumerate(eqns))):
        feeds = not above.isdisjoint(eqn.outvars)
        inside[i] |= (feeds and below[i]) or not wanted.isdisjoint(eqn.outvars)
        above.update(ins[i] if feeds or inside[i] else ())
        wanted.update(filter(shapes.is_inner, ins[i]) if inside[i] else ())
    before, own, after = [], [], []
    made = set()
    for i, eqn in enumerate(eqns):
        follows = not made.isdisjoint(ins[i])
        # What has just been taken in may feed an equation that the part needs.
        inside[i] |= follows and not above.isdisjoint(eqn.outvars)
        (own if inside[i] else after if follows else before).append(eqn)
        made.update(eqn.outvars if inside[i] or follows else ())
    read = {*later, *(var for eqn in after for var in _variables(eqn.invars))}
    return [*before, _part(own, read), *after]


def _part(eqns: Sequence[JaxprEqn], read: Collection[Any]) -> Part:
    """The program of some equations. Its backward half is the transposed ones and their readers."""
    forward, backward, late, ordered = [], [], set(), False
    for eqn in eqns:
        effectful = has_effects(eqn)
        follows = not late.isdisjoint(_variables(eqn.invars)) or (ordered and effectful)
        if follows or is_transposed(eqn):
            backward.append(eqn)
            late.update(eqn.outvars)
            ordered |= effectful
        else:
            forward.append(eqn)
    made = {var for eqn in eqns for var in eqn.outvars}
    ins = list(dict.fromkeys(v for eqn in eqns for v in _variables(eqn.invars) if v not in made))
    outputs, gradients = (
        [var for eqn in half for var in eqn.outvars if var in read] for half in (forward, backward)
    )

    def step(*inputs: Any) -> list[Any]:
        env = dict(zip(ins, inputs[:-1], strict=True))
        for eqn in forward:
            _bind(eqn, env)
        lax.neg(inputs[-1])  # The backward half starts at the first use of the cotangent.
        for eqn in backward:
            _bind(eqn, env)
        return _read(env, (*outputs, *gradients))

    jaxpr = jax.make_jaxpr(step)(*(var.aval for var in ins), ShapedArray((), np.float32)).jaxpr
    plain = plain_step(jaxpr, len(outputs))
    program = Program(lambda *inputs: plain(*inputs)[0], jaxpr, len(gradients), flops(jaxpr))
    return Part(program, eqns, ins, [*outputs, *gradients])


def _as_written(part: Part, *inputs: Any) -> list[Any]:
    pairs = zip(part.ins, inputs, strict=True)
    env = {atom: x for atom, x in pairs if not isinstance(atom, Literal)}
    for eqn in part.eqns:
        _bind(eqn, env)
    return _read(env, part.outs)


def _entered(called: Any, args: Sequence[Any]) -> Env:
    jaxpr = getattr(called, "jaxpr", called)
    given = (*getattr(called, "consts", ()), *args)
    return dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))


def _read(env: Env, atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _context(eqn: JaxprEqn) -> Any:
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=scope)


def _bind(eqn: JaxprEqn, env: Env, **changes: Any) -> None:
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    with _context(eqn), eqn.ctx.manager:
        outs = eqn.primitive.bind(*_read(env, eqn.invars), **params)
    env.update(zip(eqn.outvars, outs if eqn.primitive.multiple_results else [outs], strict=True))
