"""The library's own exceptions, and the error for a missing extra."""

import importlib
from types import ModuleType
from typing import Any


class BudgetError(ValueError):
    """No plan keeps the budget.

    Attributes:
        minimum: The least budget that can be kept, in bytes.
    """

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.minimum)


class DeviceError(RuntimeError):
    """A device can't do what is asked of it, and no other plan would help."""


def import_extra(module: str, *, extra: str, needed_by: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {module}, which can't be imported ({error}). "
            f'Run `pip install ".[{extra}]"` in the jaxckpt checkout.'
        ) from error
