"""The derivatives of a while loop, at every order. Everything here is flat arrays.

Only the first reverse derivative is written by hand, with `reversal`. The others are loops of the
same kind, so all take time in proportion to the steps taken:

- Forward mode is the loop whose carry holds the tangents too.
- The gradient `J(x)' g` changes by `J' dg + H(g) dx`, which is the gradient of that loop.
- `H` is symmetric, so the transpose of that change comes from the same gradient.

A zero tangent or cotangent is None, and is never made an array: it could meet an infinite
derivative, such as that of a norm which only the condition reads.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax import numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from jaxckpt._custom_vjp.primitives import Arrays, attach, linear, partial_jvp
from jaxckpt._loops import reversal


@dataclasses.dataclass(frozen=True, eq=False)
class BoundedLoop:
    """A bounded loop, as a function of its first carry followed by its constants.

    Attributes:
        step: From the carry and the constants to the next carry, whose first array says whether
            the loop goes on.
        size: How many arrays the carry has.
        max_steps: The bound.
        slots: How many carries a gradient keeps.
    """

    step: Callable[[Arrays], Arrays]
    size: int
    max_steps: int
    slots: int

    def __call__(self, args: Arrays) -> list[Any]:
        """The last carry."""
        fixed = _stopped(args)
        last = reversal.run(self._bound(fixed), fixed[: self.size], self.max_steps)
        return self._attach(last, args)

    def _bound(self, args: Arrays) -> reversal.Advance:
        return lambda carry: self.step([*carry, *args[self.size :]])

    def _attach(self, last: Arrays, args: Arrays) -> list[Any]:
        def jvp(operands: Arrays, tangents: Arrays) -> Any:
            return self._jvp(operands[self.size :], tangents[self.size :])

        return attach([*last, *args], self.size, ruled=self.size, jvp=jvp)

    def _jvp(self, args: Arrays, tangents: Arrays) -> Any:
        fixed, given = _stopped(args), _present(tangents)
        last, tape = reversal.record(
            self._bound(fixed), fixed[: self.size], self.max_steps, self.slots
        )
        moved = [i for i in self._moving(args, given) if i < self.size]
        if not moved:
            return self._attach(last, args), [None] * self.size
        stored, shape = jax.tree.flatten(tape)
        count = len(args)

        def push(held: Arrays, values: Arrays) -> list[Any]:
            found = self._tangents(held[:count], _spread(values, given, count))
            return [found[i] for i in moved]

        def pull(held: Arrays, values: Arrays) -> list[Any]:
            grads = _spread(values, moved, self.size)
            return self._gradients(held[:count], shape.unflatten(held[count:]), grads, given)

        avals = [jax.typeof(last[i]).to_tangent_aval() for i in moved]
        found = linear([*args, *stored], [tangents[i] for i in given], avals, push=push, pull=pull)
        return self._attach(last, args), _spread(found, moved, self.size)

    def _moving(self, args: Arrays, given: Iterable[int]) -> list[int]:
        """The arguments that have a tangent at some step, if at first those `given` have."""
        moving, seen = set(given), set()

        def note(carry: Arrays, tangents: Arrays) -> Any:
            moving.update(_present(tangents))
            return carry, tangents

        def probe(args: Arrays) -> Any:
            return attach(self.step(args), self.size, ruled=0, jvp=note)

        while seen != moving:
            seen = set(moving)
            tangents = [x if i in seen else None for i, x in enumerate(args)]
            jax.eval_shape(lambda *pair: partial_jvp(probe, *pair), list(args), tangents)
        return sorted(moving)

    def _tangents(self, args: Arrays, tangents: Arrays) -> list[Any]:
        """Forward mode."""
        size, moving = self.size, self._moving(args, _present(tangents))
        moved = [i for i in moving if i < size]
        end = size + len(moved)

        def step(both: Arrays) -> list[Any]:
            constants = both[end : len(args) + len(moved)]
            values = [*both[size:end], *both[len(args) + len(moved) :]]
            carry, found = partial_jvp(
                self.step, [*both[:size], *constants], _spread(values, moving, len(args))
            )
            return [*carry, *(found[i] for i in moved)]

        values = [jnp.zeros_like(args[i]) if tangents[i] is None else tangents[i] for i in moving]
        both = [*args[:size], *values[: len(moved)], *args[size:], *values[len(moved) :]]
        last = dataclasses.replace(self, step=step, size=end)(both)
        return _spread(last[size:], moved, size)

    def _gradients(self, args: Arrays, tape: Any, grads: Arrays, wanted: list[int]) -> list[Any]:
        """Reverse mode, for the `wanted` arguments."""
        used, count = _present(grads), len(args)
        found = self._unwind(_stopped(args), tape, _stopped(grads), wanted)

        def change(held: Arrays, dargs: Arrays, dgrads: Arrays) -> tuple[list[Any], list[Any]]:
            """`J' dgrads + H dargs` for every floating-point argument, and `J dargs`."""
            args, grads = held[:count], held[count:]
            floats = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.inexact)]

            def product(values: Arrays) -> tuple[Any, list[Any]]:
                at = _replaced(args, values, floats)
                pushed = self._tangents(at, dargs) if _present(dargs) else [None] * self.size
                pushed, terms = [pushed[i] for i in used], []
                if _present(dgrads):
                    last = self(at)
                    terms = list(zip((last[i] for i in used), dgrads, strict=True))
                return _inner([*terms, *zip(pushed, grads, strict=True)]), pushed

            found, pushed = jax.grad(product, has_aux=True)([args[i] for i in floats])
            return _spread(found, floats, count), pushed

        def jvp(operands: Arrays, tangents: Arrays) -> Any:
            held, tangents = operands[len(wanted) :], tangents[len(wanted) :]
            given = _present(tangents)

            def push(held: Arrays, values: Arrays) -> list[Any]:
                full = _spread(values, given, len(held))
                found, _ = change(held, full[:count], full[count:])
                return [found[i] for i in wanted]

            def pull(held: Arrays, values: Arrays) -> list[Any]:
                found, pushed = change(held, _spread(values, wanted, count), [None] * len(used))
                both = [*found, *pushed]
                return [jnp.zeros_like(held[i]) if both[i] is None else both[i] for i in given]

            values = attach(operands, len(wanted), ruled=len(wanted), jvp=jvp)
            avals = [jax.typeof(x).to_tangent_aval() for x in values]
            return values, linear(held, [tangents[i] for i in given], avals, push=push, pull=pull)

        operands = [*found, *args, *(grads[i] for i in used)]
        return attach(operands, len(wanted), ruled=len(wanted), jvp=jvp)

    def _unwind(self, args: Arrays, tape: Any, grads: Arrays, wanted: list[int]) -> list[Any]:
        read = self._read(args, _present(grads))
        active = [i for i in self._moving(args, wanted) if i in read]
        carried = [i for i in active if i < self.size]

        def back(carry: Arrays, sums: Arrays) -> list[Any]:
            at = [*carry, *args[self.size :]]

            def step(values: Arrays) -> list[Any]:
                new = self.step(_replaced(at, values, active))
                return [new[i] for i in carried]

            (found,) = jax.vjp(step, [at[i] for i in active])[1](list(sums[: len(carried)]))
            # Selecting keeps the NaNs of a lane that has finished out of its gradient.
            return [
                lax.select(carry[0], new if i < self.size else old + new, old)
                for i, new, old in zip(active, found, sums, strict=True)
            ]

        known = {i: grads[i] for i in _present(grads)}
        start = [known[i] if i in known else jnp.zeros_like(args[i]) for i in active]
        sums = reversal.unwind(self._bound(args), back, tape, start, self.max_steps)
        if self.max_steps >= reversal.REVERSIBLE:
            sums = reversal.refused_if_too_long(tape, sums)
        found = dict(zip(active, sums, strict=True))
        return [found[i] if i in found else jnp.zeros_like(args[i]) for i in wanted]

    def _read(self, args: Arrays, outputs: Iterable[int]) -> set[int]:
        """The arguments on which some `outputs` of the last carry may depend."""
        jaxpr = jax.make_jaxpr(self.step)(list(args)).jaxpr
        read, seen = set(outputs), set()
        while seen != read:
            seen = set(read)
            _, used = dce_jaxpr(jaxpr, [i in seen for i in range(self.size)])
            read.update(i for i, use in enumerate(used) if use)
        return read


def _stopped(arrays: Arrays) -> list[Any]:
    return lax.stop_gradient(list(arrays))


def _present(arrays: Arrays) -> list[int]:
    return [i for i, x in enumerate(arrays) if x is not None]


def _replaced(arrays: Arrays, values: Arrays, positions: Sequence[int]) -> list[Any]:
    given = dict(zip(positions, values, strict=True))
    return [given.get(i, x) for i, x in enumerate(arrays)]


def _spread(values: Arrays, positions: Sequence[int], count: int) -> list[Any]:
    return _replaced([None] * count, values, positions)


def _inner(pairs: Iterable[tuple[Any, Any]]) -> jax.Array:
    """The product by which JAX pairs tangents with cotangents."""
    terms = [(a * b).sum().real for a, b in pairs if a is not None and b is not None]
    with jax.numpy_dtype_promotion("standard"):
        return sum(terms, jnp.float32(0))
