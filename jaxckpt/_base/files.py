"""Where caches are kept, and writing a file whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def cache_folder() -> Path | None:
    """The folder for caches, or None if `JAXCKPT_CACHE_DIR` is empty, which turns them off."""
    chosen = os.environ.get("JAXCKPT_CACHE_DIR")
    if chosen is not None:
        return Path(chosen).expanduser() if chosen else None
    return platformdirs.user_cache_path("jaxckpt")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block succeeds."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Can't write {target}: create the folder {target.parent} first.")
    if target.is_dir():
        raise IsADirectoryError(f"Can't write {target}: it is a folder. Name a file.")
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
