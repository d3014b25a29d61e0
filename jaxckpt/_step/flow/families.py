"""What the driver uses of update groups."""

from jaxckpt._step.flow.updates import find_passes

__all__ = ["find_passes"]
