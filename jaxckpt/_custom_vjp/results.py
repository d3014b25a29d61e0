"""Reading what a user's rule returns."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.core import Tracer

from jaxckpt._custom_vjp.positions import Path, Structure, children, describe
from jaxckpt._custom_vjp.rule import vary, zeros


def by_name(
    result: Any, slots: Sequence[Path], differentiable: Mapping[str, type], rule: str
) -> dict[str, Any]:
    """A backward rule's gradients by argument name, however it returned them.

    Args:
        result: A dict by name, a tuple in order, or the gradient of the only array argument.
        slots: Each argument in order: its name, and its index if it is one of `*args`.
        differentiable: The type of each argument that holds floating-point arrays.
        rule: The rule's name, for errors.
    """
    names = list(dict.fromkeys(str(slot[0]) for slot in slots))
    only = next(iter(differentiable)) if len(differentiable) == 1 else None
    if result is None:
        raise TypeError(f"{rule} returned None. Return the gradients of {list(differentiable)}.")
    if type(result) is dict:
        unknown = [key for key in result if key not in names]
        if not unknown:
            return result
        if only is None or issubclass(differentiable[only], jax.Array | Tracer):
            raise ValueError(
                f"{rule} returned a gradient for {unknown}. The arguments are {names}."
            )
    elif type(result) is tuple or (
        type(result) is list and not (only and issubclass(differentiable[only], list | tuple))
    ):
        least = 1 + max(i for i, slot in enumerate(slots) if slot[0] in differentiable)
        if least <= len(result) <= len(slots):
            found: dict[Any, Any] = {}
            for (name, *index), gradient in zip(slots, result, strict=False):
                found[name] = [*found.get(name, ()), gradient] if index else gradient
            return found
        if only is None or not issubclass(differentiable[only], list | tuple):
            raise _miscounted(len(result), slots, rule)
    if only is None:
        raise _miscounted(1, slots, rule)
    return {only: result}


def _miscounted(count: int, slots: Sequence[Path], rule: str) -> ValueError:
    arguments = ", ".join(describe(str(name), tuple(index)) for name, *index in slots)
    gradients = "gradient" if count == 1 else "gradients"
    return ValueError(
        f"{rule} returned {count} {gradients} for the arguments ({arguments}). "
        "Return one for each, None where there is none, or a dict by name."
    )


def pick(result: Any, structure: Structure, index: int, aval: Any, rule: str, root: str) -> Any:
    """The derivative in `result` of one leaf of `structure`, checked and given the leaf's type.

    With an empty `root`, the first key of each path is an argument's name.
    """
    path = structure.paths[index]

    def at(depth: int) -> str:
        return describe(root, path[:depth]) if root else describe(str(path[0]), path[1:depth])

    for depth, key in enumerate(path):
        if result is None:
            break
        items, size = children(result), structure.sizes.get(path[:depth])
        if items is None or (size is not None and len(items) != size):
            given = type(result).__name__ + ("" if items is None else f" of {len(items)}")
            wanted = "its structure" if size is None else f"{size} items"
            raise ValueError(f"{rule} returned a {given} for {at(depth)}, but must give {wanted}.")
        if key not in items:
            warnings.warn(
                f"{rule} returned nothing for {at(depth + 1)}, which is being differentiated, so "
                "it counts as zero. Return None for it if that is meant.",
                stacklevel=2,
            )
        result = items.get(key)
    if result is None or getattr(result, "dtype", None) == jax.dtypes.float0:
        return zeros(aval)
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(
            f"{rule} returned a {type(result).__name__} for {at(len(path))}, not an array or None."
        )
    array = jnp.asarray(result)
    if array.shape != aval.shape:
        raise ValueError(
            f"{rule} returned shape {array.shape} for {at(len(path))}, which has shape "
            f"{aval.shape}. If it was broadcast, sum its gradient over the added axes."
        )
    if not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        array = array.real
    # Under shard_map, each device has only its share of a replicated input's gradient.
    shared = jax.typeof(array).manual_axis_type.varying - aval.manual_axis_type.varying
    array = lax.psum(array, tuple(sorted(shared))) if shared else array
    return vary(array.astype(aval.dtype), aval)
