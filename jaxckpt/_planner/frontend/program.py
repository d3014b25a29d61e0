"""Tracing a loss, on any Python arguments, into the jaxpr of its gradient step."""

import contextlib
import dataclasses
import functools
import logging
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import numpy as jnp
from jax.core import Tracer, eval_jaxpr
from jax.extend.core import Jaxpr, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt._base.costs import flops
from jaxckpt._base.jaxprs import has_effects, held, held_consts
from jaxckpt._base.modules import naming_modules
from jaxckpt._base.private.equations import with_outputs, without_consts
from jaxckpt._planner.frontend.attention.readings import Readings, readings_of
from jaxckpt._planner.frontend.builder import Builder
from jaxckpt._planner.frontend.flatten import BodyRewrite, flatten
from jaxckpt._planner.frontend.undifferentiable import explained
from jaxckpt._planner.ir.graph import Graph
from jaxckpt._values import Capture, capture

B = TypeVar("B", bound=Builder)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A loss as pure functions of flat inputs, of which the first `parameters` are differentiated.

    Attributes:
        loss: From the inputs to the outputs: the loss, then every other array that it gives out.
        step: From the inputs and the loss's cotangent to the outputs and the gradients.
        flops: The FLOPs of the plain step.
        forward: The jaxpr of `loss`, whose consts are inputs after its own.
        readings: What is known of the masks that the loss closes over.
        rewrite: What is done to each body of its graph, such as fusing attention.
    """

    loss: Callable[..., list[Any]]
    step: Jaxpr
    parameters: int
    flops: int
    forward: Jaxpr | None = None
    readings: Readings = ()
    rewrite: BodyRewrite | None = None

    @property
    def outputs(self) -> int:
        return len(self.step.outvars) - self.parameters

    @property
    def has_effects(self) -> bool:
        return any(map(has_effects, self.step.eqns))

    @functools.cached_property
    def graph(self) -> Graph:
        return self.flattened(Builder).graph

    def flattened(self, kind: type[B]) -> B:
        """The builder of its graph. Any subclass that adds no node gives the same numbers."""
        try:
            flatten(builder := kind(), self.step, self.outputs, self.rewrite)
        except (TypeError, ValueError, NotImplementedError) as error:
            # The step itself traced, so the fault is in a rewrite of it, and other plans remain.
            logging.getLogger("jaxckpt.planner").warning("Control flow is left whole: %s", error)
            flatten(builder := kind(opens=False), self.step, self.outputs, self.rewrite)
        return builder


class TracedLoss(NamedTuple):
    """A traced call. One of `finish` and `capture.discard` must follow.

    Attributes:
        inputs: The program's inputs.
        explicit: How many of them come from the arguments' leaves, not from closures.
        gradient_tree: The structure of the differentiated arguments.
        passed: For each of the loss's results, the input that it is, or None if it is computed.
    """

    program: Program
    inputs: list[Any]
    explicit: int
    gradient_tree: Any
    capture: Capture
    passed: tuple[int | None, ...]

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Writes the program's outputs back to where the loss put them, and returns its aux."""
        supply = iter(outputs)
        return self.capture.finish(
            [next(supply) if i is None else self.inputs[i] for i in self.passed]
        )


def is_staged() -> bool:
    """Whether the caller is being traced into a program, as under `jax.jit`."""
    return isinstance(jax.lax.iota(np.int32, 1), Tracer)


def check_argnums(argnums: Any) -> int | tuple[int, ...]:
    try:
        if isinstance(argnums, Sequence):
            return tuple(map(operator.index, argnums))
        return operator.index(argnums)
    except TypeError:
        raise TypeError(f"argnums={argnums!r} must be an integer or a sequence of them.") from None


