"""Naming the NNX and Equinox modules that a trace runs through, as Linen names its own.

Such a module doesn't know what its parent calls it, and has no hook. So calls are watched with
`sys.setprofile`, which changes no class and no other thread, and each method runs in a
`jax.named_scope` of its module's path. The path is found by identity, from the outermost module.

A transform hands its function a copy of a module, and JAX may reuse the trace for the next one. So
a scope opens where the original is handed over, and is relative to the scope around it. A copy
that can't be traced back gets the path that the modules of its class share, such as "layers/*".
"""

import collections
import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax

from jaxckpt._base.private.classes import is_equinox_wrapper
from jaxckpt._base.sources import MODULE_SCOPE, is_library, is_tracer

_Path = tuple[str, ...]
# These return at each yield, in an order that scopes can't follow.
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@contextlib.contextmanager
def naming_modules() -> Iterator[None]:
    """Names the modules that are called in the block, unless a profiler is at work.

    Inside another such block, it starts afresh: a gradient's paths start from its own model.
    """
    frameworks = filter(None, map(sys.modules.get, ("flax.nnx", "equinox")))
    bases = tuple(framework.Module for framework in frameworks)
    outer = sys.getprofile()
    is_profiled = outer is not None and not isinstance(getattr(outer, "__self__", None), _Watcher)
    if not bases or is_profiled:
        yield
        return
    watcher = _Watcher(bases)
    sys.setprofile(watcher.notice)
    try:
        yield
    finally:
        sys.setprofile(outer)
        while watcher.calls:
            watcher.leave()


class _ModuleCall(NamedTuple):
    frame: FrameType
    path: _Path
    scope: Any


class _Roles(NamedTuple):
    """How a function may get a module: as the `self` of a public method, or among its `*args`."""

    is_method: bool
    varargs: str | None


_NO_ROLE = _Roles(False, None)
_JAX = os.path.join(os.path.dirname(jax.__file__), "")


