"""Pytrees that stand in for the user's.

A user's pytree may check or convert its fields when it is built, as an xarray does. So it is only
ever rebuilt from arrays or tracers. Wherever JAX would put something else in it, such as a shape or
a sharding, it gets one of these in its place.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax

Path = tuple[Any, ...]


class _WholePath(tuple[Any, ...]):
    """A whole path, as one key."""

    def __str__(self) -> str:
        return jax.tree_util.keystr(self)


def flatten_with_paths(tree: Any) -> tuple[list[Path], list[Any], Any]:
    """A tree's key paths, leaves and structure. A stand-in has its original's paths."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    paths = [
        tuple(step for key in path for step in (key if isinstance(key, _WholePath) else [key]))
        for path, _ in pairs
    ]
    return paths, [leaf for _, leaf in pairs], structure


@jax.tree_util.register_pytree_with_keys_class
class WithPaths:
    """Leaves with the paths that they had, so that JAX's errors name them as the user would."""

    def __init__(self, paths: Iterable[Path], leaves: Iterable[Any]) -> None:
        self._paths, self._leaves = tuple(paths), list(leaves)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return list(zip(map(_WholePath, self._paths), self._leaves, strict=True)), self._paths

    @classmethod
    def tree_unflatten(cls, paths: Iterable[Path], leaves: Iterable[Any]) -> Self:
        return cls(paths, leaves)


@jax.tree_util.register_pytree_with_keys_class
class Filtered:
    """A tree of which only some leaves are traced. The others become part of its structure.

    Examples:
        >>> model = Filtered.of({"activation": abs, "w": 2.0}, lambda x: isinstance(x, float))
        >>> jax.tree.map(lambda w: w + 1, model).value()
        {'activation': <built-in function abs>, 'w': 3.0}
    """

    def __init__(self, rest: tuple[Any, Any], traced: Sequence[Any], original: Any = None) -> None:
        self._rest, self._traced, self._original = rest, traced, original

    @classmethod
    def of(cls, tree: Any, is_traced: Callable[[Any], bool]) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        traced, static = [], []
        for position, leaf in enumerate(leaves):
            if is_traced(leaf):
                traced.append(leaf)
            else:
                # With the type, 1, 1.0 and True are three structures.
                static.append((position, type(leaf), leaf))
        return cls((structure, tuple(static)), traced, tree)

    @property
    def static(self) -> tuple[Any, ...]:
        return tuple(leaf for _, _, leaf in self._rest[1])

    def value(self) -> Any:
        """The tree itself."""
        structure, static = self._rest
        leaves = list(self._traced)
        for position, _, leaf in static:
            leaves.insert(position, leaf)
        return structure.unflatten(leaves)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._traced, self._rest

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        if self._original is None:
            keys = list(map(jax.tree_util.SequenceKey, range(len(self._traced))))
        else:
            static = {position for position, _, _ in self._rest[1]}
            paths = enumerate(flatten_with_paths(self._original)[0])
            keys = [_WholePath(path) for position, path in paths if position not in static]
        return list(zip(keys, self._traced, strict=True)), self._rest

    @classmethod
    def tree_unflatten(cls, rest: tuple[Any, Any], traced: Sequence[Any]) -> Self:
        return cls(rest, traced)
