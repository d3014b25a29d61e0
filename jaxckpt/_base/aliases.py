"""Arguments that have two names: ours, and that of the function that ours stands in for."""

from typing import Any


def either(absent: Any, /, **given: Any) -> Any:
    """The value that is given under one of the names, or `absent` if there is none."""
    values = [value for value in given.values() if value is not absent]
    if len(values) > 1:
        raise TypeError(f"{' and '.join(given)} are the same argument. Give only one of them.")
    return values[0] if values else absent


def required(absent: Any, /, **given: Any) -> Any:
    """The same, for an argument that can't be left out."""
    if (value := either(absent, **given)) is absent:
        raise TypeError(f"The argument {next(iter(given))} is missing.")
    return value
