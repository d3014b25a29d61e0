"""Comparing a random program's plans with plain JAX. Each check returns a verdict, or raises."""

import functools
import random
import re
from unittest import mock

import jax
import numpy as np
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner import tuning
from jaxckpt._planner.costs.model import FLOPS, Roofline
from jaxckpt._planner.costs.speeds import REFERENCE
from jaxckpt._planner.driver.fusing import XLA
from jaxckpt._planner.driver.planning import Planning
from jaxckpt._planner.emit.rules import as_loss
from jaxckpt._planner.emit.step import PlannedStep
from jaxckpt._planner.frontend.program import trace
from jaxckpt._planner.ir.check import check
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.replicas import BatchSharding
from jaxckpt._planner.solve.settings import Settings
from tests.planner.checks import compiled_step, loops_in, memory, quickly

EQUAL, ILL_CONDITIONED = "equal", "ill-conditioned"


def forced(program, seed, *, checked=True, mesh=None):
    """Runs a schedule that was solved with no value too small to slice, on each cotangent.

    With an odd seed its attention is fused. With a `mesh`, its tokens are spread over "data".
    """
    rng = random.Random(seed)
    call = trace(program.loss, program.args, {}, 0, True, arrays=(jax.Array,))
    call.capture.discard()
    traced = call.program
    graph = Planning(traced).variant(XLA if seed % 2 else "").program.graph
    shardings = [None] * len(call.inputs)
    if mesh:
        specs = (jax.P("data") if x is program.args[1] else jax.P() for x in call.inputs)
        shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
        call = call._replace(inputs=jax.device_put(call.inputs, shardings))
    batch = BatchSharding(graph, shardings, traced.parameters)
    costs = rng.choice([FLOPS, FLOPS, Roofline(REFERENCE["cpu"])])
    # One schedule runs, so a number of slices is drawn for each use, and the others go unsolved.
    names = "MICROBATCHES", "SLICE_LEVELS", "FUSED_LEVELS"
    settings = Settings(costs, mesh.size if mesh else 1, smallest=0)
    with mock.patch.multiple(tuning, **{n: (rng.choice(getattr(tuning, n)),) for n in names}):
        candidates = all_candidates(batch.graph, settings)
    # Each scheme is as likely as any other, and its smallest candidate has the most rewrites.
    schemes = {}
    for candidate in sorted(candidates, key=lambda each: each.memory):
        schemes.setdefault(candidate.kind, []).append(candidate)
    schedules = [
        batch.reduced_once(each.build())
        for group in schemes.values()
        for each in (group[0], rng.choice(group))
    ]
    for schedule in schedules if checked else ():
        check(graph, schedule)
    schedule = rng.choice([s for s in schedules if any(loops_in(sum(s, ())))] or schedules)
    planned = as_loss(PlannedStep(graph, schedule), traced.step, traced.loss, traced.parameters)

    def compiled(loss, **options):
        def step(cotangent, params, others):
            def split(params):
                value, *aux = loss(*params, *others)
                return value, aux

            value, pull_back, aux = jax.vjp(split, params, has_aux=True)
            return [value, *aux], pull_back(cotangent)[0]

        others = call.inputs[traced.parameters :]
        run = quickly(step, np.float32(1), call.inputs[: traced.parameters], others, **options)
        return lambda cotangent, params: run(np.float32(cotangent), params, others)

    ours, plain, params = compiled(planned), compiled(traced.loss), call.inputs[: traced.parameters]

    def verdict(cotangent, plain):
        expected = functools.partial(plain, cotangent)
        return _verdict(
            program, ours(cotangent, params), expected, params, f"cotangent {cotangent}"
        )

    verdicts = [verdict(cotangent, plain) for cotangent in program.cotangents if cotangent < np.inf]
    if np.inf in program.cotangents:
        try:
            verdicts.append(verdict(np.inf, plain))
        except AssertionError:
            # XLA may turn a product with a mask into a choice, which hides that 0 * inf is NaN.
            verdicts.append(
                verdict(np.inf, compiled(traced.loss, xla_disable_hlo_passes="algsimp"))
            )
    return max(verdicts)


def budgeted(program, seed):
    """Plans through the public API. A budget that is refused must name one that is kept."""
    rng, loss, (params, *others) = random.Random(seed), program.loss, program.args
    plain = compiled_step(loss, *program.args, has_aux=True)
    options = {"has_aux": True, "objective": rng.choice(["time", "flops"])}
    budget = memory(plain) * rng.randint(5, 90) // 100
    try:
        plan = jaxckpt.plan(loss, *program.args, budget=budget, **options)
    except jaxckpt.BudgetError as error:
        assert error.minimum > budget, program.name
        budget = error.minimum
        plan = jaxckpt.plan(loss, *program.args, budget=budget, **options)
    ours = compiled_step(plan.apply(loss), *program.args, has_aux=True)
    assert plan.baseline_memory == memory(plain), program.name
    assert plan.memory == memory(ours) <= budget, program.name
    return _verdict(program, ours(*program.args), lambda p: plain(p, *others), params, "a budget")


def _verdict(program, actual, plain, params, case):
    """`EQUAL`, or `ILL_CONDITIONED` if rounding moves the plain step as far."""
    expected = plain(params)
    error = _distance(actual, expected)
    if error <= max(1e-4, 4 * program.epsilon):
        return EQUAL
    if _within_an_underflow(program, actual, expected):
        return ILL_CONDITIONED
    rng = np.random.default_rng(0)

    def nudged(x):
        return x * jnp.asarray(1 + program.epsilon * rng.uniform(-1, 1, x.shape), x.dtype)

    noise = max(_distance(plain(jax.tree.map(nudged, params)), expected) for _ in range(8))
    assert error <= 2 * noise, f"{program.name}, {case}: off by {error:.2g}, noise {noise:.2g}"
    return ILL_CONDITIONED


def _within_an_underflow(program, actual, expected):
    """Whether a program with fp16 is off by no more than one step of fp16's subnormals.

    The plain step rounds the gradient of each of a weight's two uses by up to half a step, and a
    sum over slices stays in float32.
    """
    step = float(jnp.finfo(jnp.float16).smallest_subnormal)

    @np.errstate(invalid="ignore")
    def rounded(a, e):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        return e + np.sign(a - e) * np.maximum(abs(a - e) - step, 0)

    beyond = jax.tree.map(lambda a, e: rounded(a, e).astype(e.dtype), actual, expected)
    has_fp16 = re.search(r"\bf16\[", str(jax.make_jaxpr(program.loss)(*program.args)))
    return has_fp16 and _distance(beyond, expected) <= 4 * program.epsilon


def _distance(actual, expected):
    """The largest error of an array, relative to its norm, where the plain step is finite."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    worst = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        pairs = []
        for a, e in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            assert (a.shape, a.dtype) == (e.shape, e.dtype)
            a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
            pairs.append((a[np.isfinite(e)], e[np.isfinite(e)]))
        # A gradient that is zero but for rounding is judged by the size of the others.
        floor = 1e-2 * max(np.linalg.norm(e) for _, e in pairs) + 1e-35
        errors = (np.linalg.norm(a - e) / max(np.linalg.norm(e), floor) for a, e in pairs)
        worst = max(worst, *(np.nan_to_num(error, nan=np.inf) for error in errors))
    return worst
