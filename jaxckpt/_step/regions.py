"""Finding the gradient regions of a step: the equations that the planner schedules as one program.

A region is a gradient with what is computed from its per-example results, or a forward pass that
has no gradient. It ends where its values take the shapes of the step's state, which is where the
optimizer begins:

    target = teacher(frozen, x)                 | one region, whose
    loss, grads = value_and_grad(f)(w, target)  | backward half is what JAX has transposed
    w = w - 0.1 * grads                         outside it

JAX's name stacks tell which equations are differentiated and which transposed. They are only hints:
any region, cut anywhere, is a program that the planner's proofs hold for.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal

from jaxckpt._base.costs import equation_flops
from jaxckpt._base.jaxprs import has_effects, with_inner
from jaxckpt._base.private.equations import inner_jaxprs
from jaxckpt._base.private.stacks import derivatives
from jaxckpt._base.sizes import nbytes

_LOOPS = ("scan", "while")


class StateShapes:
    """Tells the values that have the batch in them from those that are like the step's state."""

    def __init__(self, jaxpr: Any) -> None:
        ends = [var.aval for var in (*jaxpr.invars, *jaxpr.outvars)]
        self._state = {getattr(aval, "shape", ()) for aval in ends} | {()}
        self.largest = max((nbytes(var.aval) for var in jaxpr.invars), default=0)

    def is_inner(self, var: Any) -> bool:
        return getattr(var.aval, "shape", ()) not in self._state


class RegionHalves(NamedTuple):
    """A region's equations, and the variables at its edge.

    Attributes:
        ins: What it reads. The first `weights` of them have gradients, and so are no examples.
        outputs: What its forward half gives. `gradients` is what its backward half does.
    """

    forward: list[JaxprEqn]
    backward: list[JaxprEqn]
    ins: list[Any]
    weights: int
    outputs: list[Any]
    gradients: list[Any]


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def is_transposed(eqn: JaxprEqn) -> bool:
    return "transpose" in derivatives(eqn.source_info)


def is_differentiated(eqn: JaxprEqn) -> bool:
    return bool(derivatives(eqn.source_info))


def cores(eqns: Sequence[JaxprEqn], apart: Sequence[bool], shapes: StateShapes) -> list[bool]:
    """Which equations belong to a region for certain. Those that are `apart` hold gradients."""
    found, updated = [], set()
    # What JAX hoists out of a differentiated loop loses its name stack, though not its source. It
    # has to be in the region to be merged with the copy that a checkpoint leaves in the transpose.
    transposes = (eqn for eqn in eqns if is_transposed(eqn) and inner_jaxprs(eqn))
    repeated = set[int]().union(*map(_sources, transposes))
    for eqn, gradient in zip(eqns, apart, strict=True):
        late = not updated.isdisjoint(variables(eqn.invars))
        if late or gradient or is_transposed(eqn):
            updated.update(eqn.outvars)
        hoisted = not late and not repeated.isdisjoint(_sources(eqn))
        found.append(is_differentiated(eqn) or hoisted or _works_on_batch(eqn, shapes, late=late))
    if any(found) or any(apart):
        return found
    # No gradient, and no shape that tells the batch from the state: if it is a model, all of it is.
    return [any(map(equation_flops, eqns))] * len(eqns)


def _sources(eqn: JaxprEqn) -> set[int]:
    """The `id` of the traceback of an equation, and of each one inside it."""
    tracebacks = (each.source_info.traceback for each in with_inner(eqn))
    return {id(traceback) for traceback in tracebacks if traceback is not None}


def _works_on_batch(eqn: JaxprEqn, shapes: StateShapes, *, late: bool) -> bool:
    """Whether an equation is a model's work. It is `late` if it follows from a gradient."""
    # A model, or a loop over its layers, may well give a result of the shape that it takes.
    every = list(with_inner(eqn))
    inner = [nbytes(v.aval) for each in every for v in each.outvars if shapes.is_inner(v)]
    if not inner:
        return False
    if max(inner) > shapes.largest:
        # A solver's loop may have no matmul.
        return equation_flops(eqn) > 0 or any(each.primitive.name in _LOOPS for each in every)
    # An optimizer has matmuls too, but on nothing larger than its state.
    return not late and equation_flops(eqn) > 0


def ranges(
    eqns: Sequence[JaxprEqn], apart: Sequence[bool], shapes: StateShapes
) -> Iterator[tuple[int, int]]:
    """Cuts a list around the equations that are apart, and where another gradient begins."""
    differentiated = [i for i, eqn in enumerate(eqns) if is_differentiated(eqn)]
    last = {var: i for i in differentiated for var in variables(eqns[i].invars)}
    cuts, reach, transposed = {0, len(eqns)}, 0, False
    for i, eqn in enumerate(eqns):
        if apart[i]:
            cuts |= {i, i + 1}
            transposed = False
        elif is_differentiated(eqn):
            if transposed and i > reach and not is_transposed(eqn):
                cuts.add(i)
                transposed = False
            transposed |= is_transposed(eqn)
            reach = max([reach, *(last.get(v, 0) for v in eqn.outvars if shapes.is_inner(v))])
    return itertools.pairwise(sorted(cuts))


