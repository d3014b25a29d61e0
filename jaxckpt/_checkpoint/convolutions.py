"""Keeping convolutions fast in a checkpoint that runs under a conditional, as on older JAX."""

from jax.extend.core import Jaxpr, JaxprEqn

from jaxckpt._base.convolutions import convolve_with_fast_gradients
from jaxckpt._base.jaxprs import contains
from jaxckpt._checkpoint.jaxprs import Flat, as_function, chained, operands, part_of, rewritten

_CONVOLUTION = "conv_general_dilated"


def has_convolution(eqn: JaxprEqn) -> bool:
    return contains(eqn, lambda inner: inner.primitive.name == _CONVOLUTION)


def with_fast_convolutions(jaxpr: Jaxpr) -> Flat:
    """The program as a function."""

    def step(eqn: JaxprEqn) -> tuple[Jaxpr, Flat]:
        if eqn.primitive.name == _CONVOLUTION and len(operands(eqn)) == 2:
            part = part_of(jaxpr, operands(eqn), eqn.outvars, [eqn])
            return part, lambda x, kernel: [convolve_with_fast_gradients(x, kernel, eqn.params)]
        new = rewritten(eqn, with_fast_convolutions) if has_convolution(eqn) else eqn
        part = part_of(jaxpr, operands(eqn), eqn.outvars, [new])
        return part, as_function(part)

    return chained(jaxpr, [step(eqn) for eqn in jaxpr.eqns])
