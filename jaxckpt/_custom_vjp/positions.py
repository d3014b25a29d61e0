"""The positions of the arrays in any value.

A gradient belongs to a position, not to an object: `[x, x]` has two. So unlike a `Snapshot`, this
reads a value as a tree. Unlike a pytree, it keeps key order and looks into plain objects.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt._values.kinds import LEAF, kinds_of

Path = tuple[Hashable, ...]
_CODE = (type, FunctionType, ModuleType)
_Build = Callable[[Iterator[Any]], Any]


@dataclasses.dataclass(frozen=True)
class Structure:
    """A value without its leaves.

    Attributes:
        paths: The keys that lead to each leaf.
        sizes: The length of each list or tuple on those paths.
        rest: The parts that hold no leaf, and are shared with every rebuilt value.
    """

    paths: list[Path]
    sizes: dict[Path, int]
    rest: list[Any]
    _build: _Build

    def build(self, leaves: Iterable[Any]) -> Any:
        """A value of this structure with other leaves."""
        return self._build(iter(leaves))


class _Attribute(str):
    """A key that is written `.name`. It equals the string, so a dict can stand for an object."""


class _Shape(NamedTuple):
    """How to rebuild one node, given all its children."""

    make: Callable[[dict[Any, Any]], Any]
    fixed: dict[Any, Any]
    builders: dict[Any, _Build]

    def __call__(self, leaves: Iterator[Any]) -> Any:
        return self.make(self.fixed | {key: build(leaves) for key, build in self.builders.items()})


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Structure]:
    """Lists the leaves of `value`, once for each position."""
    leaves, paths, sizes, rest = [], [], {}, []
    closed: dict[int, Any] = {}  # Nodes that hold no leaf, or that are being read.

    def read(node: Any, path: Path) -> _Build | None:
        if is_leaf(node):
            leaves.append(node)
            paths.append(path)
            return next
        if id(node) in closed:
            return None
        closed[id(node)] = node
        items = children(node) or {}
        start = len(rest)
        builders = {key: read(child, (*path, key)) for key, child in items.items()}
        builders = {key: build for key, build in builders.items() if build is not None}
        if not builders:
            rest[start:] = [node]
            return None
        del closed[id(node)]
        if isinstance(node, list | tuple):
            sizes[path] = len(node)
        return _Shape(_maker(node), items | dict.fromkeys(builders), builders)

    build = read(value, ())
    found = leaves.copy()
    # `read` refers to itself, so what it holds would outlive this call.
    leaves.clear()
    closed.clear()
    if build is None:
        return found, Structure(paths, sizes, rest, lambda _: rest[0])
    return found, Structure(paths, sizes, rest, build)


def children(node: Any) -> dict[Any, Any] | None:
    """What a container or object holds, by key, index or attribute. None for anything else."""
    if isinstance(node, dict | MappingProxyType):
        return dict(node)
    if isinstance(node, list | tuple | collections.deque):
        return dict(enumerate(node))
    if isinstance(node, (*_CODE, np.ndarray)) or kinds_of(type(node)) in ((), (LEAF,)):
        return None
    if jax.tree_util.is_tree_node(type(node)):
        return {_key(path[0]): child for path, child in _one_level(node)[0]}
    slots = (
        slot.__name__
        for base in type(node).__mro__
        if "__slots__" in vars(base)
        for slot in vars(base).values()
        if isinstance(slot, MemberDescriptorType)
    )
    names = [*getattr(node, "__dict__", ()), *slots]
    return {_Attribute(name): getattr(node, name) for name in names if hasattr(node, name)}


def describe(name: str, path: Path) -> str:
    """Writes a path as Python would reach it."""
    return name + "".join(f".{k}" if isinstance(k, _Attribute) else f"[{k!r}]" for k in path)


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)


def _key(key: Any) -> Hashable:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return _Attribute(key.name)
    return getattr(key, "key", getattr(key, "idx", key))


def _maker(node: Any) -> Callable[[dict[Any, Any]], Any]:
    """A function from children to a node like this one, which holds none of its own."""
    cls = type(node)
    if isinstance(node, tuple):
        return lambda items: tuple.__new__(cls, items.values())
    if isinstance(node, MappingProxyType):
        return MappingProxyType
    if not isinstance(node, dict | list | collections.deque) and jax.tree_util.is_tree_node(cls):
        treedef = _one_level(node)[1]
        return lambda items: treedef.unflatten(items.values())
    put: Any = cls.__setitem__ if isinstance(node, dict | list | collections.deque) else _set

    def refill(shell: Any, items: dict[Any, Any]) -> Any:
        new = copy.copy(shell)
        for key, child in items.items():
            put(new, key, child)
        return new

    empty = refill(node, dict.fromkeys(children(node) or ()))
    return lambda items: refill(empty, items)


def _set(node: Any, name: str, value: Any) -> None:
    object.__setattr__(node, str(name), value)
