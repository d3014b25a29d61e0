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
    return hash_of_package(Path(__file__).parents[2])


def hash_of_package(package: Path) -> str:
    # Fused attention is emitted by `layers`, and a declared kernel by `_sliceable`.
    folders = (package / name for name in ("_base", "_planner", "_step", "layers"))
    paths = [*package.glob("_sliceable.py"), *(p for f in folders for p in f.rglob("*.py"))]
    return digest_bytes(b"".join(path.read_bytes() for path in sorted(paths)))[:12]
