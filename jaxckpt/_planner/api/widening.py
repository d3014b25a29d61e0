"""`holomorphic` and `allow_int`, as gradients of a real loss of floating-point inputs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.program import positions_of

# As `jax.value_and_grad`: from a loss, argnums and has_aux to a function.
Differentiate = Callable[[Callable[..., Any], Any, bool], Callable[..., Any]]


def with_complex_output(differentiate: Differentiate) -> Differentiate:
    """JAX pulls back 1 + 0j through a holomorphic loss, as the gradient of its real part does."""

    def holomorphic(loss: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., Any]:
        @functools.wraps(loss)
        def real_part(*args: Any, **kwargs: Any) -> Any:
            result = loss(*args, **kwargs)
            value = result[0] if has_aux else result
            _check_complex("the loss", [value])
            return jnp.real(value), result

        def step(*args: Any, **kwargs: Any) -> Any:
            for i in positions_of(argnums, len(args)):
                _check_complex(f"args[{i}]", jax.tree.leaves(args[i]))
            (_, result), gradients = differentiate(real_part, argnums, True)(*args, **kwargs)
            return tuple(result) if has_aux else result, gradients

        return step

    return holomorphic


def _check_complex(what: str, leaves: list[Any]) -> None:
    for dtype in map(jnp.result_type, leaves):
        if not jnp.issubdtype(dtype, jnp.complexfloating):
            raise TypeError(
                f"With holomorphic=True, {what} must be complex, not {dtype}. Cast it, or leave "
                "holomorphic out."
            )


def with_integer_inputs(differentiate: Differentiate) -> Differentiate:
    """Integers, booleans and keys are held fixed, and get JAX's empty gradient, of dtype float0."""

    def allowing(loss: Callable[..., Any], argnums: Any, has_aux: bool) -> Callable[..., Any]:
        def step(*args: Any, **kwargs: Any) -> Any:
            positions = positions_of(argnums, len(args))
            leaves, tree = jax.tree.flatten(tuple(args[i] for i in positions))
            floats = {
                i: x
                for i, x in enumerate(leaves)
                if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
            }

            @functools.wraps(loss)
            def of_floats(floats: dict[int, Any], *others: Any, **kwargs: Any) -> Any:
                whole = tree.unflatten(floats.get(i, x) for i, x in enumerate(leaves))
                chosen = dict(zip(positions, whole, strict=True))
                return loss(*(chosen.get(i, x) for i, x in enumerate(others)), **kwargs)

            others = (None if i in positions else x for i, x in enumerate(args))
            result, found = differentiate(of_floats, 0, has_aux)(floats, *others, **kwargs)
            gradients = tree.unflatten(
                found[i] if i in found else np.zeros(jnp.shape(x), jax.dtypes.float0)
                for i, x in enumerate(leaves)
            )
            return result, gradients if isinstance(argnums, tuple) else gradients[0]

        return step

    return allowing
