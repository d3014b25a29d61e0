"""The name under which the driver still imports `Signature`."""

from jaxckpt._planner.frontend.attention.signatures import Signature as Kernel

__all__ = ["Kernel"]
