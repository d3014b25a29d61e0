"""What a gradient is taken of, when that is only part of an argument.

NNX chooses with `DiffState`, and Equinox with a filter. Either becomes an ordinary call, whose
differentiated arguments have the gradient's structure, and whose frozen arrays are one more
argument. Filters are code and can't be saved, so a plan keeps the paths that they chose.

The loss gets the caller's own NNX modules. For the length of the trace their Variables hold the
planner's tracers, and the capture writes back any state that changed.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from jaxckpt._planner.frontend.program import check_argnums, positions_of
from jaxckpt._values import substitute

Paths = tuple[tuple[str, ...] | None, ...]
"""For each of the argnums, the paths that are trained, or None for all of it. Empty if all are."""

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)


class _Partition(NamedTuple):
    """An argument, with each NNX module as one leaf, and of each leaf what is trained, or None."""

    tree: Any
    paths: list[str]
    leaves: list[Any]
    trained: list[Any]


@dataclasses.dataclass(frozen=True)
class Selection:
    """One call's arguments, with what is trained set apart from the rest."""

    argnums: int | tuple[int, ...]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    paths: Paths = ()
    _splits: Mapping[int, _Partition] = dataclasses.field(default_factory=dict)

    def call(self, loss: Callable[..., Any]) -> tuple[Any, Sequence[Any], Mapping[str, Any], Any]:
        """The loss, args, kwargs and argnums of the ordinary call."""
        return self._around(loss), self.args, self.kwargs, self.argnums

    def _around(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        if not self._splits or not callable(loss):
            return loss
        splits = self._splits

        @functools.wraps(loss)
        def rejoined(*args: Any, _frozen: dict[int, Any], **kwargs: Any) -> Any:
            passed, swaps = list(args), []
            for i, split in splits.items():
                passed[i] = _join(split, args[i], _frozen[i], swaps)
            for holder, old, new in swaps:
                substitute(holder, old, new)
            result = loss(*passed, **kwargs)
            for holder, old, new in reversed(swaps):
                substitute(holder, new, old)
            return result

        return rejoined


def check_choice(argnums: Any, filter: Any) -> int | tuple[int, ...]:
    """The positions in `argnums`, which may hold `nnx.DiffState`s."""
    if not has_diff_state(argnums):
        return check_argnums(argnums)
    if filter is not None:
        raise TypeError("filter= doesn't go with nnx.DiffState, which has its own. Drop one.")
    numbers: Any = [getattr(x, "argnum", x) for x in _listed(argnums)]
    return check_argnums(numbers if isinstance(argnums, Sequence) else numbers[0])


def has_diff_state(argnums: Any) -> bool:
    nnx = _nnx()
    return bool(nnx) and any(isinstance(x, nnx.DiffState) for x in _listed(argnums))


def select(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    argnums: Any,
    filter: Any = None,
    *,
    planning: bool = True,
) -> Selection:
    """Chooses what is trained.

    Args:
        args: The loss's arguments.
        kwargs: Its keyword arguments.
        argnums: Integers or `nnx.DiffState`s.
        filter: As `equinox.partition` takes it, for a tree like the gradient.
        planning: Whether no gradient is handed out, so that an NNX module can stand for its
            parameters, as in `nnx.grad`. For `jax.grad` it is a pytree like any other.
    """
    numbers, nnx = check_choice(argnums, filter), _nnx()
    positions, splits = positions_of(numbers, len(args)), {}
    if filter is not None:
        splits = _filtered(args, positions, filter, several=isinstance(numbers, tuple))
    for i, given in zip(positions if filter is None else (), _listed(argnums), strict=False):
        if has_diff_state(argnums) or (planning and _has_state(args[i])):
            splits[i] = _by_filter(args[i], getattr(given, "filter", nnx.Param), i)
        elif _is_mixed_equinox_model(args[i]):
            splits |= _filtered(args, [i], True, several=False)
    chosen = _selection(args, kwargs, numbers, splits)
    if (planning or filter is not None) and chosen.paths and set(chosen.paths) == {()}:
        raise ValueError(
            f"Nothing in args[{positions[0]}] is chosen to be trained. Give a filter that some of "
            "its floating-point arrays pass."
        )
    return chosen


def select_again(
    args: Sequence[Any], kwargs: Mapping[str, Any] | None, argnums: Any, paths: Paths
) -> Selection:
    """Chooses what `select` once chose."""
    positions = positions_of(argnums, len(args))
    splits = {
        i: _by_paths(args[i], set(wanted), i)
        for i, wanted in zip(positions, paths, strict=False)
        if wanted is not None
    }
    return _selection(args, kwargs, argnums, splits)


def _selection(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    argnums: Any,
    splits: dict[int, _Partition],
) -> Selection:
    if not splits:
        return Selection(argnums, args, kwargs or {})
    positions = positions_of(argnums, len(args))
    paths = tuple(_trained_paths(splits[i]) if i in splits else None for i in positions)
    for i, arg in enumerate(args):
        # Traced as a pytree it would be a copy, whose updates the step would not be charged for.
        if i not in positions and _holds_a_module(arg):
            splits[i] = _split(arg, lambda path, leaf: None)
    opened = [
        splits[i].tree.unflatten(splits[i].trained) if i in splits else arg
        for i, arg in enumerate(args)
    ]
    frozen = {i: _frozen_arrays(split) for i, split in splits.items()}
    return Selection(argnums, opened, {**(kwargs or {}), "_frozen": frozen}, paths, splits)


def _split(argument: Any, trained: Callable[[str, Any], Any]) -> _Partition:
    pairs, tree = jax.tree.flatten_with_path(argument, is_leaf=_is_node)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]
    leaves = [leaf for _, leaf in pairs]
    return _Partition(tree, paths, leaves, list(map(trained, paths, leaves)))


