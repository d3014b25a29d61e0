"""`checkpoint` for Linen modules.

The method runs once, on the real module and its real scope, so names, RNG counters and collections
need no lifting: the core writes back whatever changed.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from flax import linen as nn
from flax.core import DenyList, Scope
from flax.core.scope import CollectionFilter, PRNGSequenceFilter

from jaxckpt._base.private.classes import MODULE_PARENTS, SCOPE_PARENTS
from jaxckpt._checkpoint.call import NOT_GIVEN, CheckpointOptions, call_checkpointed
from jaxckpt._checkpoint.classes import with_checkpointed_methods
from jaxckpt._checkpoint.policy import PolicyLike

T = TypeVar("T")
_Methods = str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None

# Watching the whole model from each of its layers would make tracing quadratic in the depth.
_PARENTS = {nn.Module: MODULE_PARENTS, Scope: SCOPE_PARENTS}


@overload
def checkpoint(
    target: T,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    concrete: bool = False,
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    policy: PolicyLike = None,
    methods: _Methods = None,
) -> T: ...


@overload
def checkpoint(
    *,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    concrete: bool = False,
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    policy: PolicyLike = None,
    methods: _Methods = None,
) -> Callable[[T], T]: ...


def checkpoint(
    target: Any = NOT_GIVEN,
    variables: CollectionFilter = True,
    rngs: PRNGSequenceFilter = True,
    concrete: bool = False,
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    policy: PolicyLike = None,
    methods: _Methods = None,
) -> Any:
    """Checkpoints a Linen module, with the same parameter names, random draws and collections.

    Args:
        target: A module's class, an instance, a method, or a function that takes or closes over
            modules. Leave it out to get a decorator.
        variables: The collections that the module can see, as for `nn.remat`. By default all.
        rngs: The random streams that it can see. By default all.
        concrete: Must be False, as for `nn.remat`.
        prevent_cse: As for `jaxckpt.checkpoint`.
        static_argnums: Accepted as by `nn.remat`, but never needed.
        policy: As for `jaxckpt.checkpoint`.
        methods: For a class or an instance, the methods to checkpoint, by default `__call__`. A
            dict gives each method its own keywords.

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
    if concrete:
        raise NotImplementedError(
            "concrete=True is not supported, here or in nn.remat. Leave it out: Python arguments "
            "stay concrete without it."
        )
    options = CheckpointOptions.read(policy, False, prevent_cse)
    wrap = _Wrap(_hashable(variables), _hashable(rngs))
    shared = {"variables": variables, "rngs": rngs, "prevent_cse": prevent_cse, "policy": policy}

    def decorate(target: Any) -> Any:
        if issubclass(target if isinstance(target, type) else type(target), nn.Module):
            if not isinstance(methods, Mapping):
                return with_checkpointed_methods(target, methods, wrap, options)
            for name, own in methods.items():
                target = checkpoint(target, methods=name, **{**shared, **own})
            return target
        if isinstance(target, type) or not callable(target):
            raise TypeError(
                f"target={target!r} is not a Linen module, method or function. "
                "For an NNX module use jaxckpt.nnx.checkpoint, and give options by keyword."
            )
        return wrap(target, options)

    return decorate if target is NOT_GIVEN else decorate(target)


def _hashable(names: Any) -> Any:
    if isinstance(names, DenyList):
        return DenyList(_hashable(names.deny))
    return names if isinstance(names, bool | str) else tuple(names)


@dataclasses.dataclass(frozen=True)
class _Wrap:
    """Checkpoints a method that sees only some collections and random streams."""

    variables: Any
    rngs: Any

    def __call__(
        self, method: Callable[..., Any], options: CheckpointOptions
    ) -> Callable[..., Any]:
        if self.variables is True and self.rngs is True:
            return _checkpointed(method, options)
        # With nothing to map, this lifted transform only hides the rest.
        hide = functools.partial(
            nn.map_variables, mapped_collections=False, variables=self.variables, rngs=self.rngs
        )
        if inspect.ismethod(method):
            return _checkpointed(hide(method.__func__).__get__(method.__self__), options)
        return _checkpointed(hide(method), options)


def _checkpointed(method: Callable[..., Any], options: CheckpointOptions) -> Callable[..., Any]:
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
