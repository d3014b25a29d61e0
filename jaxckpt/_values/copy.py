"""Mapping a function over the arrays in any value."""

import copy
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, TypeVar

import jax

from jaxckpt._values.exchange import holders_of
from jaxckpt._values.snapshot import Snapshot

T = TypeVar("T")


def map_leaves(function: Callable[[Any], Any], value: T) -> T:
    """Like `jax.tree.map` over the JAX arrays in `value`, for any type, keeping order and sharing.

    Only the objects that lead to an array are copied.
    """
    if isinstance(value, jax.Array):
        return function(value)
    snapshot = Snapshot({"value": value}, code=False)
    arrays = [leaf for leaf in snapshot.leaves if isinstance(leaf, jax.Array)]
    holders = holders_of(snapshot.parts, arrays, lambda part: True)
    copied = {id(part.owner) for part in holders}
    memo = {key: obj for key, obj in snapshot.objects.items() if key not in copied}
    memo.update({id(array): function(array) for array in arrays})
    for owner, _, held in holders:
        if isinstance(owner, MappingProxyType):  # `deepcopy` refuses these.
            memo[id(owner)] = MappingProxyType(copy.deepcopy(held[0], memo))
    return copy.deepcopy(value, memo)
