"""The trips that a planned step's loops over live rows take on a batch, without running the step.

Only the masks bear on them. So each such loop gives way to a note of its count, and JAX then drops
all the arithmetic, along with the weights that it would read.
"""

import collections
import functools
import re
import statistics

import jax
from jax import numpy as jnp
from jax.extend.core import Literal

from jaxckpt._planner.devices.pricing import LIVE_ROWS

_LOOP = re.compile(rf"nodes_\d+_to_\d+/{LIVE_ROWS}\d+")


def trips_of(closed, known):
    """A function from a loop's name and its most trips to its mean trips, as the time model asks.

    Args:
        closed: The step's jaxpr.
        known: The arrays of the inputs that hold the batch, by position.
    """
    counts = collections.defaultdict(list)

    def run(called, *args):
        jaxpr = getattr(called, "jaxpr", called)
        given = (*getattr(called, "consts", ()), *args)
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atoms):
            return [x.val if isinstance(x, Literal) else env[x] for x in atoms]

        for eqn in jaxpr.eqns:
            operands, params = read(eqn.invars), dict(eqn.params)
            name = _LOOP.search(str(eqn.source_info.name_stack))
            if eqn.primitive.name == "while" and name:
                # The one constant of its test is its count.
                jax.debug.callback(counts[name[0]].append, operands[0])
                outs = operands[len(operands) - len(eqn.outvars) :]
            elif eqn.primitive.name == "jit":
                outs = run(params["jaxpr"], *operands)
            elif eqn.primitive.name == "optimization_barrier":
                outs = operands
            elif eqn.primitive.name.startswith("attention_"):
                outs = [jnp.zeros(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
            else:
                if eqn.primitive.name == "scan":
                    params["jaxpr"] = noted(params["jaxpr"])
                elif eqn.primitive.name == "cond":
                    params["branches"] = tuple(map(noted, params["branches"]))
                outs = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
                outs = outs if eqn.primitive.multiple_results else [outs]
            env.update(zip(eqn.outvars, outs, strict=True))
        return read(jaxpr.outvars)

    def noted(called):
        return jax.make_jaxpr(functools.partial(run, called))(*called.in_avals)

    @jax.jit
    def count(known):
        types = enumerate(closed.in_avals)
        run(closed, *(known[i] if i in known else jnp.zeros(x.shape, x.dtype) for i, x in types))

    count(known)
    jax.effects_barrier()
    if not counts or not any(counts.values()):
        return None

    def trips(scope, most):
        name = _LOOP.search(scope)
        return statistics.fmean(map(int, counts[name[0]])) if name else most

    return trips
