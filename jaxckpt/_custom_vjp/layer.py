"""`custom_vjp`: from a call on Python values to a `DerivativeRule` on arrays.

The forward function runs once, where it is called and on the caller's own objects, with the traced
arrays in them exchanged for ones cut off from differentiation. So checkpoint policies and the
planner see its operations, and under an eager `jax.grad` it sees concrete values.
"""

import contextlib
import copy
import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.core import Tracer

from jaxckpt._base.private.traces import trace_of
from jaxckpt._custom_vjp.context import Context
from jaxckpt._custom_vjp.positions import Path, flatten
from jaxckpt._custom_vjp.primitives import Arrays
from jaxckpt._custom_vjp.results import by_name, pick
from jaxckpt._custom_vjp.rule import DerivativeRule, defer, zeros
from jaxckpt._values import Snapshot
from jaxckpt._values.exchange import Exchange

_Args = ParamSpec("_Args")
_Out = TypeVar("_Out")
_UserRule = TypeVar("_UserRule", bound=Callable[..., Any])


class custom_vjp(Generic[_Args, _Out]):
    """Makes a layer from a forward function `(ctx, *args, **kwargs)`, to be given a backward rule.

    The layer is called without `ctx`. Its arguments and its result may be any Python values. The
    floating-point arrays in the arguments are differentiated by the rule, at every order, and any
    that the function closes over by JAX.

    Examples:
        >>> @custom_vjp
        ... def scale(ctx, x, w, *, k=2):
        ...     ctx.save(x=x, w=w, k=k)
        ...     return x * w * k
        >>> @scale.backward
        ... def _(ctx, grad):
        ...     s = ctx.saved
        ...     return {"x": grad * s.w * s.k, "w": grad * s.x * s.k}
        >>> float(jax.grad(scale)(1.0, 5.0, k=3))
        15.0
    """

    def __init__(self, forward: Callable[Concatenate[Any, _Args], _Out]) -> None:
        signature = inspect.signature(forward)
        parameters = list(signature.parameters.values())
        if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
            raise TypeError(f"{forward!r} must take ctx as its first argument: def f(ctx, x, ...).")
        self.__name__ = type(forward).__name__
        functools.update_wrapper(self, forward, updated=())
        self.__signature__ = signature.replace(parameters=parameters[1:])
        self._rules: dict[str, Callable[..., Any]] = {"forward": forward}
        self._deferred = False

    @classmethod
    def deferred(
        cls, forward: Callable[Concatenate[Any, _Args], _Out]
    ) -> "custom_vjp[_Args, _Out]":
        """The same, for a forward function that does work for each gradient that is needed.

        It runs once JAX says what is differentiated, so `ctx.needs_grad` is exact there too, and
        all False in a plain call. It may be traced more than once, on copies of its arguments, so
        it must be pure, and get every traced array as an argument.
        """
        layer = cls(forward)
        layer._deferred = True
        return layer

    def backward(self, rule: _UserRule) -> _UserRule:
        """Sets the reverse-mode rule, `rule(ctx, grads)`.

        `grads` has the structure of the output. The rule returns a dict by argument name, or a
        tuple in order. Each gradient has its argument's structure and shapes, or is None for zero.
        """
        self._rules["backward"] = rule
        return rule

    def jvp(self, rule: _UserRule) -> _UserRule:
        """Sets the forward-mode rule, `rule(ctx, tangents)`, which is optional.

        `tangents` is a dict by argument name. The rule returns the structure of the output.
        """
        self._rules["jvp"] = rule
        return rule

    def __call__(self, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Out:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}(): {error}") from None
        bound.apply_defaults()
        return _LayerCall(self.__name__, self._rules, self._deferred).run(bound)


