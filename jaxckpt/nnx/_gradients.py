"""`value_and_grad` for NNX modules, within a budget.

The loss gets the caller's own modules. For the length of the trace their parameters hold the
planner's tracers, and the planner's capture writes back any other state that changed.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from jaxckpt import _planner
from jaxckpt._planner.api.gradients import deferral
from jaxckpt._values import substitute


def value_and_grad(
    loss: Callable[..., Any],
    *,
    budget: int | float | str | None = None,
    argnums: int | nnx.DiffState | Sequence[int | nnx.DiffState] = 0,
    has_aux: bool = False,
    device: Any = None,
) -> Callable[..., Any]:
    """As `nnx.value_and_grad`, within a memory budget.

    Args:
        loss: A function of modules and any other values, which may update the modules' state.
        budget: As for `jaxckpt.plan`. With none, `jaxckpt.nnx.jit` plans the gradient as part of
            the whole step, and anywhere else it is the plain gradient.
        argnums: The arguments to differentiate. For a module that means its `nnx.Param`s, unless
            an `nnx.DiffState` gives another filter.
        has_aux: Whether `loss` returns a pair of the loss and anything else.
        device: As for `jaxckpt.plan`.

    Raises:
        BudgetError: At the call, if no plan keeps the budget.

    Examples:
        >>> import jax.numpy as jnp
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> step = value_and_grad(lambda model, x: model(x).sum(), budget="1GiB")
        >>> loss, grads = step(model, jnp.ones((3, 2)))
        >>> grads["bias"][...]
        Array([3.], dtype=float32)
    """
    planned = functools.partial(
        _planner.value_and_grad, has_aux=has_aux, budget=budget, device=device
    )
    planned(loss)  # A bad budget is reported now.
    several = isinstance(argnums, Sequence)
    chosen = [_as_diff_state(x) for x in (argnums if several else [argnums])]

    @functools.wraps(loss)
    def step(*args: Any, **kwargs: Any) -> Any:
        if budget is None and deferral.value is None:
            return nnx.value_and_grad(loss, argnums=argnums, has_aux=has_aux)(*args, **kwargs)
        if kwargs and any(not 0 <= x.argnum < len(args) for x in chosen):
            bound = inspect.signature(loss).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        filters = _filters_by_position(chosen, len(args))
        parameters = {i: _parameters(args[i], wanted, i) for i, wanted in filters.items()}

        @functools.wraps(loss)
        def of_parameters(*traced: Any) -> Any:
            swaps, passed = [], list(args)
            for i, held in parameters.items():
                swaps += zip(_variables(held), _variables(traced[i]), strict=True)
                passed[i] = jax.tree.map(_node_or_traced, args[i], traced[i], is_leaf=_is_node)
            swaps = [(old, jax.tree.leaves(old), jax.tree.leaves(new)) for old, new in swaps]
            for variable, values, tracers in swaps:
                substitute(variable, values, tracers)
            result = loss(*passed, **kwargs)
            for variable, values, tracers in swaps:
                substitute(variable, tracers, values)
            return result

        positions, flat = tuple(parameters), map(parameters.get, range(len(args)))
        return planned(of_parameters, positions if several else positions[0])(*flat)

    return step


def _as_diff_state(argnum: Any) -> nnx.DiffState:
    if isinstance(argnum, nnx.DiffState):
        return argnum
    if not isinstance(argnum, int):
        raise TypeError(
            f"argnums holds {argnum!r}. Give integers or nnx.DiffState(argnum, filter)."
        )
    return nnx.DiffState(argnum, nnx.Param)


def _filters_by_position(chosen: Sequence[nnx.DiffState], count: int) -> Mapping[int, Any]:
    numbers = [x.argnum for x in chosen]
    if not all(-count <= i < count for i in numbers):
        raise TypeError(f"argnums={numbers} needs more arguments than the {count} given.")
    filters = {x.argnum % count: x.filter for x in chosen}
    if not filters or len(filters) < len(chosen):
        raise ValueError(f"argnums={numbers} must name at least one argument, and none twice.")
    return filters


def _is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _variables(tree: Any) -> list[Any]:
    return list(filter(_is_variable, jax.tree.leaves(tree, is_leaf=_is_variable)))


def _node_or_traced(original: Any, traced: Any) -> Any:
    return original if _is_node(original) else traced


def _parameters(argument: Any, wanted: Any, position: int) -> Any:
    """The argument with each module replaced by its selected state: the gradient's structure."""

    def select(x: Any) -> Any:
        if not isinstance(x, nnx.Pytree):
            return x
        state = nnx.state(x, wanted)
        for path, value in nnx.to_flat_state(state):
            if not _is_variable(value):
                raise TypeError(
                    f"args[{position}].{'.'.join(map(str, path))} is selected for differentiation, "
                    "but is a bare array. Wrap it in nnx.Param, or narrow the DiffState's filter."
                )
        return state

    return jax.tree.map(select, argument, is_leaf=_is_node)