def trace(
    loss: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    argnums: int | tuple[int, ...],
    has_aux: bool,
    *,
    arrays: tuple[type, ...] = (),
    with_value: bool = True,
) -> TracedLoss:
    """Runs `loss` once, abstractly. Arguments that are not differentiated are passed as they are.

    Args:
        loss: The loss.
        args: Its arguments.
        kwargs: Its keyword arguments.
        argnums: Those of `args` to differentiate.
        has_aux: Whether it returns (loss, anything).
        arrays: The types of leaves to trace in the other arguments too, as `jax.jit` would.
        with_value: Whether the step computes the loss. If not, it gives 0, and is as `jax.grad`.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function, not a {type(loss).__name__}.")
    chosen = positions_of(argnums, len(args))
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}
    opened: dict[int | str, Any] = {i: _parameters(args[i], i) for i in chosen}
    parameters = sum(len(leaves) for leaves, _ in opened.values())
    traced = [leaf for leaves, _ in opened.values() for leaf in leaves]
    for key, value in given.items():
        if arrays and key not in opened and (flat := _holding(value, arrays)):
            opened[key] = flat
            traced += [leaf for leaf in flat[0] if isinstance(leaf, arrays)]
    # Watching slows tracing down, and an eager step is traced at every call.
    naming = naming_modules if arrays or is_staged() else contextlib.nullcontext

    def call(*tracers: Any) -> tuple[list[Any], Any]:
        supply, passed, sent = iter(tracers), dict(given), {}
        for key, (leaves, tree) in opened.items():
            sent[key] = [
                next(supply) if key in chosen or isinstance(x, arrays) else x for x in leaves
            ]
            passed[key] = tree.unflatten(sent[key])
        with naming():
            result = loss(
                *(passed[i] for i in range(len(args))), **{key: passed[key] for key in kwargs}
            )
        for i in chosen:
            _check_unchanged(passed[i], sent[i], i)
        scalar, aux = _split_result(result, has_aux)
        return [scalar], aux

    call.__name__ = getattr(loss, "__name__", "loss")
    captured = capture(call, traced, watch={"loss": loss, "args": args, "kwargs": kwargs})
    try:
        forward = captured.jaxpr
        passed = _passed_through(forward.jaxpr, parameters)
        computed = [var for var, i in zip(forward.jaxpr.outvars, passed, strict=True) if i is None]
        jaxpr = without_consts(with_outputs(forward.jaxpr, computed))
        program, rules_read = differentiate(
            jaxpr, parameters, forward.consts, with_value=with_value
        )
        if closed_over := _closed_over([*forward.consts, *rules_read], len(traced), given):
            program = dataclasses.replace(program, readings=readings_of(closed_over))
    except BaseException:
        captured.discard()
        raise
    tree = jax.tree.structure(
        tuple(args[i] for i in chosen) if isinstance(argnums, tuple) else args[chosen[0]]
    )
    return TracedLoss(
        program, [*traced, *forward.consts, *rules_read], len(traced), tree, captured, passed
    )


def _closed_over(consts: Sequence[Any], first: int, given: Mapping[Any, Any]) -> dict[int, Any]:
    """The consts, by position, that this process holds and that came as no argument."""
    arrays = (jax.Array, np.ndarray)
    passed = {id(x) for value in given.values() for x in (_holding(value, arrays) or [()])[0]}
    return {
        i: x
        for i, x in enumerate(consts, first)
        if id(x) not in passed
        and not isinstance(x, Tracer | jax.ShapeDtypeStruct)
        and getattr(x, "is_fully_addressable", True)
    }


def _passed_through(jaxpr: Jaxpr, parameters: int) -> tuple[int | None, ...]:
    """State that the loss returns as it came is no output, whether it was traced or closed over."""
    given = {var: i for i, var in enumerate((*jaxpr.invars, *jaxpr.constvars)) if i >= parameters}
    aux = (None if isinstance(var, Literal) else given.get(var) for var in jaxpr.outvars[1:])
    return (None, *aux)


def positions_of(argnums: int | tuple[int, ...], count: int) -> list[int]:
    """The indices that `argnums` names among `count` arguments."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not all(-count <= i < count for i in numbers):
        raise TypeError(
            f"argnums={argnums} needs more positional arguments than the {count} given. "
            "Pass the parameters by position."
        )
    positions = [i % count for i in numbers]
    if not positions or len(set(positions)) < len(positions):
        raise ValueError(f"argnums={argnums} must name at least one argument, and none twice.")
    return positions


def _parameters(value: Any, position: int) -> tuple[list[Any], Any]:
    pairs, tree = jax.tree.flatten_with_path(value)
    for path, leaf in pairs:
        dtype = getattr(leaf, "dtype", type(leaf))
        numeric = hasattr(leaf, "dtype") or isinstance(leaf, float | complex)
        if not numeric or not jnp.issubdtype(dtype, jnp.inexact):
            kind = getattr(dtype, "__name__", dtype)
            fix = "Make it a float array, or pass it in an argument that argnums doesn't name."
            if callable(leaf):
                kind = "a function"
                fix = "Choose the arrays to train, as with filter=equinox.is_inexact_array."
            where = f"args[{position}]{jax.tree_util.keystr(path)}"
            raise TypeError(f"{where} is {kind}, which has no gradient. {fix}")
    return [leaf for _, leaf in pairs], tree


