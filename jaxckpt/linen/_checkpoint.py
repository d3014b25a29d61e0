"""`checkpoint` for Linen modules.

The method runs once, on the real module and its real scope, so names, RNG counters and collections
need no lifting: the core writes back whatever changed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from flax import linen as nn
from flax.core import Scope

from jaxckpt._checkpoint.call import NOT_GIVEN, Options, call_checkpointed
from jaxckpt._checkpoint.classes import with_checkpointed_methods
from jaxckpt._checkpoint.policy import PolicyLike

T = TypeVar("T")

# Watching the whole model from each of its layers would make tracing quadratic in the depth.
_PARENTS = {nn.Module: ("_parent_ref",), Scope: ("parent", "_root")}


@overload
def checkpoint(
    target: T,
    *,
    policy: PolicyLike = None,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
) -> T: ...


@overload
def checkpoint(
    *,
    policy: PolicyLike = None,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
) -> Callable[[T], T]: ...


def checkpoint(
    target: Any = NOT_GIVEN,
    *,
    policy: PolicyLike = None,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
) -> Any:
    """Checkpoints a Linen module, with the same parameter names, random draws and collections.

    Args:
        target: A module's class, an instance, a method, or a function that takes or closes over
            modules. Leave it out to get a decorator.
        policy: As for `jaxckpt.checkpoint`.
        methods: For a class or an instance, the methods to checkpoint.
        prevent_cse: As for `jaxckpt.checkpoint`.
        static_argnums: Accepted as by `nn.remat`, but never needed.

    Examples:
        >>> import jax
        >>> class Model(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x):
        ...         return checkpoint(nn.Dense)(4)(x)
        >>> list(Model().init(jax.random.key(0), jax.numpy.ones(3))["params"])
        ['Dense_0']
    """
    del static_argnums
    options = Options.read(policy, False, prevent_cse)

    def decorate(target: Any) -> Any:
        if issubclass(target if isinstance(target, type) else type(target), nn.Module):
            return with_checkpointed_methods(target, methods, _wrap, options)
        if isinstance(target, type) or not callable(target):
            raise TypeError(
                f"target={target!r} is not a Linen module, method or function. "
                "For an NNX module use jaxckpt.nnx.checkpoint, and give options by keyword."
            )
        return _wrap(target, options)

    return decorate if target is NOT_GIVEN else decorate(target)


def _wrap(method: Callable[..., Any], options: Options) -> Callable[..., Any]:
    name = getattr(method, "__name__", "")

    @functools.wraps(method)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        module = getattr(method, "__self__", args[0] if args else None)
        if isinstance(module, nn.Module) and module.scope and module.is_initializing():
            return method(*args, **kwargs)
        # Any other function may make modules, whose parent it is not given.
        is_method = isinstance(module, nn.Module) and hasattr(type(module), name)
        return call_checkpointed(
            method, args, kwargs, options, parents=_PARENTS if is_method else {}
        )

    return checkpointed