def _by_filter(argument: Any, wanted: Any, position: int) -> _Partition:
    split = _split(argument, lambda _, x: _nnx().state(x, wanted) if _is_module(x) else x)
    for leaf, state in zip(split.leaves, split.trained, strict=True):
        for path, value in _nnx().to_flat_state(state) if _is_module(leaf) else ():
            if not _is_variable(value):
                raise TypeError(
                    f"args[{position}].{'.'.join(map(str, path))} is selected for differentiation, "
                    "but is a bare array. Wrap it in nnx.Param, or narrow the DiffState's filter."
                )
    return split


def _by_paths(argument: Any, wanted: set[str], position: int) -> _Partition:
    def trained(prefix: str, leaf: Any) -> Any:
        if _is_module(leaf):
            return _nnx().state(leaf, lambda path, _: _joined(prefix, path) in wanted)
        return leaf if prefix in wanted else None

    split = _split(argument, trained)
    if missing := wanted.difference(_trained_paths(split)):
        raise ValueError(
            f"This plan doesn't match the loss that it is applied to: it trains {min(missing)}, "
            f"which args[{position}] lacks. Make a new plan with jaxckpt.plan."
        )
    return split


def _filtered(
    args: Sequence[Any], positions: Sequence[int], filter: Any, *, several: bool
) -> dict[int, _Partition]:
    for i in positions:
        if _holds_a_module(args[i]):
            raise TypeError(
                f"filter= is for pytrees, such as Equinox models, and args[{i}] holds an NNX "
                f"module. Use argnums=nnx.DiffState({i}, filter)."
            )
    whole = tuple(args[i] for i in positions) if several else args[positions[0]]
    tests, prefix = jax.tree.flatten(filter)
    if wrong := [x for x in tests if not (callable(x) or isinstance(x, bool | np.bool_))]:
        raise TypeError(f"filter holds {wrong[0]!r:.40}. Give booleans, or functions of a leaf.")
    try:
        parts = prefix.flatten_up_to(whole)
    except ValueError as error:
        raise ValueError(
            "filter must be a function of a leaf, or a tree of booleans and such functions like "
            f"the differentiated argument. ({str(error)[:200]})"
        ) from error
    pairs = [
        (test, leaf)
        for test, part in zip(tests, parts, strict=True)
        for leaf in jax.tree.leaves(part, is_leaf=_is_node)
    ]
    passed = iter(_passing(pairs))
    return {i: _split(args[i], lambda _, leaf: leaf if next(passed) else None) for i in positions}


def _passing(pairs: Sequence[tuple[Any, Any]]) -> list[bool]:
    """Shapes are tested as tracers, since `equinox.is_array` takes them for no arrays."""
    found: list[bool] = []

    def run(tracers: dict[int, Any]) -> None:
        for i, (test, leaf) in enumerate(pairs):
            leaf = tracers.get(i, leaf)
            found.append(_is_inexact(leaf) and bool(test(leaf) if callable(test) else test))

    shapes = {i: x for i, (_, x) in enumerate(pairs) if isinstance(x, jax.ShapeDtypeStruct)}
    if shapes:
        jax.eval_shape(run, {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in shapes.items()})
    else:
        run({})
    return found


