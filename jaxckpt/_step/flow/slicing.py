"""What the emitter uses of `cuts.py`."""

from jaxckpt._step.flow.cuts import filled, typed

__all__ = ["filled", "typed"]
