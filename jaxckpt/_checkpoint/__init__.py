"""Checkpointing of any Python function."""

from jaxckpt._checkpoint.names import name
from jaxckpt._checkpoint.transform import checkpoint

__all__ = ["checkpoint", "name"]
