"""The `checkpoint` decorator."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import jax

from jaxckpt._checkpoint.call import NOT_GIVEN, CheckpointOptions, call_checkpointed
from jaxckpt._checkpoint.policy import PolicyLike

P = ParamSpec("P")
R = TypeVar("R")


@overload
def checkpoint(
    fun: Callable[P, R],
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    prevent_cse: bool | Sequence[bool] = True,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    concrete: bool = False,
) -> Callable[P, R]: ...


@overload
def checkpoint(
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    prevent_cse: bool | Sequence[bool] = True,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    concrete: bool = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def checkpoint(
    fun: Any = NOT_GIVEN,
    *,
    policy: PolicyLike = None,
    dynamic: bool = False,
    prevent_cse: bool | Sequence[bool] = True,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Iterable[str] = (),
    concrete: bool = False,
) -> Any:
    """Makes the backward pass recompute the intermediate values of `fun`, instead of storing them.

    `fun` may take, return and change any Python values. It gets the caller's own objects, and its
    Python code, host callbacks and ref updates run once for each call.

    Args:
        fun: A function, method or callable object. Leave it out to get a decorator.
        policy: What to store after all: one of `jaxckpt.policies` or of `jax.checkpoint_policies`,
            or its name. By default only the inputs are stored.
        dynamic: Allows shapes and branches that depend on array values, outside jit. `fun` then
            runs again in the backward pass, so it must be pure.
        prevent_cse: As for `jax.checkpoint`. False is safe, and may be faster, in a scan's body.
        static_argnums: Accepted as by `jax.checkpoint`, but never needed.
        static_argnames: The same.
        concrete: The name that `jax.checkpoint` once had for `dynamic`.

    Returns:
        A callable with the same signature, results, effects and derivatives.

    Examples:
        >>> import jax.numpy as jnp
        >>> @checkpoint
        ... def block(x, cache, *, activation="tanh"):
        ...     cache["hidden"] = getattr(jnp, activation)(x)
        ...     return {"y": 2 * cache["hidden"], "weights": None}
        >>> jax.grad(lambda x: block(x, {}, activation="sin")["y"])(0.0)
        Array(2., dtype=float32, weak_type=True)
    """
    del static_argnums, static_argnames
    options = CheckpointOptions.read(policy, concrete or dynamic, prevent_cse)
    if fun is NOT_GIVEN:
        return functools.partial(wrap, options=options)
    return wrap(fun, options)


def wrap(fun: Any, options: CheckpointOptions) -> Any:
    """Checkpoints a callable with options that have been checked."""
    if isinstance(fun, staticmethod | classmethod):
        return type(fun)(wrap(fun.__func__, options))
    if not callable(fun):
        raise TypeError(
            f"fun={fun!r} is not callable. Pass a function, and give options by keyword, as in "
            "checkpoint(fun, policy=...) or @checkpoint(policy=...)."
        )
    if isinstance(fun, type) and any("__call__" in vars(base) for base in fun.__mro__):
        raise TypeError(
            f"fun={fun.__name__} is a class, so only its constructor would be checkpointed. "
            "Checkpoint an instance or its __call__ method, or for a Flax module use "
            "jaxckpt.linen.checkpoint or jaxckpt.nnx.checkpoint."
        )
    if not inspect.isfunction(fun):
        return Checkpointed(fun, options)

    @functools.wraps(fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return call_checkpointed(fun, args, kwargs, options)

    return checkpointed


@functools.partial(jax.tree_util.register_dataclass, data_fields=["_fun"], meta_fields=["_options"])
@dataclasses.dataclass(eq=False)
class Checkpointed:
    """A checkpointed callable object. It is a pytree, so the object's parameters stay trainable."""

    _fun: Any
    _options: CheckpointOptions

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_checkpointed(self._fun, args, kwargs, self._options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None or inspect.ismethod(self._fun) or not hasattr(self._fun, "__get__"):
            return self
        return Checkpointed(self._fun.__get__(instance, owner), self._options)

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__wrapped__":
            return self._fun
        # Not `lower` and the like, with which a jitted function would run without the checkpoint.
        hidden = attribute.startswith("_") or attribute in ("lower", "trace")
        if hidden and attribute not in ("__name__", "__qualname__"):
            raise AttributeError(attribute)
        return getattr(self._fun, attribute)

    def __repr__(self) -> str:
        return f"checkpoint({self._fun!r})"
