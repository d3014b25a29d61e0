"""`lax.scan` as a nest of checkpointed scans.

Steps that don't fill a whole block run afterwards in a shallower nest, so no step is padded or
masked. The nest is made of ordinary JAX operations, so every transformation applies to it.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax import numpy as jnp
from jax.extend.core import Jaxpr

from jaxckpt._base.effects import (
    edited,
    has_effects_in_gradient,
    may_hide_effects,
    refusing_hidden_effects,
)
from jaxckpt._checkpoint import checkpoint
from jaxckpt._loops.levels import Checkpoints, Levels, choose_levels

Carry = TypeVar("Carry")
_LoopBody = Callable[[Any, jax.Array, Any], tuple[Any, Any]]


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    checkpoints: Checkpoints = None,
) -> tuple[Carry, Any]:
    """`jax.lax.scan`, whose gradient keeps only a few of the carries and recomputes the others.

    Args:
        f: A function from `(carry, x)` to `(carry, y)`.
        init: The first carry.
        xs: A tree of arrays to scan over along their leading axis, or None.
        length: The number of steps, if `xs` doesn't give it.
        reverse: Whether to go from the last element to the first.
        unroll: How many steps each turn of the innermost loop runs. True is all of its steps.
        _split_transpose: Passed on to the innermost `jax.lax.scan`.
        checkpoints: The most carries to keep at once. The default, about `2 * sqrt(length)`,
            costs one forward pass more than a checkpoint per step. "min" is the fewest possible,
            about `2 * log2(length)`; a smaller number gives that too, with a warning.

    Returns:
        The last carry and the stacked `y`s, as `jax.lax.scan` does.

    Examples:
        >>> def total(rate):
        ...     return scan(lambda c, x: (c + rate * x, None), 0.0, jnp.arange(100.0))[0]
        >>> float(jax.grad(total)(1.0))
        4950.0
    """
    # jit traces `f` once for all the levels. A new lambda keeps it from reusing an earlier trace.
    step = jax.jit(lambda carry, x: f(carry, x))
    options: dict[str, Any] = {"reverse": reverse, "unroll": unroll}
    if _split_transpose:
        options["_split_transpose"] = True
    # This raises lax.scan's own errors.
    plain = jax.make_jaxpr(lambda: lax.scan(step, init, xs, length, **options))()
    xs = jax.tree.map(jnp.asarray, xs)
    length = len(jax.tree.leaves(xs)[0]) if length is None else int(length)
    levels = choose_levels(length, checkpoints)
    if runs_effects(plain.jaxpr):
        return lax.scan(
            checkpoint(step, prevent_cse=_unrolls(options)), init, xs, length, **options
        )
    if may_hide_effects(plain.jaxpr):
        step = edited(step, refusing_hidden_effects)
    if len(levels) == 1:
        return _checkpointed_scan(step, init, xs, length, **options)

    def read_and_step(carry: Any, index: jax.Array, x: Any) -> tuple[Any, Any]:
        return step(carry, jax.tree.map(lambda a, b: _same(_element(a, index), b), xs, x))

    return _nest(read_and_step, init, xs, 0, length, levels, options)


def runs_effects(loop: Jaxpr) -> bool:
    """Whether a loop has effects, which recomputing its steps would repeat. If so, warns."""
    found = any(map(has_effects_in_gradient, loop.eqns))
    if found:
        warnings.warn(
            "This loop has a host callback or a ref update, which must run only once, so its "
            "gradient keeps every step's carry. Move it out of the loop to keep fewer.",
            stacklevel=3,
        )
    return found


def _checkpointed_scan(
    body: Callable[..., Any], carry: Any, xs: Any, length: int | None = None, **options: Any
) -> tuple[Any, Any]:
    """One level: a scan whose gradient keeps only the carry of each step."""
    step = jax.checkpoint(body, prevent_cse=_unrolls(options))
    return lax.scan(step, carry, xs, length, **options)


def _unrolls(options: dict[str, Any]) -> bool:
    """Whether a checkpoint needs a barrier. The compiler can't merge work across loops."""
    unroll = options.get("unroll", False)
    return unroll if isinstance(unroll, bool) else unroll != 1


def _element(array: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


@jax.custom_jvp
def _same(value: jax.Array, twin: jax.Array) -> jax.Array:
    """Of two equal arrays, takes the value from the first and the derivative from the second.

    Each level copies a block of `xs`, which can outweigh all the carries. Reading values straight
    from `xs` lets the compiler drop those copies. Derivatives still go through the blocks, as
    otherwise each level would sum its own gradient for the whole of `xs`. Both arrays stay
    differentiable, because a scan can drop this rule from higher derivatives.
    """
    return value


_same.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _nest(
    step: _LoopBody, carry: Any, xs: Any, first: Any, length: int, levels: Levels, options: Any
) -> tuple[Any, Any]:
    """Runs the `length` steps from index `first`, whose elements are `xs`."""
    if len(levels) == 1:
        elements = (first + jnp.arange(length), xs)
        return _checkpointed_scan(lambda c, pair: step(c, *pair), carry, elements, **options)
    size, reverse = math.prod(levels[1:]), options["reverse"]
    count, rest = divmod(length, size)
    if count == 0:
        return _nest(step, carry, xs, first, rest, levels[1:], options)

    def block(carry: Any, start: Any, size: int = size) -> tuple[Any, Any]:
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), xs)
        return _nest(step, carry, part, first + start, size, levels[1:], options)

    starts = (rest if reverse else 0) + size * jnp.arange(count)
    carry, ys = _checkpointed_scan(block, carry, starts, reverse=reverse)
    ys = jax.tree.map(lambda y: y.reshape(count * size, *y.shape[2:]), ys)
    if rest == 0:
        return carry, ys
    carry, last = block(carry, 0 if reverse else count * size, rest)
    parts = (last, ys) if reverse else (ys, last)
    return carry, jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts)
