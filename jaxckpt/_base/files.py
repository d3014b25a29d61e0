"""Where caches are kept, and writing a file whole or not at all."""

import contextlib
import glob
import os
import platform
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

_DAY = 24 * 3600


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
    _remove_abandoned(target)
    writer = f"{platform.node()}@{os.getpid()}@{secrets.token_hex(4)}"
    scratch = target.with_name(f".{target.name}.{writer}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _remove_abandoned(target: Path) -> None:
    """Removes the scratch files of writers that were killed. Another host's are known by age."""
    for scratch in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
        host, pid, *_ = (*scratch.name[len(target.name) + 2 :].split("@"), "")
        dead = host == platform.node() and pid.isdigit() and not psutil.pid_exists(int(pid))
        with contextlib.suppress(OSError):
            if dead or time.time() - scratch.stat().st_mtime > _DAY:
                scratch.unlink()
