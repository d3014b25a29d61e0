"""Giving a call's outputs their derivatives, at every order. Everything here is flat arrays.

The forward function has already run, on inputs cut off from differentiation. What remains is an
identity on its outputs, whose operands are, in order:

1. the outputs. They have tangents of their own only through what the function closes over;
2. the saved intermediates;
3. the inputs, and whatever else the rules read.

The backward rule is ordinary JAX code, so a second derivative differentiates it, and needs the
derivatives of what it reads. A saved output has the rule's. A saved intermediate has autodiff's.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxckpt._base.effects import edited, for_second_run
from jaxckpt._base.private import messages
from jaxckpt._custom_vjp.primitives import Arrays, attach, linear, partial_jvp

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclasses.dataclass(frozen=True, eq=False)
class DerivativeRule:
    """The derivatives of one call.

    Attributes:
        name: The layer's, for errors.
        outputs: How many outputs there are.
        made: How many intermediates there are.
        inputs: The operands that the rules differentiate.
        saved: The operands that the rules read.
        backward: From the saved operands, the outputs' gradients and the operands that need
            gradients, to those gradients.
        forward: From the saved operands, some operands' tangents and those operands, to the
            outputs' tangents. None if there is no such rule.
        remake: From all operands to the intermediates, by running the function again.
        unprepared: The inputs whose gradients a deferred function was told are not needed.
        again: For a deferred function, from all operands to the outputs, by calling it again.
    """

    name: str
    outputs: int
    made: int
    inputs: range
    saved: Sequence[int]
    backward: Callable[[Arrays, Arrays, Sequence[int]], list[Any]]
    forward: Callable[[Arrays, Arrays, Sequence[int]], list[Any]] | None
    remake: Callable[[Arrays], Arrays]
    unprepared: frozenset[int] = frozenset()
    again: Callable[[Arrays], Arrays] | None = None

    def apply(self, operands: Arrays) -> list[Any]:
        """The outputs, with this rule attached."""
        first = functools.partial(self._attach, count=self.outputs)
        if self.forward is not None or self.again is not None:
            return first(operands)
        call = jax.custom_vjp(first)
        call.defvjp(self._save, self._pull, symbolic_zeros=True)
        try:
            return call(list(operands))
        except TypeError as error:
            if not messages.is_about_forward_mode(error):
                raise
            raise self._no_forward_mode("") from None

    def _attach(self, operands: Arrays, count: int) -> list[Any]:
        jvp = functools.partial(self._jvp, count=count)
        return attach(operands, count, ruled=self.outputs, jvp=jvp)

    def _values(self, operands: Arrays) -> list[Any]:
        """The operands, each with its derivative."""
        count = self.outputs + self.made
        return [*self._attach(operands, count), *operands[count:]]

    def _save(self, primals: Arrays) -> Any:
        values = self._values([p.value for p in primals])
        needs = _NeededInputs(tuple(p.perturbed for p in primals))
        return values[: self.outputs], ([values[i] for i in self.saved], needs)

    def _pull(self, residuals: Any, grads: Arrays) -> tuple[list[Any]]:
        saved, needs = residuals
        grads = [zeros(g.aval) if isinstance(g, SymbolicZero) else g for g in grads]
        found = {i: g for i, g in enumerate(grads) if needs.flags[i]}
        if wanted := [i for i in self.inputs if needs.flags[i]]:
            found.update(zip(wanted, self.backward(saved, grads, wanted), strict=True))
        return ([found.get(i) for i in range(len(needs.flags))],)

    def _jvp(self, operands: Arrays, tangents: Arrays, count: int) -> tuple[list[Any], list[Any]]:
        values, found = self._values(operands), list(tangents[:count])
        wanted = [i for i in self.inputs if tangents[i] is not None]
        if not wanted:
            return values[:count], found
        avals = [jax.typeof(x).to_tangent_aval() for x in values[: self.outputs]]
        moving = [t if i in self.inputs else None for i, t in enumerate(tangents)]
        if self.again is not None and not self.unprepared.isdisjoint(wanted):
            # An outer derivative is by another argument, for which nothing was saved.
            more = partial_jvp(self.again, operands, moving)[1]
        else:
            more = linear(
                [values[i] for i in self.saved],
                [tangents[i] for i in wanted],
                avals,
                push=functools.partial(self._push, wanted=wanted, avals=avals),
                pull=lambda saved, grads: self.backward(saved, _filled(grads, avals), wanted),
            )
        if count > self.outputs:
            more = [*more, *partial_jvp(self._remade, operands, moving)[1]]
        return values[:count], [b if a is None else a + b for a, b in zip(found, more, strict=True)]

    def _remade(self, operands: Arrays) -> Arrays:
        """The intermediates again, without the function's effects, which have happened."""
        cause = f"A second derivative runs the forward function of {self.name} again"
        try:
            return edited(self.remake, functools.partial(for_second_run, cause=cause))(operands)
        except _NEEDS_VALUES:
            # Its Python code reads its arrays, so it can only run as it first did.
            return self.remake(operands)

    def _push(self, saved: Arrays, tangents: Arrays, wanted: Sequence[int], avals: Arrays) -> Any:
        if self.forward is not None:
            return self.forward(saved, tangents, wanted)
        # Forward mode over reverse mode, as in a Hessian: the backward rule is all there is.
        try:
            transposed = jax.linear_transpose(
                lambda grads: self.backward(saved, grads, wanted), [*map(zeros, avals)]
            )
            return transposed(list(tangents))[0]
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise self._no_forward_mode(", and its backward rule can't be transposed") from error

    def _no_forward_mode(self, detail: str) -> TypeError:
        return TypeError(
            f"The custom_vjp {self.name} has no forward-mode (jvp) rule{detail}. "
            f"Add one with @{self.name}.jvp, or use reverse mode, such as jax.jacrev."
        )


def defer(run: Callable[[Arrays, Sequence[int]], Arrays], inputs: Arrays) -> Arrays:
    """`run(inputs, wanted)`, called once JAX says which of the inputs are differentiated."""

    @jax.custom_jvp
    def call(*inputs: Any) -> Arrays:
        return run(inputs, ())

    def jvp(primals: Arrays, tangents: Arrays) -> Any:
        absent = [isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0 for t in tangents]
        given = [None if zero else t for t, zero in zip(tangents, absent, strict=True)]
        wanted = [i for i, zero in enumerate(absent) if not zero]
        return partial_jvp(lambda inputs: run(inputs, wanted), primals, given)

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*inputs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NeededInputs:
    flags: tuple[bool, ...]


def _filled(grads: Arrays, avals: Arrays) -> list[Any]:
    return [zeros(aval) if g is None else g for g, aval in zip(grads, avals, strict=True)]


def zeros(aval: Any) -> jax.Array:
    """Zeros of a type, with its sharding and the mesh axes that it varies over."""
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return vary(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), aval)


def vary(x: jax.Array, aval: Any) -> jax.Array:
    """Under `shard_map`, marks `x` as varying over every mesh axis that `aval` does."""
    missing = aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x