def divided(
    eqns: Sequence[JaxprEqn], core: Sequence[bool], shapes: StateShapes
) -> tuple[list[JaxprEqn], list[JaxprEqn], list[JaxprEqn]]:
    """The equations before a region, in it and after it. It grows from the `core` ones."""
    # Effects keep their order only if they are all on one side.
    inside = [each or has_effects(eqn) for each, eqn in zip(core, eqns, strict=True)]
    inside = _with_those_between(eqns, _with_readers(eqns, inside, shapes))
    inside = _with_those_between(eqns, _with_makers(eqns, inside, shapes))
    before, own, after = [], [], []
    for eqn, chosen, follows in zip(eqns, inside, _following(eqns, inside), strict=True):
        (own if chosen else after if follows else before).append(eqn)
    return before, own, after


def _with_readers(
    eqns: Sequence[JaxprEqn], inside: Sequence[bool], shapes: StateShapes
) -> list[bool]:
    """Takes in what reads the region's per-example values, such as metrics."""
    found, inner = [], set()
    for eqn, chosen in zip(eqns, inside, strict=True):
        found.append(chosen or not inner.isdisjoint(variables(eqn.invars)))
        if found[-1]:
            inner.update(filter(shapes.is_inner, eqn.outvars))
    return found


def _with_makers(
    eqns: Sequence[JaxprEqn], inside: Sequence[bool], shapes: StateShapes
) -> list[bool]:
    """Takes in what makes the per-example values that the region reads, such as masks."""
    found, wanted, constants = [], set(), _constants(eqns)
    for eqn, chosen in zip(reversed(eqns), reversed(inside), strict=True):
        found.append(chosen or not wanted.isdisjoint(eqn.outvars))
        if found[-1]:
            wanted.update(v for v in variables(eqn.invars) if shapes.is_inner(v) or v in constants)
    return found[::-1]


def _constants(eqns: Sequence[JaxprEqn]) -> set[Any]:
    """What is made from `iota` and literals alone, and so is known only if the region makes it.

    Such values may have the state's shapes: the positions behind a causal mask, which Flax
    broadcasts like the tokens, and the zeros from which a loop's transpose adds up a total.
    """
    found = set()
    for eqn in eqns:
        if found.issuperset(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def _with_those_between(eqns: Sequence[JaxprEqn], inside: Sequence[bool]) -> list[bool]:
    """Takes in what both follows from the region and feeds it, and so has no place outside."""
    found, wanted = [], set()
    for eqn, chosen, follows in reversed(
        [*zip(eqns, inside, _following(eqns, inside), strict=True)]
    ):
        found.append(chosen or (follows and not wanted.isdisjoint(eqn.outvars)))
        if found[-1]:
            wanted.update(variables(eqn.invars))
    return found[::-1]


def _following(eqns: Sequence[JaxprEqn], chosen: Sequence[bool]) -> list[bool]:
    """Which equations are chosen, or are computed from one that is."""
    found, made = [], set()
    for eqn, own in zip(eqns, chosen, strict=True):
        found.append(own or not made.isdisjoint(variables(eqn.invars)))
        if found[-1]:
            made.update(eqn.outvars)
    return found


def halves(
    eqns: Sequence[JaxprEqn], read: Collection[Any], order: Mapping[Any, int]
) -> RegionHalves:
    """A region in two halves.

    Args:
        eqns: Its equations.
        read: The variables that are read after it.
        order: The position of each of the step's arguments.
    """
    late = _backward(eqns)
    forward = [eqn for eqn, each in zip(eqns, late, strict=True) if not each]
    backward = [eqn for eqn, each in zip(eqns, late, strict=True) if each]
    outputs, gradients = (
        [var for eqn in half for var in eqn.outvars if var in read] for half in (forward, backward)
    )
    made = {var for eqn in eqns for var in eqn.outvars}
    given = dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made)
    # Those who write steps put the state first, and the batch last.
    weights, others = _weights(sorted(given, key=lambda v: order.get(v, math.inf)), gradients)
    return RegionHalves(forward, backward, [*weights, *others], len(weights), outputs, gradients)


def _backward(eqns: Sequence[JaxprEqn]) -> list[bool]:
    """Which equations the last transposition has made, and all that must come after them.

    A derivative inside the loss, as for forces, is transposed too, but is part of the forward half.
    """
    stacks = [derivatives(eqn.source_info) for eqn in eqns]
    depths = [stack.index("transpose") if "transpose" in stack else None for stack in stacks]
    last = min((depth for depth in depths if depth is not None), default=-1)
    found, made, has_effect = [], set(), False
    for eqn, depth in zip(eqns, depths, strict=True):
        effectful = has_effects(eqn)
        follows = not made.isdisjoint(variables(eqn.invars)) or (has_effect and effectful)
        found.append(follows or depth == last)
        if found[-1]:
            made.update(eqn.outvars)
            has_effect |= effectful
    return found


def _weights(ins: Sequence[Any], gradients: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The first input of each gradient's shape and dtype, and the other inputs."""

    def kind(var: Any) -> tuple[Any, Any]:
        return getattr(var.aval, "shape", None), getattr(var.aval, "dtype", None)

    unmatched, weights, others = collections.Counter(map(kind, gradients)), [], []
    for var in ins:
        (weights if unmatched[kind(var)] > 0 else others).append(var)
        unmatched[kind(var)] -= 1
    return weights, others
