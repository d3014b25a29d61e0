"""`jit` for NNX: Flax's own `nnx.jit`, around a planned step.

`nnx.jit` splits the modules, calls a `jax.jit` of a pure function, and writes the changes back. We
let it do all of that, and exchange only the `jax.jit`. So sharing, changed attributes, tree mode
and `nnx.cached_partial` behave as they do in the Flax that is installed.
"""

import collections
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import jax
from flax import nnx
from flax.nnx import jit as flax_jit

from jaxckpt import _step
from jaxckpt.nnx._wrapper import exchange_jit

# Flax's `jit` doesn't take this one.
_ONLY_JAX = "compiler_options"


class JittedModuleStep:
    """A function of NNX objects that runs in a named memory. `jaxckpt.nnx.jit` makes it."""

    def __init__(
        self, fun: Callable[..., Any], limits: _step.Limits, options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, fun)
        options = limits.signature | dict(options)
        flax_options = {key: value for key, value in options.items() if key != _ONLY_JAX}
        self._flax: Any = flax_jit(fun, **flax_options)
        exchange_jit(self._flax, options, lambda *made: _Pure(limits.step(*made)))
        # Trainers such as Tunix's read this attribute of Flax's.
        self.jitted_fn = self._flax.jitted_fn

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the step, and updates the modules. Their state stays where the plan wants it."""
        with _step.Moves() as moves:
            try:
                return self._flax(*args, **kwargs)
            finally:
                # Flax writes nothing back after a failure, and in tree mode only what has changed.
                if moves.found:
                    _hold_in_new_places((args, kwargs), moves)

    def plan(self, /, *args: Any, **kwargs: Any) -> _step.StepPlan:
        """The plan. In its `in_shardings`, a module is a `nnx.State` of shardings."""
        traced = self._flax.trace(*args, **kwargs).traced
        return _step.with_shardings(traced.plan, _as_states(traced, args, kwargs))

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """The planned step, as `nnx.jit`'s `trace` gives it."""
        return self._flax.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """The planned step, as `nnx.jit`'s `lower` gives it. Compiled, it takes the modules."""
        return self._flax.lower(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result. Nothing is planned."""
        return self._flax.eval_shape(*args, **kwargs)


class _Pure:
    """What Flax calls in the place of a `jax.jit`. Its trace has the plan too."""

    def __init__(self, step: _step.JittedStep) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> "_Traced":
        return _Traced(self._step, args, kwargs)


class _Traced:
    """A trace, with its plan and the pure arguments that it was made for."""

    def __init__(
        self, step: _step.JittedStep, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._traced = step.trace(*args, **kwargs)
        self._step, self._args, self._kwargs = step, args, kwargs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)

    @property
    def plan(self) -> _step.StepPlan:
        return self._step.plan(*self._args, **self._kwargs)

    def dynamic(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._step.dynamic_arguments(tuple(args), kwargs)

    @property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self.dynamic(self._args, self._kwargs))


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _as_states(traced: _Traced, args: Any, kwargs: Any) -> Callable[[Sequence[Any]], Any]:
    """From each input's sharding to (args, kwargs) of them, with a `nnx.State` for each module."""
    leaves, tree = jax.tree.flatten(traced.dynamic(args, kwargs), is_leaf=_is_node)
    nodes = {i: x for i, x in enumerate(leaves) if _is_node(x)}
    state = nnx.state(nodes, graph=True)
    for i in nodes:
        leaves[i] = state[i] if i in state else nnx.State({})
    arrays, states = jax.tree.flatten(leaves)
    wanted, given = list(map(id, arrays)), list(map(id, traced.leaves))

    def arrange(shardings: Sequence[Any]) -> Any:
        # Flax's order of the inputs is its own affair, so they are found by identity.
        places = collections.defaultdict(collections.deque)
        for identity, sharding in zip(given, shardings, strict=True):
            places[identity].append(sharding)
        return tree.unflatten(states.unflatten([places[each].popleft() for each in wanted]))

    return arrange


def _hold_in_new_places(arguments: Any, moves: _step.Moves) -> None:
    nodes = [x for x in jax.tree.leaves(arguments, is_leaf=_is_node) if _is_node(x)]
    state = nnx.state(nodes, graph=True)
    if any(moves.now(x) is not x for x in jax.tree.leaves(state)):
        nnx.update(nodes, jax.tree.map(moves.now, state))


@overload
def jit(fun: Callable[..., Any], **options: Any) -> JittedModuleStep: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], JittedModuleStep]: ...
def jit(fun: Callable[..., Any] | None = None, **options: Any) -> Any:
    """As `nnx.jit`, with a limit on all that the step holds on each device.

    Donate the model and the optimizer, or the step holds both their old and new state. State that
    the step doesn't change is never copied.

    Args:
        fun: The step.
        **options: Those of `nnx.jit`, such as `donate_argnums` and `graph`, and those of
            `jaxckpt.jit`, such as `memory`.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt, optax
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
        >>> @jaxckpt.nnx.jit(memory="1GiB", donate_argnums=(0, 1))
        ... def step(model, optimizer, x):
        ...     loss, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
        ...     optimizer.update(model, grads)
        ...     return loss
        >>> loss = step(model, optimizer, jnp.ones((3, 2)))
        >>> int(optimizer.step[...])
        1
    """
    limits, options = _step.Limits.split(options)
    wrap = functools.partial(JittedModuleStep, limits=limits, options=options)
    return wrap if fun is None else wrap(fun)
