"""`jit` for NNX modules and optimizers: take the state out, run a pure step, write it back."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
from flax import nnx

from jaxckpt import _step
from jaxckpt._planner.api.gradients import deferral
from jaxckpt._planner.driver.budget import Options
from jaxckpt._step.driver.tracing import listed

_GRAPH = "_jaxckpt_graph"


class _Graph(NamedTuple):
    """How to put a call's modules together again.

    Attributes:
        graphdef: Of all the modules, which may share variables.
        tree: The structure of (args, kwargs), with each module as a leaf.
        positions: The leaves that are modules.
    """

    graphdef: Any
    tree: Any
    positions: tuple[int, ...]


@jax.tree_util.register_static
class _Given(int):
    """In a result, the place of a module that was an argument."""


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _is_empty(state: Any) -> bool:
    return isinstance(state, nnx.State) and not len(state)


class Step:
    """A function of NNX objects that runs in a named memory. `jaxckpt.nnx.jit` makes it."""

    def __init__(
        self, fun: Callable[..., Any], make: Callable[..., Any], options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, options = fun, dict(options)
        self._donates = any(listed(options.get(k)) for k in ("donate_argnums", "donate_argnames"))
        if "out_shardings" in options:
            options["out_shardings"] = None, options["out_shardings"]

        @functools.wraps(fun)
        def pure(*args: Any, **kwargs: Any) -> Any:
            return self._pure(kwargs.pop(_GRAPH), args, kwargs)

        self._step = make(pure, options, hidden=_GRAPH)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _pure(self, graph: _Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        leaves = graph.tree.flatten_up_to((args, kwargs))
        before = nnx.State({i: leaves[i] for i in graph.positions if not _is_empty(leaves[i])})
        given = dict(jax.tree.leaves_with_path(before))
        nodes, copies = (nnx.merge(graph.graphdef, before, copy=True) for _ in range(2))
        args, kwargs = graph.tree.unflatten(nodes.get(i, x) for i, x in enumerate(leaves))
        result = self._fun(*args, **kwargs)

        def has_changed(path: Any, x: Any) -> bool:
            leaves = jax.tree.leaves_with_path(nnx.from_flat_state([(path, x)]))
            return any(given.get(key) is not leaf for key, leaf in leaves)

        # What is donated must come back. Anything else that is unchanged would only be copied.
        graphdef, after = nnx.split(nodes)
        flat = nnx.to_flat_state(after)
        changed = nnx.from_flat_state([p for p in flat if self._donates or has_changed(*p)])
        nnx.update(copies, changed)
        if nnx.graphdef(copies) != graphdef:
            raise TypeError(
                f"{self._step.__name__} changes the structure of a module, or an attribute that is "
                "not a variable, which jaxckpt.nnx.jit can't carry out of the step. Keep that "
                "value in an nnx.Variable, or change it outside the step."
            )
        places = {id(node): _Given(i) for i, node in nodes.items()}
        return changed, jax.tree.map(lambda x: places.get(id(x), x), result, is_leaf=_is_node)

    def _split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """The modules by position, and the arguments with each one's state in its place."""
        leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)), is_leaf=_is_node)
        nodes = {i: x for i, x in enumerate(leaves) if _is_node(x)}
        graphdef, state = nnx.split(nodes)
        for i in nodes:
            leaves[i] = state[i] if i in state else nnx.State({})
        args, kwargs = tree.unflatten(leaves)
        return nodes, args, {**kwargs, _GRAPH: _Graph(graphdef, tree, tuple(nodes))}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step, and updates the modules. Their state stays where the plan wants it."""
        if deferral.value is not None or jax.config.jax_disable_jit:
            return self._fun(*args, **kwargs)
        nodes, args, kwargs = self._split(args, kwargs)
        graph = kwargs[_GRAPH]
        args, kwargs = self._step.place(*args, **kwargs)
        leaves = graph.tree.flatten_up_to((args, {k: v for k, v in kwargs.items() if k != _GRAPH}))
        nnx.update(nodes, nnx.State({i: leaves[i] for i in nodes if not _is_empty(leaves[i])}))
        changed, result = self._step(*args, **kwargs)
        nnx.update(nodes, changed)

        def restored(x: Any) -> Any:
            return nodes[int(x)] if isinstance(x, _Given) else x

        return jax.tree.map(
            restored, result, is_leaf=lambda x: isinstance(x, _Given) or _is_node(x)
        )

    def plan(self, *args: Any, **kwargs: Any) -> _step.StepPlan:
        """The plan. In its `in_shardings`, a module is a `nnx.State` of shardings."""
        _, args, kwargs = self._split(args, kwargs)
        return self._step.plan(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The planned step, from each module's state to (the state that changes, the result)."""
        _, args, kwargs = self._split(args, kwargs)
        return self._step.lower(*args, **kwargs)


@overload
def jit(fun: Callable[..., Any], /, **options: Any) -> Step: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Step]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    memory: int | float | str = "auto",
    host_memory: int | float | str = "auto",
    offload: bool | str = "auto",
    device: Any = None,
    plan: _step.StepPlan | None = None,
    fuse_attention: bool | str = "auto",
    skip_masked: bool = True,
    tune: int = 0,
    **options: Any,
) -> Any:
    """As `nnx.jit`, with a limit on all that the step holds on each device.

    `jaxckpt.jit` describes the options. Inside the step, `jaxckpt.nnx.value_and_grad` needs no
    budget. Donate the model and the optimizer, or the step holds both their old and new state.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt, optax
        >>> model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)
        >>> @jaxckpt.nnx.jit(memory="1GiB", donate_argnums=(0, 1))
        ... def step(model, optimizer, x):
        ...     loss, grads = jaxckpt.nnx.value_and_grad(lambda model: model(x).sum())(model)
        ...     optimizer.update(model, grads)
        ...     return loss
        >>> loss = step(model, optimizer, jnp.ones((3, 2)))
        >>> int(optimizer.step[...])
        1
    """
    choices = Options(fuse_attention=fuse_attention, skip_masked=skip_masked)
    make = _step.maker(memory, host_memory, offload, device, plan, choices, tune)
    wrap = functools.partial(Step, make=make, options=options)
    return wrap if fun is None else wrap(fun)
