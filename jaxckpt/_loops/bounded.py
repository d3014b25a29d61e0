"""A reverse-differentiable while loop, whose time follows the steps that it takes."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax import numpy as jnp
from jax.core import eval_jaxpr

from jaxckpt._base.aliases import required
from jaxckpt._base.effects import refusing_hidden_effects
from jaxckpt._checkpoint import checkpoint
from jaxckpt._checkpoint.call import NOT_GIVEN
from jaxckpt._loops.derivatives import BoundedLoop
from jaxckpt._loops.levels import Checkpoints, carries_allowed, check_count
from jaxckpt._loops.nested import runs_effects
from jaxckpt._loops.reversal import MOST_STEPS, REVERSIBLE

Carry = TypeVar("Carry")

# Every slot is filled once however few steps run, so their default number stops growing here.
# These reverse a thousand steps with about three more forward passes, and a million with five.
_DEFAULT_SLOTS = 32


def while_loop(
    cond: Callable[[Carry], Any] = NOT_GIVEN,
    body: Callable[[Carry], Carry] = NOT_GIVEN,
    init: Carry = NOT_GIVEN,
    *,
    max_steps: int,
    checkpoints: Checkpoints = None,
    cond_fun: Callable[[Carry], Any] = NOT_GIVEN,
    body_fun: Callable[[Carry], Carry] = NOT_GIVEN,
    init_val: Carry = NOT_GIVEN,
) -> Carry:
    """`jax.lax.while_loop` with a bound on its steps, and a reverse-mode derivative.

    Args:
        cond: A function from the carry to a boolean scalar: whether to go on.
        body: A function from the carry to the next one.
        init: The first carry.
        max_steps: The loop stops after this many steps, even if `cond` still holds. A generous
            bound costs no time.
        checkpoints: The most carries to keep at once. The default is about `2 * sqrt(max_steps)`,
            up to 32, and "min" is about `2 * log2(max_steps)`, up to the same.
        cond_fun: `jax.lax.while_loop`'s name for `cond`.
        body_fun: Its name for `body`.
        init_val: Its name for `init`.

    Returns:
        The last carry.

    Examples:
        >>> def halve(x):
        ...     return while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=100)
        >>> float(jax.grad(halve)(10.0))
        0.0625
    """
    cond = required(NOT_GIVEN, cond=cond, cond_fun=cond_fun)
    body = required(NOT_GIVEN, body=body, body_fun=body_fun)
    init = required(NOT_GIVEN, init=init, init_val=init_val)
    max_steps = min(check_count(max_steps, argument="max_steps", least=0), MOST_STEPS)
    slots = _slots(min(max_steps, REVERSIBLE), checkpoints)
    # New lambdas keep jit from reusing an earlier trace.
    goes_on, advance = jax.jit(lambda carry: cond(carry)), jax.jit(lambda carry: body(carry))
    # This raises lax.while_loop's own errors, and finds the dtypes that it gives Python scalars.
    plain = jax.make_jaxpr(lambda: lax.while_loop(goes_on, advance, init))()
    # A pytree may check its fields, so it is never built from shapes.
    leaves, tree = jax.tree.flatten(init)
    init = tree.unflatten(map(_promote, leaves, plain.out_avals))

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        carry = advance(state[1])
        return goes_on(carry), carry

    state = goes_on(init), init
    if runs_effects(plain.jaxpr):
        return _keeping_every_carry(step, state, max_steps)[1]
    # What the functions close over becomes arguments, so that the loop's rules can see it.
    closed = jax.make_jaxpr(step)(state)
    first, shape = jax.tree.flatten(state)
    jaxpr, size = refusing_hidden_effects(closed.jaxpr), len(first)
    loop = BoundedLoop(
        lambda args: eval_jaxpr(jaxpr, args[size:], *args[:size]), size, max_steps, slots
    )
    return shape.unflatten(loop([*first, *map(jnp.asarray, closed.consts)]))[1]


def _slots(max_steps: int, checkpoints: Checkpoints) -> int:
    if checkpoints is None or isinstance(checkpoints, str):
        slots = min(carries_allowed(max_steps, checkpoints), _DEFAULT_SLOTS)
    elif check_count(checkpoints, argument="checkpoints", least=1) >= _DEFAULT_SLOTS:
        slots = int(checkpoints)
    else:
        slots = min(carries_allowed(max_steps, checkpoints, stacklevel=4), _DEFAULT_SLOTS)
    return max(min(slots, max_steps), 1)


def _keeping_every_carry(step: Callable[[Any], Any], state: Any, max_steps: int) -> Any:
    if max_steps >= REVERSIBLE:
        raise ValueError(
            f"max_steps={max_steps} is too many for a loop with a host callback or a ref update, "
            "which keeps a carry for each. Lower it, or move the effect out of the loop."
        )
    once = checkpoint(step, prevent_cse=False)
    return lax.fori_loop(0, max_steps, lambda _, s: lax.cond(s[0], once, lambda s: s, s), state)


def _promote(value: Any, like: Any) -> Any:
    return jnp.asarray(value, None if jax.typeof(value).dtype == like.dtype else like.dtype)
