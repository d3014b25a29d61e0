"""Running a loop of unknown length, and then its steps backwards, with a fixed number of slots.

Forwards, the carry is stored at every multiple of a stride, which doubles whenever the slots set
aside for that are full. Step `i` goes to slot `i % online`, and `online` is odd. So the multiples
of any power of two fall in distinct slots, and no carry moves when the stride doubles.

Backwards, those carries are the bottom of a stack. The span above the top one is reversed by
binomial checkpointing (Griewank, 1992) in the free slots: with `c` of them, and running no step
more than `r` times, that reverses `comb(c + r, r)` steps.

Every loop here stops with the steps that were taken. None is differentiated: see `derivatives`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.custom_batching import custom_vmap

Arrays = Sequence[Any]
# A carry's first array says whether the loop goes on.
Advance = Callable[[Arrays], Arrays]

# Steps are counted in two int32 words of this size. Only the low one is left for the way back,
# where a stride times the slots must fit too.
REVERSIBLE = 2**30
MOST_STEPS = REVERSIBLE**2


class Tape(NamedTuple):
    """What the way back needs.

    Attributes:
        steps: How many steps were taken, or -1 if too many to reverse.
        stride: The distance between the stored carries.
        slots: For each array of the carry, a stack of them.
    """

    steps: Any
    stride: Any
    slots: Arrays


def run(step: Advance, carry: Arrays, max_steps: int) -> list[Any]:
    """The last carry."""
    return _loop(step, carry, max_steps, None, lambda *_: None)[0]


def record(step: Advance, carry: Arrays, max_steps: int, slots: int) -> tuple[list[Any], Tape]:
    """The last carry, and a tape with `slots` carries."""
    online = _online(max_steps, slots)

    def store(tape: Any, index: jax.Array, carry: Arrays) -> Any:
        stride, stacks = tape
        stride = jnp.where(index == online * stride, 2 * stride, stride)
        # The last slot is free for now, and a write is cheaper than a conditional's copies.
        slot = jnp.where(index % stride == 0, index % online, slots - 1)
        return stride, _put(stacks, slot, carry)

    empty = jnp.int32(1), [lax.broadcast(x, (slots,)) for x in carry]
    last, (high, low), (stride, stacks) = _loop(step, carry, max_steps, empty, store)
    return last, Tape(jnp.where(high > 0, -1, low), stride, stacks)


def unwind(
    step: Advance, back: Callable[[Arrays, Any], Any], tape: Tape, state: Any, max_steps: int
) -> Any:
    """Folds `state = back(carry, state)` over the carries that the steps were given, last first."""
    slots = len(tape.slots[0])
    online = _online(max_steps, slots)
    reach = jnp.asarray(_reach(slots, slots - online, 2 * min(max_steps, REVERSIBLE) // online))
    levels = jnp.arange(slots, dtype=jnp.int32)
    starts = jnp.minimum(levels, online - 1) * tape.stride
    slot_of = jnp.where(levels < online, starts % online, levels)

    def undo_one(turn: Any) -> Any:
        end, top, starts, stacks, state = turn

        def push(stack: Any) -> Any:
            top, starts, stacks, carry = stack
            length, free = end - starts[top], slots - 1 - top
            repeats = (reach[free] < length).sum()
            # The least advance after which both parts can be reversed with the fewest repeats.
            least = jnp.where(repeats > 1, reach[free, jnp.maximum(repeats - 2, 0)], 1)
            advance = jnp.maximum(length - reach[free - 1, repeats], least)
            carry = lax.fori_loop(jnp.int32(0), advance, lambda _, c: _guarded(step, c), carry)
            starts = starts.at[top + 1].set(starts[top] + advance)
            return top + 1, starts, _put(stacks, slot_of[top + 1], carry), carry

        carry = [lax.dynamic_index_in_dim(x, slot_of[top], keepdims=False) for x in stacks]
        if slots > online:
            top, starts, stacks, carry = lax.while_loop(
                lambda stack: stack[1][stack[0]] < end - 1, push, (top, starts, stacks, carry)
            )
        return end - 1, top - 1, starts, stacks, back(carry, state)

    first = tape.steps, (tape.steps - 1) // tape.stride, starts, list(tape.slots), state
    return lax.while_loop(lambda turn: turn[0] > 0, undo_one, first)[-1]


def refused_if_too_long(tape: Tape, gradients: Arrays) -> list[Any]:
    """The gradients, or an error as they are computed if the loop took too many steps."""

    def refuse() -> None:
        raise ValueError(
            f"A jaxckpt.while_loop took {REVERSIBLE} steps or more, which is too many for a "
            "gradient. Lower max_steps, or run several loops one after another."
        )

    # A device that goes on after an error gets NaN. The answer is read, so that XLA keeps the call.
    like = jax.ShapeDtypeStruct((), jnp.int32)
    answer = lax.cond(tape.steps < 0, lambda: jax.pure_callback(refuse, like), lambda: jnp.int32(1))
    return [jnp.where((tape.steps >= 0) & (answer == 1), x, jnp.nan) for x in gradients]


def _loop(
    step: Advance, carry: Arrays, max_steps: int, tape: Any, store: Callable[..., Any]
) -> Any:
    most_high, most_low = divmod(max_steps, REVERSIBLE)

    def goes_on(turn: Any) -> jax.Array:
        carry, (high, low), _ = turn
        return _any(carry[0]) & ((high < most_high) | (low < most_low))

    def advance(turn: Any) -> Any:
        carry, (high, low), tape = turn
        count = high + (low + 1) // REVERSIBLE, (low + 1) % REVERSIBLE
        return _guarded(step, carry), count, store(tape, low, carry)

    return lax.while_loop(goes_on, advance, (list(carry), (jnp.int32(0), jnp.int32(0)), tape))


def _guarded(step: Advance, carry: Arrays) -> list[Any]:
    """Under vmap, all lanes take the same steps, and one that has finished keeps its carry."""
    return [lax.select(carry[0], new, old) for new, old in zip(step(carry), carry, strict=True)]


def _put(stacks: Arrays, slot: Any, carry: Arrays) -> list[Any]:
    return [
        lax.dynamic_update_index_in_dim(stack, x, slot, 0, allow_negative_indices=False)
        for stack, x in zip(stacks, carry, strict=True)
    ]


def _online(max_steps: int, slots: int) -> int:
    """The slots for the way there: all if each step has one, or else an odd three quarters."""
    return slots if slots >= max_steps else (3 * slots // 4 - 1) | 1


def _reach(slots: int, free: int, longest: int) -> np.ndarray:
    """`comb(c + r, r)`, for enough `r` to reverse `longest` steps with `free` slots."""
    repeats = next(r for r in itertools.count() if not free or math.comb(free + r, r) >= longest)
    table = [
        [min(math.comb(c + r, r), REVERSIBLE) for r in range(repeats + 1)] for c in range(slots)
    ]
    return np.array(table, np.int32)


@custom_vmap
def _any(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any lane of any enclosing vmap.

    With a condition for each lane, JAX would select among all the slots at every step.
    """
    return flag


@_any.def_vmap
def _(axis_size: int, in_batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any(flags.any()), False
