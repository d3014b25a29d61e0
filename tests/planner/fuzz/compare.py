"""Comparing a random program's plans with plain JAX. Each check returns a verdict, or raises.

Both sides give three groups of arrays: the outputs, the gradients and the effects. Their structure,
types, weak types and shardings must be the same, and their values close.
"""

import functools
import random
import re
from unittest import mock

import jax
import numpy as np
from flax import nnx
from jax import numpy as jnp

import jaxckpt
import jaxckpt.nnx
from jaxckpt._planner.emit.derivatives import AS_IT_IS
from jaxckpt._planner.emit.rules import as_loss, as_step
from jaxckpt._planner.frontend.program import trace
from jaxckpt._step.driver.variants import AS_WRITTEN, ORDERED
from tests.planner.checks import compiled_step, memory, quickly
from tests.planner.fuzz import effects, schedules
from tests.step import steps

EQUAL, ILL_CONDITIONED = "equal", "ill-conditioned"
# What whole steps are compared with, unless it is `against_uncompiled_jax`.
plain_jit = jax.jit


class RefusedByJax(Exception):
    """Plain JAX can't run the program, as with an ordered callback in a checkpoint."""


def _reference(function, *args, **options):
    effects.tally()  # A ref that is first made under a derivative would be a tracer.
    try:
        return quickly(function, *args, **options)
    except Exception as error:
        raise RefusedByJax(f"{type(error).__name__}: {error}") from error


def against_uncompiled_jax():
    """Within it, plain JAX runs one operation at a time, where XLA can fuse nothing wrongly."""

    def uncompiled(function, *_, **__):
        return jax.disable_jit()(function)

    return mock.patch.multiple(__name__, _reference=uncompiled, plain_jit=uncompiled)


def _placed(program, mesh):
    """The arguments. With a `mesh`, the batch is spread over "data"."""
    if not mesh:
        return program.args
    whole, spread = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("data")))
    return jax.device_put(program.args, (whole, spread, whole))


def _is_spread(args):
    return any(len(x.devices()) > 1 for x in jax.tree.leaves(args))


class _Forced:
    """A program's gradient by a drawn schedule."""

    def __init__(self, program, args, seed, **options):
        self._call = trace(program.loss, args, {}, 0, True, arrays=(jax.Array,))
        self._call.capture.discard()
        self._traced = self._call.program
        self._aux = jax.tree.structure(dict.fromkeys(program.aux, 0) or None)
        shardings = [x.sharding if _is_spread(args) else None for x in jax.tree.leaves(args)]
        shardings += [None] * (len(self._call.inputs) - len(shardings))
        self._planned = schedules.gradient(random.Random(seed), self._traced, shardings, **options)

    def _inputs(self, args):
        return *jax.tree.leaves(args), *self._call.inputs[self._call.explicit :]

    def loss(self, *args):
        """As from `plan.apply`."""
        traced = self._traced
        planned = as_loss(self._planned, traced.step, traced.loss, traced.parameters)
        value, *aux = planned(*self._inputs(args))
        return value, self._aux.unflatten(aux)

    def value_and_grad(self, *args):
        """As from `jaxckpt.value_and_grad`."""
        planned = as_step(self._planned, self._traced.step, self._traced.outputs, AS_IT_IS)
        (value, *aux), gradients = planned(*self._inputs(args))
        return (value, self._aux.unflatten(aux)), self._call.gradient_tree.unflatten(gradients)


def _pulled_back(loss):
    def step(cotangent, params, *others):
        value, pull_back, aux = jax.vjp(lambda p: loss(p, *others), params, has_aux=True)
        return (value, aux), pull_back(cotangent)[0]

    return step


def forced(program, seed, *, mesh=None, **options):
    """Runs a drawn schedule on each cotangent. `schedules.gradient` describes the options."""
    args, step = _placed(program, mesh), _pulled_back(program.loss)
    plain = _reference(step, np.float32(1), *args)
    planned = _Forced(program, args, seed, **options)
    ours = quickly(_pulled_back(planned.loss), np.float32(1), *args)

    def verdict(cotangent, plain):
        pair = (functools.partial(each, np.float32(cotangent)) for each in (ours, plain))
        return _verdict(program, *pair, args, f"cotangent {cotangent}", finite=cotangent == 1)

    verdicts = [verdict(cotangent, plain) for cotangent in program.cotangents if cotangent < np.inf]
    if np.inf in program.cotangents:
        try:
            verdicts.append(verdict(np.inf, plain))
        except AssertionError:
            # XLA may turn a product with a mask into a choice, which hides that 0 * inf is NaN.
            literal = quickly(step, np.float32(1), *args, xla_disable_hlo_passes="algsimp")
            verdicts.append(verdict(np.inf, literal))
    return EQUAL if set(verdicts) == {EQUAL} else ILL_CONDITIONED