class _LayerCall:
    """What the rules need to know of one call. It holds no input, output or saved array."""

    def __init__(self, name: str, rules: dict[str, Callable[..., Any]], deferred: bool) -> None:
        self._name, self._rules, self._deferred = name, rules, deferred

    def run(self, bound: inspect.BoundArguments) -> Any:
        named, self._slots = _name_arguments(bound)
        self._signature = bound.signature
        inputs, self._arguments = flatten(named, _is_tracer)
        floats = [i for i, x in enumerate(inputs) if _is_float(x)]
        if not (self._deferred and floats):
            return self._run(named, self._needs(floats))
        outer = self._environment()
        if any(map(_is_tracer, outer.leaves)):
            raise TypeError(
                f"{self._name} is deferred, but it or one of its rules closes over a traced array. "
                "Pass that array as an argument."
            )
        outputs = self._defer(inputs)
        self._check_result(outer)
        return self._result.build(outputs)

    def _defer(self, inputs: Arrays) -> Arrays:
        def run(inputs: Arrays, wanted: Sequence[int]) -> Arrays:
            result = copy.copy(self)._run(self._arguments.build(inputs), self._needs(wanted))
            outputs, self._result = flatten(result, _is_array)
            return [*map(jnp.asarray, outputs)]

        return defer(run, inputs)

    def _again(self, operands: Arrays) -> list[Any]:
        outputs = copy.copy(self)._defer([operands[i] for i in self._inputs])
        return [outputs[i] for i in self._ruled]

    def _run(self, named: dict[str, Any], possible: dict[str, bool]) -> Any:
        """Runs the forward function, and attaches rules for the arguments that are `possible`."""
        inputs, self._arguments = flatten(named, _is_tracer)
        self._possible = possible
        if not any(possible.values()):
            return self._forward(named, Context(possible, {}))
        self._input_avals = [jax.typeof(x).to_tangent_aval() for x in inputs]
        self._differentiable = {
            str(path[0]): type(named[str(path[0])]) for path in flatten(named, _is_float)[1].paths
        }
        if "jvp" in self._rules:
            numbers, self._numbers = flatten(named, _is_number)
            self._number_avals = [jax.typeof(x) if _is_array(x) else None for x in numbers]

        outer = self._environment()
        self._closure = [x for x in outer.leaves if _is_tracer(x)]
        moving = {id(x): x for x in inputs if _is_float(x)}
        stopped = {key: _alias(lax.stop_gradient(x)) for key, x in moving.items()}
        with _exchanged({"": named}, [*moving.values()], [*stopped.values()], code=False):
            ctx = Context(self._possible, {})
            result = self._forward(named, ctx)
            outputs, self._result = flatten(result, _is_array)
            kept, self._saved, self._hidden = _read_saved(ctx, outer)
        self._check_result(outer)
        self._output_avals = [jax.typeof(jnp.asarray(x)) for x in outputs]
        self._ruled = [i for i, x in enumerate(outputs) if _is_float(x)]
        if not self._ruled:
            return self._result.build(outputs)

        seen = [stopped.get(id(x), x) for x in inputs]
        raw = [outputs[i] for i in self._ruled]
        known = {*map(id, seen), *map(id, raw), *outer.objects}
        self._made = [i for i, x in enumerate(kept) if _is_float(x) and id(x) not in known]
        self._kept = len(kept)
        head = [*raw, *(kept[i] for i in self._made)]
        self._inputs = range(len(head), len(head) + len(inputs))
        # A saved array that is both an input and an output counts as the input.
        position = {id(x): i for i, x in enumerate([*head, *seen])}
        operands = [*map(jnp.asarray, head), *inputs]
        for x in (*kept, *self._closure):
            if position.setdefault(id(x), len(operands)) == len(operands):
                operands.append(x)
        self._closure_at = [position[id(x)] for x in self._closure]
        names = zip(self._inputs, self._arguments.paths, strict=True)
        rule = DerivativeRule(
            self._name,
            len(raw),
            len(self._made),
            self._inputs,
            [*(position[id(x)] for x in kept), *self._closure_at],
            self._backward,
            self._jvp if "jvp" in self._rules else None,
            self._remake,
            frozenset(i for i, path in names if not possible[str(path[0])]),
            self._again if self._deferred else None,
        )
        attached = dict(zip(self._ruled, rule.apply(operands), strict=True))
        return self._result.build(attached.get(i, x) for i, x in enumerate(outputs))

    def _environment(self) -> Snapshot:
        """What the user's functions can reach besides the arrays in the arguments."""
        return Snapshot({"rules": self._rules, "arguments": self._arguments.rest})

    def _check_result(self, outer: Snapshot) -> None:
        opaque = Snapshot({"": self._result.rest}, known=outer.objects)
        if any(map(_is_float, opaque.leaves)):
            raise TypeError(
                f"{self._name} returns an array inside a function or another object that can't be "
                "rebuilt, where it would get no gradient. Return it in a container or an attribute."
            )

    def _needs(self, inputs: Sequence[int]) -> dict[str, bool]:
        wanted = {self._arguments.paths[i][0] for i in inputs}
        return {str(slot[0]): slot[0] in wanted for slot in self._slots}

    def _forward(self, named: dict[str, Any], ctx: Context) -> Any:
        args, kwargs = [], dict(named)
        for name, parameter in self._signature.parameters.items():
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                args.append(kwargs.pop(name))
            elif parameter.kind == parameter.VAR_POSITIONAL:
                args += kwargs.pop(name)
        return self._rules["forward"](ctx, *args, **kwargs)

    def _call_rule(self, kind: str, saved: Arrays, wanted: Sequence[int], argument: Any) -> Any:
        if kind not in self._rules:
            raise TypeError(f"{self._name} has no gradient. Give it a rule: @{self._name}.{kind}.")
        visible = len(self._saved.paths)
        ctx = Context(self._needs(wanted), self._saved.build(saved[:visible]))
        # Tracers in closures belong to the trace of the call, which may be over by now.
        roots = {"rules": self._rules, "saved": self._saved.rest}
        with _exchanged(roots, [*self._hidden, *self._closure], [*map(_alias, saved[visible:])]):
            return self._rules[kind](ctx, argument)

    def _backward(self, saved: Arrays, grads: Arrays, operands: Sequence[int]) -> list[Any]:
        wanted, label = [i - self._inputs.start for i in operands], f"{self._name}.backward"
        given = dict(zip(self._ruled, grads, strict=True))
        full = (
            given[i] if i in given else _no_gradient(a) for i, a in enumerate(self._output_avals)
        )
        result = self._call_rule("backward", saved, wanted, self._result.build(full))
        named = by_name(result, self._slots, self._differentiable, label)
        return [pick(named, self._arguments, i, self._input_avals[i], label, "") for i in wanted]

    def _jvp(self, saved: Arrays, tangents: Arrays, operands: Sequence[int]) -> list[Any]:
        wanted, label = [i - self._inputs.start for i in operands], f"{self._name}.jvp"
        given = {self._arguments.paths[i]: t for i, t in zip(wanted, tangents, strict=True)}
        full = (
            given[path] if path in given else 0 if aval is None else _no_gradient(aval)
            for path, aval in zip(self._numbers.paths, self._number_avals, strict=True)
        )
        result = self._call_rule("jvp", saved, wanted, self._numbers.build(full))
        avals = self._output_avals
        return [pick(result, self._result, i, avals[i], label, "output") for i in self._ruled]

    def _remake(self, operands: Arrays) -> list[Any]:
        named = self._arguments.build(operands[i] for i in self._inputs)
        roots = {"rules": self._rules, "arguments": self._arguments.rest}
        with _exchanged(roots, self._closure, [_alias(operands[i]) for i in self._closure_at]):
            outer, ctx = self._environment(), Context(self._possible, {})
            self._forward(named, ctx)
            kept = _read_saved(ctx, outer)[0]
        if len(kept) != self._kept:
            raise ValueError(
                f"{self._name} saved other arrays when it ran again for a second derivative. "
                "Make what it saves depend on its arguments alone."
            )
        return [kept[i] for i in self._made]