def _trained_paths(split: _Partition) -> tuple[str, ...]:
    found = []
    for prefix, leaf, trained in zip(split.paths, split.leaves, split.trained, strict=True):
        if trained is not None:
            inner = _nnx().to_flat_state(trained) if _is_module(leaf) else [((), leaf)]
            found += [_joined(prefix, path) for path, _ in inner]
    return tuple(found)


def _frozen_holders(leaf: Any, trained: Any) -> list[tuple[Any, list[Any]]]:
    """A node's Variables that are not trained, and the node for its bare arrays, with those."""
    held = _opaque_leaves(_nnx().state(leaf) if _is_module(leaf) else leaf)
    skipped = set(map(id, _opaque_leaves(trained)))
    found = [(x, jax.tree.leaves(x)) for x in held if _is_variable(x) and id(x) not in skipped]
    return [*found, (leaf, [x for x in held if not _is_variable(x)])]


def _frozen_arrays(split: _Partition) -> list[Any]:
    return [
        [arrays for _, arrays in _frozen_holders(leaf, trained)]
        if _is_node(leaf)
        else (leaf if trained is None and isinstance(leaf, _ARRAYS) else None)
        for leaf, trained in zip(split.leaves, split.trained, strict=True)
    ]


def _join(split: _Partition, traced: Any, frozen: Sequence[Any], swaps: list[Any]) -> Any:
    """The argument, of tracers. Its NNX nodes stay, and what they must hold is added to `swaps`."""
    leaves, parts = [], split.tree.flatten_up_to(traced)
    for leaf, trained, new, rest in zip(split.leaves, split.trained, parts, frozen, strict=True):
        if not _is_node(leaf):
            leaves.append(next((x for x in (new, rest) if x is not None), leaf))
            continue
        leaves.append(leaf)
        for variable, copy in zip(_opaque_leaves(trained), _opaque_leaves(new), strict=True):
            swaps.append((variable, jax.tree.leaves(variable), jax.tree.leaves(copy)))
        for (holder, old), tracers in zip(_frozen_holders(leaf, trained), rest, strict=True):
            if any(a is not b for a, b in zip(old, tracers, strict=True)):
                swaps.append((holder, old, tracers))
    return split.tree.unflatten(leaves)


def _has_state(argument: Any) -> bool:
    """Whether it holds an NNX module with more than parameters."""
    modules = filter(_is_module, jax.tree.leaves(argument, is_leaf=_is_node))
    return any(jax.tree.leaves(_nnx().state(m, _nnx().Not(_nnx().Param))) for m in modules)


def _holds_a_module(argument: Any) -> bool:
    try:
        return any(map(_is_module, jax.tree.leaves(argument, is_leaf=_is_node)))
    except (TypeError, ValueError, RecursionError, SystemError):
        return False  # Keys that can't be sorted, or a cycle.


def _is_mixed_equinox_model(argument: Any) -> bool:
    """Such a model holds functions and flags beside its weights, which `jax.grad` refuses."""
    equinox = sys.modules.get("equinox")
    if equinox is None or not isinstance(argument, equinox.Module):
        return False
    return not all(_is_inexact(x) or isinstance(x, float) for x in jax.tree.leaves(argument))


def _is_inexact(x: Any) -> bool:
    return isinstance(x, _ARRAYS) and jnp.issubdtype(x.dtype, jnp.inexact)


def _nnx() -> Any:
    """Flax takes seconds to import, and a program that has not has no modules."""
    return sys.modules.get("flax.nnx")


def _is_module(x: Any) -> bool:
    return bool(_nnx()) and isinstance(x, _nnx().Pytree)


def _is_variable(x: Any) -> bool:
    return bool(_nnx()) and isinstance(x, _nnx().Variable)


def _is_node(x: Any) -> bool:
    return _is_module(x) or _is_variable(x)


def _opaque_leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_variable)


def _listed(argnums: Any) -> Sequence[Any]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def _joined(prefix: str, path: Iterable[Any]) -> str:
    return "/".join(filter(None, (prefix, *map(str, path))))
