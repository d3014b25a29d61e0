"""`filter_jit` within a memory limit, for Equinox."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import jax
from cachetools import LRUCache
from jax.core import Tracer

from jaxckpt import _step
from jaxckpt._base.errors import import_extra
from jaxckpt._base.private import messages
from jaxckpt._planner.store.cache import remembered

if TYPE_CHECKING:
    import equinox as eqx
else:
    eqx = import_extra("equinox", extra="equinox", needed_by="jaxckpt.equinox")

__all__ = ["filter_jit"]

_DONATE = ("all", "all-except-first", "warn", "warn-except-first", "none")
_REFUSED = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_REFUSED += ("in_shardings", "out_shardings")
_FUNCTION = "_function"
_Filtered = _step.Filtered


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array) or eqx.is_array(x)


def _is_array_or_shape(x: Any) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct) or _is_array(x)


class _FilterJitSteps:
    """The steps of one `filter_jit`: one for each way to pass the arguments.

    The function is a step's last argument, as it may be a module with weights of its own.
    """

    def __init__(
        self, fun: Callable[..., Any], donate: str, limits: _step.Limits, options: Mapping[str, Any]
    ) -> None:
        self.signature, self.donate = inspect.signature(fun), donate
        self._limits, self._options = limits, options
        self._name = getattr(fun, "__name__", type(fun).__name__)
        self._steps: dict[tuple[Any, ...], _step.JittedStep] = {}

    def prepare(
        self, fun: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_traced: Any = _is_array
    ) -> tuple[_step.JittedStep, list[Any], dict[str, Any]]:
        """The step for a call, and its (args, kwargs)."""
        if kwargs:
            bound = self.signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if (key := (len(args), *kwargs)) not in self._steps:
            self._steps[key] = self._step(len(args), list(kwargs))
        given = [_Filtered.of(x, is_traced) for x in args]
        named = {name: _Filtered.of(x, is_traced) for name, x in kwargs.items()}
        named[_FUNCTION] = _Filtered.of(fun, is_traced)
        return self._steps[key], given, named

    def _step(self, count: int, names: Sequence[str]) -> _step.JittedStep:
        def pure(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                _check_hashable(argument)
            fun = kwargs.pop(_FUNCTION).value()
            result = fun(*(x.value() for x in args), **{k: x.value() for k, x in kwargs.items()})
            return _Filtered.of(result, _is_array)

        # Plans and errors name the arguments as the function does.
        kinds = inspect.Parameter
        given = self.signature.parameters.values()
        positional = [p.name for p in given if p.kind <= p.POSITIONAL_OR_KEYWORD]
        parameters = [kinds(name, kinds.POSITIONAL_ONLY) for name in positional]
        parameters += [kinds("_args", kinds.VAR_POSITIONAL), kinds("_kwargs", kinds.VAR_KEYWORD)]
        pure.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
        pure.__name__ = self._name
        options = {**self._options, "donate_argnums": (), "donate_argnames": ()}
        if self.donate != "none":
            first = 1 if self.donate.endswith("-except-first") else 0
            options |= {
                "donate_argnums": range(first, count),
                "donate_argnames": [*names, _FUNCTION],
            }
        return self._limits.step(pure, options)

    def quietly(self) -> contextlib.AbstractContextManager[Any]:
        """With "all", buffers that no result can use are donated without a word."""
        return _ignoring_donations() if self.donate.startswith("all") else contextlib.nullcontext()


# People write `filter_jit(model)(x)` for each new model, and expect it to compile once.
_recent = LRUCache[Hashable, _FilterJitSteps](16)


@contextlib.contextmanager
def _ignoring_donations() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Some donated buffers were not usable")
        yield


def _check_hashable(argument: _step.Filtered) -> None:
    for leaf in argument.static:
        try:
            hash(leaf)
        except TypeError:
            raise ValueError(
                f"An argument holds a {type(leaf).__name__}, which is not an array and can't be "
                "hashed. Make it hashable, as a tuple or a frozen dataclass is."
            ) from None


class FilteredStep(eqx.Module):
    """A function of any pytrees that runs in a named memory. `filter_jit` makes it."""

    _fun: Any
    _steps: _FilterJitSteps = eqx.field(static=True, repr=False)

    @property
    def __wrapped__(self) -> Any:
        return self._fun.value()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else eqx.Partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the step and waits for it, so that `equinox.error_if` raises here."""
        step, args, kwargs = self._steps.prepare(self._fun.value(), args, kwargs)  # pyright: ignore[reportAssignmentType]
        try:
            with self._steps.quietly():
                result = step(*args, **kwargs)
            for x in jax.tree.leaves(result)[:1]:
                if not isinstance(x, Tracer):
                    jax.block_until_ready(x)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if (message := messages.equinox_message(error)) is None:
                raise
            raise eqx.EquinoxRuntimeError(message) from None
        return result.value()

    def plan(self, /, *args: Any, **kwargs: Any) -> _step.StepPlan:
        """The plan. Arrays may be shapes, as from `equinox.filter_eval_shape`. Nothing is run.

        In its `in_shardings`, each argument has a sharding in the place of each array.
        """
        step, given, named = self._abstract(args, kwargs)
        tree = jax.tree.structure((given, named))

        def as_given(shardings: Sequence[Any]) -> Any:
            args, kwargs = tree.unflatten(shardings)
            del kwargs[_FUNCTION]
            return tuple(x.value() for x in args), {name: x.value() for name, x in kwargs.items()}

        with self._steps.quietly():
            return _step.with_shardings(step.plan(*given, **named), as_given)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """The planned step, lowered. Compiled, it takes the function's own arguments."""

        def call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            _, given, named = self._steps.prepare(self._fun.value(), args, kwargs)
            return compiled(*given, **named).value()

        step, given, named = self._abstract(args, kwargs)
        with self._steps.quietly():
            return _step.Adapted(step.lower(*given, **named), call)

    def _abstract(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._steps.prepare(self._fun.value(), args, kwargs, _is_array_or_shape)


@overload
def filter_jit(fun: Callable[..., Any], *, donate: str = ..., **options: Any) -> FilteredStep: ...
@overload
def filter_jit(
    *, donate: str = ..., **options: Any
) -> Callable[[Callable[..., Any]], FilteredStep]: ...
def filter_jit(
    fun: Callable[..., Any] | None = None, *, donate: str = "none", **options: Any
) -> Any:
    """As `equinox.filter_jit`, with a limit on all that the step holds on each device.

    Arrays are traced, and all other leaves are static. The result has `plan` and `lower`.

    Args:
        fun: The step, or a module.
        donate: As for `equinox.filter_jit`. Give `"all"` or `"all-except-first"` to a training
            step, or it holds both its old and its new state.
        **options: Those of `jaxckpt.jit`, such as `memory`, but none that names arguments.

    Examples:
        >>> import equinox as eqx, jax.numpy as jnp, jaxckpt
        >>> @jaxckpt.equinox.filter_jit(memory="1GiB", donate="all-except-first")
        ... def step(x, model):
        ...     gradients = eqx.filter_grad(lambda model: model(x).sum())(model)
        ...     return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients))
        >>> model = step(jnp.ones(2), eqx.nn.MLP(2, 1, 8, 1, key=jax.random.key(0)))
    """
    if donate not in _DONATE:
        raise ValueError(f"donate={donate!r} must be one of: {', '.join(map(repr, _DONATE))}.")
    if refused := [name for name in _REFUSED if name in options]:
        raise ValueError(
            f"filter_jit takes no {refused[0]}, as it traces all arrays and nothing else. Use "
            "donate, equinox.filter_shard, or jaxckpt.jit."
        )
    if fun is None:
        return functools.partial(filter_jit, donate=donate, **options)
    filtered, (limits, options) = _Filtered.of(fun, _is_array), _step.Limits.split(options)
    _check_hashable(filtered)
    key = jax.tree.structure(filtered), donate, limits, repr(sorted(options.items()))
    steps = remembered(_recent, key, lambda: _FilterJitSteps(fun, donate, limits, options))
    return eqx.module_update_wrapper(FilteredStep(filtered, steps))