def _name_arguments(bound: inspect.BoundArguments) -> tuple[dict[str, Any], list[Path]]:
    """The arguments by name, with `**kwargs` spread out, and in order, with `*args` spread out."""
    named, slots = {}, []
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        spread = value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
        named.update(spread)
        if kind == inspect.Parameter.VAR_POSITIONAL and value:
            slots += [(name, i) for i in range(len(value))]
        else:
            slots += [(key,) for key in spread]
    return named, slots


def _read_saved(ctx: Context, outer: Snapshot) -> tuple[list[Any], Any, list[Any]]:
    """The saved arrays, their structure, and the last of them, which saved closures hold."""
    visible, structure = flatten(vars(ctx.saved), lambda x: isinstance(x, jax.Array))
    opaque = Snapshot({"": structure.rest}, known=outer.objects)
    hidden = [x for x in opaque.leaves if isinstance(x, jax.Array)]
    return [*visible, *hidden], structure, hidden


@contextlib.contextmanager
def _exchanged(roots: dict[str, Any], old: Arrays, new: Arrays, **options: Any) -> Iterator[None]:
    """Puts `new` in the places of `old` for a while. Other changes made meanwhile are kept."""

    def swap(old: Arrays, new: Arrays) -> None:
        if old:
            Exchange(Snapshot(roots, **options).parts, old).apply(new)

    swap(old, new)
    try:
        yield
    finally:
        swap(new, old)


def _alias(x: Any) -> Any:
    """The same array as an object that nothing else holds, so that it can be exchanged back."""
    return x if isinstance(x, Tracer) else jnp.copy(x)


def _no_gradient(aval: Any) -> Any:
    return None if jnp.issubdtype(aval.dtype, jax.dtypes.extended) else zeros(aval)


def _is_tracer(x: Any) -> bool:
    return bool((trace := trace_of(x)) and trace.is_valid())


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return jnp.issubdtype(x.dtype, jnp.number)
    return isinstance(x, jax.Array)


def _is_float(x: Any) -> bool:
    return _is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def _is_number(x: Any) -> bool:
    return _is_array(x) or (isinstance(x, numbers.Number) and not isinstance(x, bool))
