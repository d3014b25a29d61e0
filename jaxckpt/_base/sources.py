"""Where in the user's code an equation came from.

An origin is an equation's `source_info`, paired with the origin of the call that it is in, or None.
"""

import contextlib
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util

from jaxckpt._base.private import stacks

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = os.path.join(_PACKAGE, "models", "")
_COMMAND = os.path.join(_PACKAGE, "_cli", "")
_LIBRARIES = (_PACKAGE, os.path.dirname(jax.__file__) + os.sep, sysconfig.get_path("stdlib"))
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}", "<frozen")
_TRACER = os.path.join(_PACKAGE, "_planner", "")
_CELL = re.compile(r"ipykernel_\d+.\d+\.py$|<ipython-input")
# `naming_modules` calls a scope this, its depth, a colon and its path from the scope around it.
MODULE_SCOPE = "module"
# The scope around a gradient with options of its own starts with this.
OPTIONS_SCOPE = "jaxckpt.options"
_MODULE = re.compile(rf"{MODULE_SCOPE}(\d+):(.*)", re.DOTALL)


class Line(NamedTuple):
    """A line of a file."""

    file: str
    number: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        name = "cell" if _CELL.search(self.file) else os.path.basename(self.file)
        return f"{name}:{self.number}"


def is_library(file: str) -> bool:
    """Whether a file is not the user's. The reference models count as theirs."""
    installed = file.startswith(_LIBRARIES) or any(part in file for part in _INSTALLED)
    return installed and not file.startswith(_MODELS)


def is_tracer(file: str) -> bool:
    """Whether a file is the planner's. Further out on a stack is whoever asked for the trace."""
    return file.startswith(_TRACER)


def user_line(origin: Any) -> Line | None:
    """The innermost line that is not in a library."""
    own = (frame for frame in _frames(origin) if not is_library(frame.file_name))
    return next((Line(frame.file_name, frame.line_num) for frame in own), None)


def source_line(origin: Any) -> Line | None:
    """The user's line or, in a step that is all from a library or our command, that one's."""
    outside = (
        f
        for f in _frames(origin)
        if f.file_name.startswith(_COMMAND) or not f.file_name.startswith(_LIBRARIES[:2])
    )
    return user_line(origin) or next((Line(f.file_name, f.line_num) for f in outside), None)


def is_users_barrier(info: Any) -> bool:
    """Whether the user's code or another library called `optimization_barrier`, not JAX or we."""
    callers = stacks.barrier_callers(info)
    return any(name.startswith(_MODELS) or not name.startswith(_LIBRARIES[:2]) for name in callers)


def module_path(origin: Any) -> str:
    """The enclosing modules, such as "GPT2/h_0/attn" in Linen, or "layers/3/mlp" in the others.

    Where no scope names an instance, the classes on the stack stand in.
    """
    scopes: list[str] = []
    for info in _infos(origin):
        scopes[:0] = (s for s in stacks.scopes(info) if not s.startswith(OPTIONS_SCOPE))
    # An einsum opens a scope with its subscripts.
    if named := _spelled_out(s for s in scopes if "->" not in s and "," not in s):
        return "/".join(named)
    calls = (
        frame.function_name.split(".")
        for frame in _frames(origin)
        if frame.file_name.startswith(_MODELS) or not frame.file_name.startswith(_LIBRARIES[:2])
    )
    classes = [parts[-2] for parts in calls if len(parts) > 1 and parts[-1] == "__call__"]
    return "/".join(name for name in reversed(classes) if not name.endswith(("Wrapper", "Fn")))


def module_paths(origins: Iterable[Any]) -> str:
    """The modules of several origins, in order: one, two, or the first and the last."""

    def order(path: str) -> list[Any]:
        return [int(s) if i % 2 else s for i, s in enumerate(re.split(r"([0-9]+)", path))]

    paths = sorted(set(map(module_path, origins)) - {""}, key=order)
    return " and ".join(paths) if len(paths) < 3 else f"{paths[0]} ... {paths[-1]}"


def _spelled_out(scopes: Iterable[str]) -> list[str]:
    path: list[str] = []
    starts: dict[int, list[str]] = {}
    for scope in _without_echoes(list(scopes)):
        if not (module := _MODULE.fullmatch(scope)):
            path = [*path, scope]
            continue
        # A depth that comes again starts over from where it first began.
        path = starts.setdefault(int(module[1]), path)
        first, *rest = module[2].split("/")
        path = [*path, first, *rest] if first else rest
    return path


def _without_echoes(scopes: list[str]) -> list[str]:
    """The backward pass of a checkpoint opens the scopes around it a second time."""
    path: list[str] = []
    for scope in scopes:
        path.append(scope)
        for length in range(1, len(path) // 2 + 1):
            if path[-length:] == path[-2 * length : -length]:
                del path[-length:]
                break
    return path


def is_recomputed(origin: Any) -> bool:
    """Whether JAX says that a checkpoint runs an equation again. It is a hint, and no proof."""
    return any(map(stacks.is_recomputed, _infos(origin)))


def written_at(origin: Any) -> contextlib.AbstractContextManager[Any]:
    """Gives new equations the source line and the name scopes of an origin."""
    scope = source_info_util.current_name_stack()
    for info in reversed(list(_infos(origin))):
        scope = scope + info.name_stack
    return source_info_util.user_context(origin[0].traceback, name_stack=scope)


def _infos(origin: Any) -> Iterator[Any]:
    while origin:
        info, origin = origin
        yield info


def _frames(origin: Any) -> Iterator[Any]:
    for info in _infos(origin):
        if info.traceback:
            for frame in info.traceback.frames:
                if is_tracer(frame.file_name):
                    break
                yield frame
