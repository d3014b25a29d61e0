"""Reading a step's limits."""

from jaxckpt._planner.driver.budget import Request

__all__ = ["Request"]
