"""Remembering plans, in this process and on disk."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import cachetools

from jaxckpt._base.files import cache_folder
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.record import Record

T = TypeVar("T")


def remembered(cache: cachetools.Cache[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    """The value for `key`, made if need be. A key of None is never remembered."""
    if key is None:
        return make()
    return cachetools.cached(cache, key=lambda: key)(make)()


@functools.cache
def _planner_version() -> str:
    """A hash of the planner's source, so that a better planner does not reuse worse plans."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def on_disk(key: Hashable, make: Callable[[], T], load: Callable[[Path], Any] = Record.load) -> T:
    """The record for `key`. A cache that is damaged or can't be written only costs time."""
    folder = cache_folder()
    if folder is None:
        return make()
    path = folder / f"{digest(key, _planner_version())}.json"
    with contextlib.suppress(OSError, ValueError):
        return load(path)
    record: Any = make()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        record.save(path)
    return record
