"""`value_and_grad` for NNX modules, within a budget."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jaxckpt import _planner


def value_and_grad(
    loss: Callable[..., Any],
    *,
    budget: int | float | str | None = None,
    argnums: int | nnx.DiffState | Sequence[int | nnx.DiffState] = 0,
    has_aux: bool = False,
    device: Any = None,
    **options: Any,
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
        **options: Those of `jaxckpt.value_and_grad`, such as `skip_masked`.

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
    several = isinstance(argnums, Sequence)
    chosen = [_as_diff_state(x) for x in (argnums if several else [argnums])]
    planned = _planner.value_and_grad(
        loss, chosen if several else chosen[0], has_aux, budget=budget, device=device, **options
    )

    @functools.wraps(loss)
    def step(*args: Any, **kwargs: Any) -> Any:
        if kwargs and any(not 0 <= x.argnum < len(args) for x in chosen):
            bound = inspect.signature(loss).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return planned(*args, **kwargs)

    return step


def _as_diff_state(argnum: Any) -> nnx.DiffState:
    if isinstance(argnum, nnx.DiffState):
        return argnum
    if not isinstance(argnum, int):
        raise TypeError(
            f"argnums holds {argnum!r}. Give integers or nnx.DiffState(argnum, filter)."
        )
    return nnx.DiffState(argnum, nnx.Param)
