"""What the emitter and the driver use of slicing."""

from jaxckpt._step.flow.cuts import filled, typed
from jaxckpt._step.flow.grafts import own_loops

__all__ = ["filled", "own_loops", "typed"]