def _holding(value: Any, arrays: tuple[type, ...]) -> tuple[list[Any], Any] | None:
    """The leaves and structure of `value`, if it is a pytree with such arrays in it."""
    try:
        leaves, tree = jax.tree.flatten(value)
    except (TypeError, ValueError, RecursionError, SystemError):
        return None  # Keys that can't be sorted, or a cycle.
    return (leaves, tree) if any(isinstance(leaf, arrays) for leaf in leaves) else None


def _check_unchanged(value: Any, leaves: list[Any], position: int) -> None:
    """A differentiated argument is a copy, so an NNX module in it would lose its updates."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return
    stateful = (nnx.Module, nnx.Variable)
    parts = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, stateful))
    now = jax.tree.leaves([part for part in parts if isinstance(part, stateful)])
    if not {id(leaf) for leaf in leaves}.issuperset(map(id, now)):
        raise TypeError(
            f"The loss updates NNX state in args[{position}], which is differentiated as a pytree, "
            "so the update would be lost. Use jaxckpt.nnx.value_and_grad."
        )


def _split_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not pair:
        raise TypeError(
            f"With has_aux=True the loss must return a pair (loss, aux), not {_describe(result)}."
        )
    value, aux = result if has_aux else (result, None)
    number = isinstance(value, jax.Array | np.ndarray | np.generic | float)
    if not number or np.ndim(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        fix = (
            "Set has_aux=True." if pair and not has_aux else "Reduce it, for example with .mean()."
        )
        raise TypeError(
            f"The loss must return a real floating-point scalar, not {_describe(value)}. {fix}"
        )
    return jnp.asarray(value), aux


def _describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def differentiate(
    jaxpr: Jaxpr, parameters: int, consts: Sequence[Any] = (), *, with_value: bool = True
) -> tuple[Program, list[Any]]:
    """The program of a loss, and the values that its derivative rules close over.

    The program's inputs are the jaxpr's own, then its consts, then those values. One that is among
    the loss's last inputs, which are `consts`, is not given again: JAX refuses a ref that is.
    """
    explicit = len(jaxpr.invars)
    avals = [var.aval for var in (*jaxpr.invars, *jaxpr.constvars)]
    used = len(avals)

    def loss(*inputs: Any) -> list[Any]:
        return eval_jaxpr(jaxpr, inputs[explicit:used], *inputs[:explicit])

    def step(*inputs: Any) -> list[Any]:
        def scalar(*varied: Any) -> tuple[Any, list[Any]]:
            first, *rest = loss(*varied, *inputs[parameters:-1])
            return first, rest

        first, pull_back, rest = jax.vjp(scalar, *inputs[:parameters], has_aux=True)
        return [first if with_value else np.zeros((), first.dtype), *rest, *pull_back(inputs[-1])]

    cotangent = jaxpr.outvars[0].aval
    with explained(jaxpr):
        joint = closed = jax.make_jaxpr(step)(*avals, cotangent)
    places = {id(x): i for i, x in enumerate(consts, used - len(consts))}
    pairs = zip(closed.consts, closed.jaxpr.constvars, strict=True)
    new = [(x, var.aval) for x, var in pairs if id(x) not in places]
    if closed.consts:
        places |= {id(x): i for i, (x, _) in enumerate(new, used)}
        inside = held_consts(closed.jaxpr.eqns)

        def opened(*inputs: Any) -> list[Any]:
            own = [held(x) if id(x) in inside else inputs[places[id(x)]] for x in closed.consts]
            return eval_jaxpr(closed.jaxpr, own, *inputs[:used], inputs[-1])

        joint = jax.make_jaxpr(opened)(*avals, *(aval for _, aval in new), cotangent)
    lean, _ = dce_jaxpr(joint.jaxpr, [True] * len(joint.out_avals), instantiate=True)
    return Program(loss, lean, parameters, flops(joint.jaxpr), jaxpr), [x for x, _ in new]
