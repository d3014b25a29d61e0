"""Bounds on the plain step's temporaries, which save a compile if they are far from the limit."""

from typing import Any

from jaxckpt._base.jaxprs import all_equations
from jaxckpt._base.sizes import nbytes
from jaxckpt._planner import tuning
from jaxckpt._planner.costs.estimate import usage
from jaxckpt._planner.frontend.written import AsWritten, in_order
from jaxckpt._step.driver.variants import Variants


def most_temporaries(jaxpr: Any) -> int:
    """The bytes of every value that a program computes, as if none were ever freed or fused."""
    return sum(nbytes(var.aval) for eqn in all_equations(jaxpr.eqns) for var in eqn.outvars)


def least_temporaries(variants: Variants) -> float:
    """A share of the estimate for the step's largest gradient as it is written, on one device.

    It is 0 for a short program, which is quick to compile and whose estimate is the least sure.
    """
    boundary, estimates = variants.boundary, [0]
    if sum(1 for _ in all_equations(boundary.closed.jaxpr.eqns)) < tuning.LONG_PROGRAM:
        return 0
    # Inside a `shard_map`, a graph can only be built while the step is being traced.
    for program in (each.program for each in variants.gradients if not each.target.manual):
        graph = AsWritten(program.step, program.outputs, boundary.target.quirks).graph
        results = graph.step.results
        estimates.append(usage(graph, in_order(graph).steps, keep=results).peak)
    return tuning.SURELY_NEEDED * max(estimates) / boundary.target.devices
