"""`checkpoint` for NNX modules.

The function runs once, on the real modules, and the core writes back the Variables that changed.
What is left for this file is to keep a checkpointed module a part of its parent's graph.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import nnx

from jaxckpt._base.aliases import either
from jaxckpt._checkpoint.call import NOT_GIVEN, CheckpointOptions
from jaxckpt._checkpoint.classes import Wrap, with_checkpointed_methods
from jaxckpt._checkpoint.policy import PolicyLike
from jaxckpt._checkpoint.transform import wrap

T = TypeVar("T")


@overload
def checkpoint(
    target: T,
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> T: ...


@overload
def checkpoint(
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
) -> Callable[[T], T]: ...


def checkpoint(
    target: Any = NOT_GIVEN,
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    methods: str | Sequence[str] = "__call__",
    prevent_cse: bool = True,
    static_argnums: int | Sequence[int] = (),
    graph: bool | None = None,
    graph_updates: bool | None = None,
    f: Any = NOT_GIVEN,
) -> Any:
    """Checkpoints an NNX module, with the same state paths, random draws and state updates.

    Args:
        target: A module's class, an instance, a method, or a function that takes or closes over
            modules. Leave it out to get a decorator. For an instance, the result shares all its
            state with the original, which stays as it was, without a checkpoint.
        policy: As for `jaxckpt.checkpoint`.
        dynamic: The same.
        methods: For a class or an instance, the methods to checkpoint.
        prevent_cse: As for `jaxckpt.checkpoint`.
        static_argnums: Accepted as by `nnx.remat`, but never needed.
        graph: If False, the arguments are read as trees, as by `nnx.remat`: updates to their
            Variables reach the caller, and changes to their structure don't.
        graph_updates: If False, the same, except that shared modules stay shared.
        f: `nnx.remat`'s name for `target`.

    Examples:
        >>> import jax.numpy as jnp
        >>> norm = checkpoint(nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)))
        >>> grads = nnx.grad(lambda norm: norm(jnp.ones((2, 1))).sum())(norm)
        >>> norm.mean[...]
        Array([0.5], dtype=float32)
    """
    del static_argnums
    target = either(NOT_GIVEN, target=target, f=f)
    options = CheckpointOptions.read(policy, dynamic, prevent_cse)
    wrapper = _OnCopies(graph is not False) if False in (graph, graph_updates) else wrap

    def decorate(target: Any) -> Any:
        if issubclass(target if isinstance(target, type) else type(target), nnx.Module):
            return with_checkpointed_methods(target, methods, wrapper, options)
        if inspect.ismethod(target) and isinstance(target.__self__, nnx.Module):
            return BoundMethod(target.__self__, target.__func__, options, wrapper)
        return wrapper(target, options)

    return decorate if target is NOT_GIVEN else decorate(target)


@dataclasses.dataclass(frozen=True)
class _OnCopies:
    """Checkpoints a function, and gives it copies of its arguments that share their Variables."""

    graph: bool

    def __call__(self, fun: Any, options: CheckpointOptions) -> Callable[..., Any]:
        checkpointed = wrap(fun, options)

        @functools.wraps(fun)
        def on_copies(*args: Any, **kwargs: Any) -> Any:
            if self.graph:
                args, kwargs = nnx.clone((args, kwargs), variables=False, graph=True)
            else:
                args, kwargs = jax.tree.map(
                    lambda x: x, (args, kwargs), is_leaf=lambda x: isinstance(x, nnx.Variable)
                )
            return checkpointed(*args, **kwargs)

        return on_copies


class BoundMethod(nnx.Module):
    """A checkpointed bound method. As a module, it follows its owner through NNX's transforms."""

    def __init__(
        self,
        module: nnx.Module,
        method: Callable[..., Any],
        options: CheckpointOptions,
        wrapper: Wrap,
    ) -> None:
        self.module = module
        self.method = method
        self.options = options
        self.wrapper = wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.method, self.options)(self.module, *args, **kwargs)