def whole(program, seed, *, mesh=None, **options):
    """Runs a drawn schedule as `jaxckpt.value_and_grad` does, with no cotangent."""
    args = _placed(program, mesh)
    plain = _reference(jax.value_and_grad(program.loss, has_aux=True), *args)
    ours = quickly(_Forced(program, args, seed, **options).value_and_grad, *args)
    return _verdict(program, ours, plain, args, "a gradient")


def stock(program, seed, **options):
    """Runs JAX's own gradient in a step. The loss may be scaled, and its value may go unused."""
    rng = random.Random(f"stock {seed}")
    scale, has_value = rng.choice([1.0, 1.0, -0.37, 2.0**12]), rng.random() < 0.7

    def scaled(*args):
        value, aux = program.loss(*args)
        return value if scale == 1 else value * scale, aux

    def step(*args):
        (value, aux), gradients = jax.value_and_grad(scaled, has_aux=True)(*args)
        return (value if has_value else None, aux), gradients

    return _in_a_step(program, step, seed, f"a stock gradient times {scale}", **options)


def forward(program, seed, **options):
    """Runs the loss in a step that takes no gradient."""
    return _in_a_step(program, lambda *args: (program.loss(*args), {}), seed, "a loss", **options)


def _in_a_step(program, step, seed, case, *, mesh=None, **options):
    rng, args = random.Random(seed), _placed(program, mesh)
    plain, mode = _reference(step, *args), rng.choice([AS_WRITTEN, AS_WRITTEN, ORDERED])
    boundary = steps.variants_of(step, args).boundary
    with schedules.step(rng, boundary, mode, **options) as (variants, choice):
        assert choice.schedules or _is_too_light(step, args), f"{program.name}: no region was found"
        return _verdict(program, steps.as_step(variants, choice), plain, args, case)


def _is_too_light(step, args):
    """With no gradient, only matmuls make a region that is worth planning."""
    jaxpr, (_, gradients) = jax.make_jaxpr(step, return_shape=True)(*args)
    return not gradients and "dot_general" not in str(jaxpr)


def _tangents(_, gradient, params, *others):
    return jax.jvp(lambda p: gradient(p, *others), (params,), (params,))[1][1], {}


def _penalty(_, gradient, params, *others):
    def size(params):
        return jnp.sum(jnp.square(gradient(params, *others)[1]["place"]))

    return jax.value_and_grad(size)(params)


def _mapped(_, gradient, params, *others):
    def tangent(place):
        def of_place(place):
            return gradient(params | {"place": place}, *others)[1]["place"]

        return jax.jvp(of_place, (params["place"],), (place,))

    return jax.vmap(tangent)(jnp.stack([params["place"], jnp.cos(params["place"])]))


def _penalty_of_the_loss(loss, _, *args):
    return _penalty(None, jax.value_and_grad(loss, has_aux=True), *args)


def _with_aux(loss, _, params, *others):
    def total(params):
        value, aux = loss(params, *others)
        return value + aux["rows"].mean() if aux else 2 * value

    return jax.value_and_grad(total)(params)


TRANSFORMS = [_tangents, _penalty, _mapped, _penalty_of_the_loss, _with_aux]


def transformed(program, seed, transform=None):
    """Takes a derivative that the drawn schedule was not made for."""
    transform, args = transform or random.Random(seed).choice(TRANSFORMS), program.args
    gradient = jax.value_and_grad(program.loss, has_aux=True)
    plain = _reference(functools.partial(transform, program.loss, gradient), *args)
    planned = _Forced(program, args, seed)
    ours = quickly(functools.partial(transform, planned.loss, planned.value_and_grad), *args)
    return _verdict(program, ours, plain, args, transform.__name__)


def budgeted(program, seed):
    """Plans through the public API. A budget that is refused must name one that is kept."""
    rng, loss = random.Random(seed), program.loss
    plain = _reference(jax.value_and_grad(loss, has_aux=True), *program.args)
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
    return _verdict(program, ours, plain, program.args, "a budget")


