"""Putting other values in the place of some leaves, wherever they are held."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt._values.snapshot import Part, Snapshot


def holders_of(
    parts: Sequence[Part], values: Sequence[Any], climb: Callable[[Part], bool]
) -> list[Part]:
    """The parts that hold `values`, and those that hold the owner of a part that passes `climb`."""
    holders = collections.defaultdict(list)
    if values:
        for part in parts:
            for value in part.held:
                holders[id(value)].append(part)
    queue, found = list(values), {}
    for value in queue:
        for part in holders.pop(id(value), ()):
            if id(part) not in found:
                found[id(part)] = part
                if climb(part):
                    queue.append(part.owner)
    return list(found.values())


class Exchange:
    """Finds the parts that hold `leaves`, directly or inside immutable objects.

    Mutable objects are changed in place, and so keep their identity. Immutable ones are rebuilt.
    """

    def __init__(self, parts: Sequence[Part], leaves: Sequence[Any]) -> None:
        self._leaves = leaves
        holders = holders_of(parts, leaves, lambda part: part.kind.rebuild is not None)
        self._mutable = [part for part in holders if part.kind.write]
        self._immutable = {id(part.owner): part for part in holders if part.kind.rebuild}
        self._sealed = [owner for owner, kind, _ in holders if not (kind.write or kind.rebuild)]

    def check(self, roots: dict[str, Any]) -> None:
        """Refuses a leaf in an object that can be neither changed nor rebuilt."""
        if self._sealed:
            holder = self._sealed[0]
            raise TypeError(
                f"{Snapshot(roots).path(holder)} is a {type(holder).__name__} that holds a traced "
                "array, and Python gives no way to put the array's value in its place. "
                "Use a list, dict or ordinary object instead."
            )

    def apply(self, values: Sequence[Any]) -> None:
        """Puts each of `values` in the place of the leaf at the same position."""
        new = dict(zip(map(id, self._leaves), values, strict=True))
        stack = list(self._immutable.values())
        while stack:
            owner, kind, held = stack[-1]
            inner = [id(x) for x in held if id(x) in self._immutable and id(x) not in new]
            if inner:
                stack += [self._immutable[key] for key in inner]
                continue
            stack.pop()
            if id(owner) not in new:
                assert kind.rebuild is not None
                new[id(owner)] = kind.rebuild(owner, [new.get(id(x), x) for x in held])
        for owner, kind, _ in self._mutable:
            # Read again, because a host callback may have added to the object since.
            held = kind.read(owner)
            assert kind.write is not None
            kind.write(owner, held, [new.get(id(x), x) for x in held])


def substitute(holder: Any, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Changes a mutable object in place, to hold each of `new` wherever it holds one of `old`."""
    Exchange(Snapshot({"holder": holder}, code=False).parts, old).apply(new)
