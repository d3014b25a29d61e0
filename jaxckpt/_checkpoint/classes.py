"""Checkpointing the methods of a class, or of one instance, for the Flax adapters."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from jaxckpt._checkpoint.call import CheckpointOptions

Wrap = Callable[[Any, CheckpointOptions], Any]


def with_checkpointed_methods(
    target: Any, methods: str | Sequence[str] | None, wrap: Wrap, options: CheckpointOptions
) -> Any:
    """For a class, a subclass of the same name. For an instance, a second handle on its state."""
    methods = "__call__" if methods is None else methods
    names = (methods,) if isinstance(methods, str) else tuple(methods)
    if isinstance(target, type):
        return _subclass(target, names, wrap, options)
    twin = _blank(type(target), names, wrap, options)
    object.__setattr__(twin, "__dict__", vars(target))
    return twin


def _blank(cls: type, methods: tuple[str, ...], wrap: Wrap, options: CheckpointOptions) -> Any:
    return object.__new__(_subclass(cls, methods, wrap, options))


# Flax compares modules' types, so the same request must give the same class.
@functools.lru_cache(maxsize=1024)
def _subclass(cls: type, methods: tuple[str, ...], wrap: Wrap, options: CheckpointOptions) -> Any:
    if not methods:
        raise ValueError("methods is empty. Name at least one method to checkpoint.")

    def reduce(self: Any, protocol: int) -> Any:
        usual = super(subclass, self).__reduce_ex__(protocol)
        # Pickle finds a class by its name, which is the base's unless this was a class decorator.
        named = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None)
        if type(self) is subclass and named is not subclass:
            return _blank, (cls, methods, wrap, options), *usual[2:]
        return usual

    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace["__reduce_ex__"] = reduce
    for name in methods:
        method = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
        if not callable(method) or inspect.isclass(method):
            raise TypeError(
                f"{cls.__name__} has no method {name!r} to checkpoint. "
                'Name its methods, as in methods=("encode", "decode").'
            )
        namespace[name] = wrap(method, options)
    subclass: Any = type(cls)(cls.__name__, (cls,), namespace)
    return subclass
