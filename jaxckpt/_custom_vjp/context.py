"""The `ctx` that a layer's functions share."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


class Saved(SimpleNamespace):
    """The saved values, as attributes."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"ctx.saved has no {name!r}, only {list(vars(self))}. "
            f"Call ctx.save({name}=...) in the forward function."
        )


class Context:
    """What the forward function hands to the rules.

    Attributes:
        saved: The values given to `save`, as attributes.
        needs_grad: For each argument's name, whether it is being differentiated. The forward
            function runs before that is known, and sees True wherever it may be, unless it is
            deferred.
    """

    saved: Saved
    needs_grad: dict[str, bool]

    def __init__(self, needs_grad: Mapping[str, bool], saved: Mapping[str, Any]) -> None:
        vars(self).update(needs_grad=dict(needs_grad), saved=Saved(**saved))

    def save(self, /, **values: Any) -> None:
        """Keeps any Python values for the rules."""
        vars(self.saved).update(values)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(
            f"ctx.{name} can't be set. Call ctx.save({name}=...), and read ctx.saved.{name}."
        )