def partly(program, seed):
    """Plans for some of the weights through the public API, and then differentiates the others too.

    They are chosen by a filter, or as the parameters of an NNX module.
    """
    rng, (params, *others) = random.Random(seed), program.args
    trained = jax.tree.map(lambda _: rng.random() < 0.5, params) | {"place": True}
    plain = _reference(jax.value_and_grad(program.loss, has_aux=True), *program.args)
    options = {"has_aux": True, "budget": 2 * memory(plain) + 2**16}
    if rng.random() < 0.5:
        plan = jaxckpt.plan(program.loss, *program.args, filter=trained, **options)
        ours = compiled_step(plan.apply(program.loss), *program.args, has_aux=True)
        assert str(jaxckpt.report(program.loss, *program.args, has_aux=True, filter=trained))
        return _verdict(program, ours, plain, program.args, "a filter")

    def of_module(module, *others):
        return program.loss(nnx.to_pure_dict(nnx.state(module))["weights"] | fixed, *others)

    def gradient(value_and_grad, params, *others):
        kinds = {True: nnx.Param, False: nnx.Variable}
        chosen = {name: kinds[trained[name]](params[name]) for name in ("embed", "place")}
        outputs, found = value_and_grad(nnx.Dict(weights=nnx.Dict(chosen)), *others)
        return outputs, nnx.to_pure_dict(found)

    fixed, argnums = {"sets": params["sets"]}, rng.choice([0, nnx.DiffState(0, nnx.Variable)])
    theirs = nnx.value_and_grad(of_module, argnums=argnums, has_aux=True)
    ours = jaxckpt.nnx.value_and_grad(of_module, argnums=argnums, **options)
    plain = _reference(functools.partial(gradient, theirs), params, *others)
    ours = quickly(functools.partial(gradient, ours), params, *others)
    return _verdict(program, ours, plain, program.args, "a module")


def _verdict(program, ours, plain, args, case, *, finite=True):
    """`EQUAL` if that is the verdict on each of the program's batches."""
    params, first, key = args
    shardings = jax.tree.map(lambda x: x.sharding, first)
    batches = [first, *(jax.device_put(batch, shardings) for batch in program.batches)]
    verdicts = {
        verdict_on(program, ours, plain, (params, batch, key), f"{case}, batch {i}", finite=finite)
        for i, batch in enumerate(batches)
    }
    return EQUAL if verdicts == {EQUAL} else ILL_CONDITIONED


def verdict_on(program, ours, plain, args, case, *, finite=True):
    """`EQUAL`, or `ILL_CONDITIONED` if rounding moves the plain step as far.

    So is a step that should be `finite` and is not, as too little of it can be compared.
    """
    actual, expected = effects.observed(ours, *args), effects.observed(plain, *args)
    assert not any(x.is_deleted() for x in jax.tree.leaves(args)), f"{case}: an argument is lost"
    assert list(actual[2]) == list(expected[2]), f"{program.name}, {case}: other effects"
    _assert_same_types(actual[:2], expected[:2], f"{program.name}, {case}")
    error = _distance(actual, expected)
    if error <= max(1e-4, 4 * program.epsilon):
        is_finite = all(np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves(expected))
        return EQUAL if is_finite or not finite else ILL_CONDITIONED
    if _within_an_underflow(program, actual, expected):
        return ILL_CONDITIONED
    rng = np.random.default_rng(0)

    def nudged(x):
        factors = 1 + program.epsilon * rng.uniform(-1, 1, x.shape)
        return jax.device_put(np.asarray(x) * factors.astype(x.dtype), x.sharding)

    nearby = (effects.observed(plain, jax.tree.map(nudged, args[0]), *args[1:]) for _ in range(8))
    noise = max(_distance(each, expected) for each in nearby)
    assert error <= 2 * noise, f"{program.name}, {case}: off by {error:.2g}, noise {noise:.2g}"
    return ILL_CONDITIONED


def _assert_same_types(actual, expected, case):
    """XLA places each result, but one that plain JAX has whole on every device must be so here."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected), case
    for (path, a), e in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        where = f"{case}: {jax.tree_util.keystr(path)}"
        ours, theirs = ((x.shape, x.dtype, x.weak_type) for x in (a, e))
        assert ours == theirs, f"{where} has the type {ours}, not {theirs}"
        same_devices = a.sharding.device_set == e.sharding.device_set
        is_whole = a.is_fully_replicated or not e.is_fully_replicated
        assert same_devices and is_whole, f"{where} is on {a.sharding}, not {e.sharding}"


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
        floor = 1e-2 * max((np.linalg.norm(e) for _, e in pairs), default=0) + 1e-35
        errors = (np.linalg.norm(a - e) / max(np.linalg.norm(e), floor) for a, e in pairs)
        worst = max([worst, *(np.nan_to_num(error, nan=np.inf) for error in errors)])
    return worst
