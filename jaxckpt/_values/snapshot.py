"""A record of what every object reachable from some roots holds."""

import collections
import operator
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from jaxckpt._values import kinds
from jaxckpt._values.code import homes_of, is_user_module, names_in

# The methods that `dataclasses` writes, which mention every field.
_GENERATED = frozenset({"__init__", "__eq__", "__hash__", "__repr__"})


class Part(NamedTuple):
    """What one part of an object held when it was read."""

    owner: Any
    kind: kinds.Holder
    held: kinds.Held


class Snapshot:
    """Records the objects reachable from `roots`, to find, undo and redo changes to them.

    It follows items, attributes, closures, and the classes and globals that the user's code names.

    Args:
        roots: The values to start from, by the names that error messages give them. The dict is
            recorded too, so that a root can be exchanged.
        parents: For some types, the attributes that lead to enclosing objects. They are followed
            only if the user's code mentions `parent`.
        code: Whether functions, classes and modules are entered.
        known: The ids of objects that are not entered.

    Attributes:
        parts: Each part of each object.
        leaves: The arrays, refs and stamps, once each, nearest to the roots first.
        objects: Everything that was entered, by id.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        *,
        parents: Mapping[type, Sequence[str]] | None = None,
        code: bool = True,
        known: Container[int] = (),
    ) -> None:
        self.roots = roots
        self.parts: list[Part] = []
        self.leaves: list[Any] = []
        self.objects: dict[int, Any] = {}
        self._homes, self._parents, self._code = homes_of(roots.values()), parents or {}, code
        self._namespaces: set[int] = set()
        self._modules: list[dict[str, Any]] = []
        self._deferred: list[Any] = []
        self._names: dict[str, None] = {}
        queue: list[Any] = [roots]
        while queue:
            self._walk(queue, known)
            # Any function may have been handed any module.
            named = (m[name] for m in self._modules for name in self._names if name in m)
            deferred = self._deferred if "parent" in self._names else ()
            queue = [x for x in (*named, *deferred) if self._is_unseen(x, known)]

    def _is_unseen(self, obj: Any, known: Container[int]) -> bool:
        return (
            type(obj) not in kinds.SCALARS and id(obj) not in self.objects and id(obj) not in known
        )

    def _walk(self, queue: list[Any], known: Container[int]) -> None:
        objects, parts, parents = self.objects, self.parts, tuple(self._parents)
        for obj in queue:
            cls = type(obj)
            if cls in kinds.SCALARS or id(obj) in objects or id(obj) in known:
                continue
            objects[id(obj)] = obj
            if not self._code and issubclass(cls, type | FunctionType | ModuleType):
                continue
            if issubclass(cls, type):
                watched = is_user_module(getattr(obj, "__module__", ""), self._homes)
                its_kinds = (kinds.CLASS, kinds.BASES) if watched else ()
            elif issubclass(cls, ModuleType):
                if self._watch_globals(vars(obj)):
                    self._modules.append(vars(obj))
                continue
            else:
                its_kinds = kinds.kinds_of(cls)
            for kind in its_kinds:
                if kind is kinds.LEAF:
                    self.leaves.append(obj)
                    continue
                held = kind.read(obj)
                parts.append(Part(obj, kind, held))
                if kind is kinds.INSTANCE_DICT and parents and issubclass(cls, parents):
                    queue += self._attributes_to_follow(obj, *held)
                elif not kind.by_value and not kinds.SCALARS.issuperset(map(type, held)):
                    queue += held
            if cls is FunctionType and self._watch_globals(obj.__globals__):
                names = names_in(obj.__code__)
                if obj.__code__.co_filename != "<string>" or obj.__name__ not in _GENERATED:
                    self._names.update(dict.fromkeys(names))
                queue += map(obj.__globals__.get, names)
                queue += map(sys.modules.get, names)  # An import inside the function.

    def _watch_globals(self, namespace: dict[str, Any]) -> bool:
        if not is_user_module(namespace.get("__name__"), self._homes):
            return False
        if id(namespace) not in self._namespaces:
            self._namespaces.add(id(namespace))
            self.parts.append(Part(namespace, kinds.GLOBALS, kinds.GLOBALS.read(namespace)))
        return True

    def _attributes_to_follow(self, obj: Any, attributes: dict[str, Any]) -> list[Any]:
        self.objects[id(attributes)] = attributes
        self.parts.append(Part(attributes, kinds.DICT, kinds.DICT.read(attributes)))
        upward = [n for cls, names in self._parents.items() if isinstance(obj, cls) for n in names]
        self._deferred += map(attributes.get, upward)
        return [value for name, value in attributes.items() if name not in upward]

    def changes(self) -> list[tuple[Part, Part]]:
        """Each part that has changed: as it was, and as it is."""
        found = []
        for part in self.parts:
            owner, kind, held = part
            if kind.rebuild is None:
                now = kind.read(owner)
                same = operator.eq if kind.by_value else operator.is_
                if len(now) != len(held) or not all(map(same, now, held)):
                    found.append((part, Part(owner, kind, now)))
        return found

    def restore(self) -> list[Part]:
        """Undoes the changes, and returns the changed parts as they were just before."""
        changes = self.changes()
        write(before for before, _ in changes)
        return [after for _, after in changes]

    def additions(self, result: Any, changes: Sequence[tuple[Part, Part]]) -> "Snapshot":
        """A snapshot of what is new in `result` and in the changed parts, and of those parts."""
        added = []
        for before, after in changes:
            if not after.kind.by_value:
                old = set(map(id, before.held))
                added += [value for value in after.held if id(value) not in old]
        new = Snapshot({"result": result, "": added}, parents=self._parents, known=self.objects)
        new.parts += [after for _, after in changes]
        return new

    def again(self) -> "Snapshot":
        """A snapshot of the same roots as they are now."""
        return Snapshot(self.roots, parents=self._parents)

    def path(self, target: Any) -> str:
        """How the roots lead to an object now, such as `args[0].cache['k']`."""
        now = self.again()
        by_owner = collections.defaultdict(list)
        for part in now.parts:
            by_owner[id(part.owner)].append(part)
        modules = [p.owner for p in now.parts if p.kind is kinds.GLOBALS]
        seen = set()
        for starts in (self.roots.items(), [(m.get("__name__", ""), m) for m in modules]):
            queue = [(name, obj, False) for name, obj in starts]
            for path, obj, is_attributes in queue:
                if obj is target:
                    return path.replace(".cell_contents", "")
                if id(obj) not in seen:
                    seen.add(id(obj))
                    for _, kind, held in by_owner[id(obj)]:
                        label = (kinds.GLOBALS if is_attributes else kind).label
                        queue += [
                            (path + label(obj, held, i), value, kind is kinds.INSTANCE_DICT)
                            for i, value in enumerate(held)
                        ]
        return f"a {type(target).__name__}"


def write(parts: Iterable[Part]) -> None:
    """Makes each part that can be written hold what it held when it was read."""
    for owner, kind, held in parts:
        if kind.write is not None:
            kind.write(owner, kind.read(owner), held)
