"""What every planner test compares: the compiler's figure, and gradients against `jax.grad`."""

import jax
import numpy as np

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.ir.schedule import Barrier, directives
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings, unbeaten


def quickly(function, *args, **options):
    """Compiles with no machine-code optimization, as each program here runs once."""
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0, **options})


def compiled_step(loss, *args, **options):
    return quickly(jax.value_and_grad(loss, **options), *args)


def memory(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def normal(seed, *shape):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return jax.numpy.asarray(values / shape[0] ** 0.5 if len(shape) == 2 else values)


def assert_close(actual, expected, tolerance=1e-4):
    """Each array is within `tolerance` of its counterpart, relative to that one's largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, a), e in pairs:
        assert (a.shape, a.dtype) == (e.shape, e.dtype), path
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert np.isfinite(e).all(), path
        assert np.abs(a - e).max(initial=0) <= tolerance * np.abs(e).max(initial=0) + 1e-9, path


def forced_front(loss, *args):
    """The graph of a loss, and its candidates with no value too small to slice."""
    graph = prepare(loss, args, None, 0, False, None)[0].program.graph
    front = unbeaten(all_candidates(graph, Settings(smallest=0)), tolerance=0)
    for candidate in front:
        check(graph, candidate.build())
    return graph, front


def run_schedule(graph, schedule, *args):
    """The value and gradient of a loss that closes over no arrays, by one schedule."""
    check(graph, schedule)
    inputs = jax.tree.leaves(args)
    (value,), gradients = quickly(PlannedStep(graph, schedule).whole, *inputs)(*inputs)
    return value, jax.tree.unflatten(jax.tree.structure(args[0]), gradients)


def loops_in(steps):
    """Each chunk and scan pass in `steps`, at any depth."""
    return (step for step in directives(steps) if not isinstance(step, Barrier))
