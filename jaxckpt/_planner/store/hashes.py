"""The one hash function of plan files and cache keys."""

import functools
import hashlib
from pathlib import Path
from typing import Any


def digest(*parts: Any) -> str:
    """The first 32 hex digits of the SHA-256 of `repr(parts)`."""
    return digest_bytes(repr(parts).encode())


def digest_bytes(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]


@functools.cache
def source_hash() -> str:
    """A hash of the code that chooses and emits plans. A plan's figures hold for that code only."""
    package = Path(__file__).parents[2]
    folders = (package / name for name in ("_base", "_planner", "_step"))
    paths = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return digest_bytes(b"".join(path.read_bytes() for path in paths))[:12]
