"""Remembering plans, in this process and on disk."""

import contextlib
from collections.abc import Callable, Hashable
from typing import TypeVar

import cachetools

from jaxckpt._base.files import cache_folder
from jaxckpt._planner.store.hashes import digest
from jaxckpt._planner.store.record import Record

T = TypeVar("T")

records = cachetools.LRUCache[Hashable, Record](256)


def remembered(cache: cachetools.Cache[Hashable, T], key: Hashable, make: Callable[[], T]) -> T:
    """The value for `key`, made if need be. A key of None is never remembered."""
    if key is None:
        return make()
    return cachetools.cached(cache, key=lambda: key)(make)()


def look_up(key: Hashable) -> Record | None:
    """The record that was kept for `key`, if any. A cache that is damaged only costs time."""
    if key not in records and (folder := cache_folder()):
        with contextlib.suppress(OSError, ValueError):
            records[key] = Record.load(folder / f"{digest(key)}.json")
    return records.get(key)


def keep(key: Hashable, record: Record) -> None:
    """Keeps a record for this process and for later ones, if the cache can be written."""
    records[key] = record
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            record.save(folder / f"{digest(key)}.json")
