"""The one hash function of plan files and cache keys."""

import hashlib
from typing import Any


def digest(*parts: Any) -> str:
    """The first 32 hex digits of the SHA-256 of `repr(parts)`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def digest_bytes(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:32]
