"""A layer's forward-mode rule. Autodiff stores nothing in that mode, so it needs no improving."""

from collections.abc import Callable, Mapping
from typing import Any

import jax


def by_autodiff(
    fun: Callable[..., Any], ctx: Any, tangents: Mapping[str, Any], /, **arguments: Any
) -> Any:
    """The tangents of `fun(**arguments)`, given those that a `custom_vjp`'s jvp rule gets."""
    moving = {name: value for name, value in arguments.items() if ctx.needs_grad[name]}
    given = {name: tangents[name] for name in moving}
    return jax.jvp(lambda moving: fun(**arguments | moving), (moving,), (given,))[1]
