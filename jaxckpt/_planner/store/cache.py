"""Remembering plans, in this process and on disk."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, TypeVar

from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.record import Record

T = TypeVar("T")


class Recent(Generic[T]):
    """The last `size` values that were asked for."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: collections.OrderedDict[Hashable, T] = collections.OrderedDict()

    def get(self, key: Hashable | None, make: Callable[[], T]) -> T:
        """The value for `key`, made if need be. A key of None is never remembered."""
        if key is None:
            return make()
        value = self._values.pop(key) if key in self._values else make()
        self._values[key] = value
        if len(self._values) > self._size:
            self._values.popitem(last=False)
        return value


def _folder() -> Path | None:
    chosen = os.environ.get("JAXCKPT_CACHE_DIR")
    if chosen is not None:
        return Path(chosen).expanduser() if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxckpt"


@functools.cache
def _planner_version() -> str:
    """A hash of the planner's source, so that a better planner does not reuse worse plans."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def on_disk(key: Hashable, make: Callable[[], Record]) -> Record:
    """The record for `key`. A cache that is damaged or can't be written only costs time."""
    folder = _folder()
    if folder is None:
        return make()
    path = folder / f"{digest(key, _planner_version())}.json"
    with contextlib.suppress(OSError, ValueError):
        return Record.load(path)
    record = make()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        record.save(path)
    return record
