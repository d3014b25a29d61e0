"""A planned program's stages (traced, lowered, compiled), with the step's own arguments.

The program takes and returns flat lists, as planning can't build the user's pytrees from shapes.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxckpt._base.private.traces import set_trees
from jaxckpt._step.driver.boundary import Boundary


class Adapted:
    """A stage whose compiled form is called through `adapter(compiled, *args, **kwargs)`."""

    def __init__(self, stage: Any, adapter: Callable[..., Any]) -> None:
        self._stage, self._adapter = stage, adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, **options: Any) -> "Adapted":
        return Adapted(self._stage.lower(**options), self._adapter)

    def compile(self, *args: Any, **options: Any) -> "Adapted":
        return Adapted(self._stage.compile(*args, **options), self._adapter)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapter(self._stage, *args, **kwargs)


def with_trees(traced: jax.stages.Traced, boundary: Boundary) -> Any:
    """A new trace of a step's program, made to take its arguments and to give its result.

    Jitting a wrapper would do the same, but would be compiled again.
    """
    if not boundary.result.forwarded:
        set_trees(traced, arguments=boundary.in_tree, result=boundary.result.tree)
        return traced
    set_trees(traced, arguments=boundary.in_tree)

    def with_forwarded(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        return boundary.result.of(compiled(*args, **kwargs), jax.tree.leaves((args, kwargs)))

    return Adapted(traced, with_forwarded)