def _roles_of(code: CodeType) -> _Roles:
    if code.co_flags & _RESUMABLE:
        return _NO_ROLE
    is_public = code.co_name[0] != "_" or code.co_name == "__call__"
    has_self = code.co_argcount > 0 and code.co_varnames[0] == "self"
    is_method = is_public and has_self and not code.co_filename.startswith(_JAX)
    if code.co_flags & inspect.CO_VARARGS:
        return _Roles(is_method, code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return _Roles(True, None) if is_method else _NO_ROLE


class _Watcher:
    def __init__(self, bases: tuple[type, ...]) -> None:
        self.calls: list[_ModuleCall] = []
        self._bases = bases
        # Holding each module keeps its id from being used again.
        self._known: dict[int, tuple[Any, _Path]] = {}
        self._paths: dict[type, dict[_Path, None]] = collections.defaultdict(dict)
        # Hashing a function's code is slow, so it is known by its id too.
        self._roles: dict[int, _Roles] = {}
        self._codes: list[CodeType] = []
        self._holders: dict[tuple[int, ...], _Path] = {}

    def notice(self, frame: FrameType, event: str, _: Any) -> None:
        # This runs a million times in a large trace, nearly always for JAX's own functions.
        if event == "call":
            code = frame.f_code
            if (roles := self._roles.get(id(code))) is None:
                roles = self._roles[id(code)] = _roles_of(code)
                self._codes.append(code)
            if roles is not _NO_ROLE:
                self._called(frame, roles)
        elif event == "return" and self.calls and self.calls[-1].frame is frame:
            self.leave()

    def _called(self, frame: FrameType, roles: _Roles) -> None:
        own = frame.f_locals.get("self") if roles.is_method else None
        if own is not None and self._is_module(own):
            if id(own) not in self._known:
                self._find(own, frame)
            self._enter(frame, self._known[id(own)][1])
        elif roles.varargs:
            given = frame.f_locals.get(roles.varargs)
            values = (own, *given) if type(given) is tuple else (own,)
            if any(issubclass(kind, self._bases) for kind in set(map(type, values))):
                self._hand_over(frame, values)

    def leave(self) -> None:
        self.calls.pop().scope.__exit__(None, None, None)

    @property
    def _here(self) -> _Path:
        return self.calls[-1].path if self.calls else ()

    def _is_inside(self, path: _Path) -> bool:
        return path[: len(self._here)] == self._here

    def _enter(self, frame: FrameType, path: _Path) -> None:
        if path != self._here:
            steps = path[len(self._here) :] if self._is_inside(path) else ("", *path)
            scope = jax.named_scope(f"{MODULE_SCOPE}{len(self.calls)}:{'/'.join(steps)}")
            scope.__enter__()
            self.calls.append(_ModuleCall(frame, path, scope))

    def _hand_over(self, frame: FrameType, values: Sequence[Any]) -> None:
        """A call that is given one submodule, as a transform is, belongs to that module."""
        given = [m for x in values if issubclass(type(x), self._bases) for _, m in self._within(x)]
        if given and not self._known:
            self._find(given[0], frame)
        known = (self._known[id(m)][1] for m in given if id(m) in self._known)
        # Equinox's transforms copy a module as they wrap it, but not its arrays.
        wrapped = (self._holders.get(_array_ids(x)) for x in values[:1])
        paths = {path for path in (*known, *wrapped) if path and self._is_inside(path)}
        if len(paths) == 1:
            self._enter(frame, paths.pop())

    def _find(self, module: Any, frame: FrameType) -> None:
        """Learns a module's path from the variables of the user's functions that led to it."""
        callers, caller = [], frame.f_back
        while caller and not is_tracer(caller.f_code.co_filename):
            if not is_library(caller.f_code.co_filename):
                callers.append(caller)
            caller = caller.f_back
        for caller in reversed(callers):
            for name, value in list(caller.f_locals.items()):
                for steps, found in self._within(value):
                    self._adopt(found, (name, *steps), is_listed=bool(steps))
        self._adopt(module, (type(module).__name__,), is_listed=False)

    def _adopt(self, module: Any, name: _Path, *, is_listed: bool) -> None:
        if id(module) in self._known:
            return
        alike = [path for path in self._paths[type(module)] if self._is_inside(path)]
        if is_listed and not self.calls:
            path = name
        elif self._here in alike:
            path = self._here
        elif len(set(map(len, alike))) == 1:
            path = tuple(s[0] if len(set(s)) == 1 else "*" for s in zip(*alike, strict=True))
        else:
            # The first module is the model, and paths start below it, as those of its state do.
            path = (*self._here, *name) if self._known else ()
        queue = [(path, module)]
        for path, found in queue:
            if id(found) not in self._known:
                self._known[id(found)] = found, path
                self._paths[type(found)][path] = None
                if arrays := _array_ids(found):
                    self._holders.setdefault(arrays, path)
                queue += [((*path, *steps), m) for steps, m in self._within(_attributes(found))]

    def _is_module(self, x: Any) -> bool:
        return issubclass(type(x), self._bases) and not is_equinox_wrapper(x)

    def _within(self, value: Any, depth: int = 4) -> Iterator[tuple[_Path, Any]]:
        """The outermost modules in a value, each with its keys. Containers may be cyclic."""
        if self._is_module(value):
            yield (), value
        elif depth and issubclass(type(value), self._bases):
            for held in _attributes(value).values():
                yield from (((), module) for _, module in self._within(held, depth - 1))
        elif depth and issubclass(type(value), list | tuple | dict):
            for key, held in value.items() if isinstance(value, dict) else enumerate(value):
                for steps, module in self._within(held, depth - 1):
                    yield (str(key), *steps), module


def _array_ids(x: Any) -> tuple[int, ...]:
    equinox = sys.modules.get("equinox")
    if equinox is None or not issubclass(type(x), equinox.Module):
        return ()
    return tuple(id(leaf) for leaf in jax.tree.leaves(x) if isinstance(leaf, jax.Array))


def _attributes(module: Any) -> dict[str, Any]:
    return getattr(module, "__dict__", {})
