"""Linen, NNX and Equinox: what is trained, and what plans and reports call the modules."""

import re
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import numpy as jnp

import jaxckpt
from jaxckpt._base.memory import working_memory
from jaxckpt._base.sources import module_path
from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.frontend.selection import select
from tests.checkpoint.compare import assert_same

DEPTH, WIDTH, HIDDEN = 4, 8, 64
X = np.random.default_rng(0).normal(size=(256, WIDTH)).astype(np.float32)
LORA = nnx.DiffState(0, nnx.LoRAParam)


def mlp(self, x):
    return self.down(jnp.sin(self.up(x)))


def block(self, x):
    # Centring rules out micro-batches, which no module would be named for.
    return x - x.mean(0) + self.mlp(x)


def stack(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def loss(model, x):
    return (model(x) ** 2).mean()


class NnxMLP(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.LoRALinear(WIDTH, HIDDEN, lora_rank=2, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

    __call__ = mlp


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.mlp = NnxMLP(rngs)

    __call__ = block


class NnxNet(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([NnxBlock(nnx.Rngs(0)) for _ in range(DEPTH)])
        self.calls = nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        self.calls[...] += 1
        return stack(self, x)


class EqxMLP(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    activation: object = jnp.sin

    def __call__(self, x):
        return jax.vmap(self.down)(self.activation(jax.vmap(self.up)(x)))


class EqxBlock(eqx.Module):
    mlp: EqxMLP
    __call__ = block


class EqxNet(eqx.Module):
    layers: list
    __call__ = stack

    def __init__(self):
        def linear(*sizes):
            return eqx.nn.Linear(*sizes, key=jax.random.key(0))

        mlps = (EqxMLP(linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)) for _ in range(DEPTH))
        self.layers = list(map(EqxBlock, mlps))


class LinenMLP(nn.Module):
    def setup(self):
        self.up, self.down = nn.Dense(HIDDEN), nn.Dense(WIDTH)

    def __call__(self, x):
        return mlp(self, x)


class LinenBlock(nn.Module):
    def setup(self):
        self.mlp = LinenMLP()

    def __call__(self, x):
        return block(self, x)


class LinenNet(nn.Module):
    def setup(self):
        self.layers = [LinenBlock() for _ in range(DEPTH)]

    def __call__(self, x):
        return stack(self, x)


def filled(shapes):
    rng = np.random.default_rng(0)

    def draw(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jnp.asarray(rng.normal(0, 0.2, x.shape).astype(x.dtype))

    return jax.tree.map(draw, shapes)


@pytest.fixture(scope="module")
def shapes():
    variables = jax.eval_shape(LinenNet().init, jax.random.key(0), X)
    return {
        "nnx": (loss, nnx.eval_shape(NnxNet)),
        "equinox": (loss, eqx.filter_eval_shape(EqxNet)),
        "linen": (lambda variables, x: loss(LinenNet().bind(variables), x), variables),
    }


def ups(model):
    """A filter that trains the first matrix of each MLP."""
    nothing = jax.tree.map(lambda _: False, model)
    return eqx.tree_at(lambda m: [b.mlp.up.weight for b in m.layers], nothing, [True] * DEPTH)


@pytest.mark.slow
def test_a_plan_for_a_diff_state_is_made_from_shapes_saved_and_applied(shapes, tmp_path):
    abstract = shapes["nnx"][1]
    jaxckpt.plan(loss, abstract, X, budget="60%", argnums=LORA).save(tmp_path / "plan")
    plan = jaxckpt.Plan.load(tmp_path / "plan")
    graph, state = nnx.split(filled(abstract))

    def compiled(loss):
        def step(state, x):
            model = nnx.merge(graph, state)
            return nnx.value_and_grad(loss, argnums=LORA)(model, x), model.calls[...]

        return jax.jit(step).lower(state, X).compile()

    planned, plain = compiled(plan.apply(loss)), compiled(loss)
    assert working_memory(planned) <= plan.budget < working_memory(plain)
    found = planned(state, X)
    assert_same(jax.tree.leaves(found), jax.tree.leaves(plain(state, X)))
    assert len(jax.tree.leaves(found[0][1])) == 2 * DEPTH and found[1] == 1

    report = jaxckpt.report(loss, abstract, X, plan=plan)
    assert (report.memory, report.parameters) == (plan.memory, DEPTH * 2 * (WIDTH + HIDDEN) * 4)
    plans = jaxckpt.frontier(loss, abstract, X, argnums=LORA, points=2, compare={})
    assert plans[-1].memory == plan.baseline_memory and plans[0]._trained == plan._trained
    with pytest.raises(ValueError, match="it trains layers/0/mlp/up/lora/lora_a"):
        plan.apply(loss)(nnx.eval_shape(lambda: NnxMLP(nnx.Rngs(0))), X)


@pytest.mark.slow
def test_an_equinox_model_is_trained_through_a_filter(shapes):
    model = filled(shapes["equinox"][1])
    trained, frozen = eqx.partition(model, ups(model))
    plan = jaxckpt.plan(loss, shapes["equinox"][1], X, budget="60%", filter=ups(model))

    def of(loss):
        step = jax.value_and_grad(lambda a, b, x: loss(eqx.combine(a, b), x))
        return eqx.filter_jit(step)(trained, frozen, X)

    expected = of(loss)
    assert_same(jax.tree.leaves(of(plan.apply(loss))), jax.tree.leaves(expected))
    for budget in ("60%", None):
        step = jaxckpt.value_and_grad(loss, budget=budget, filter=ups(model))
        found = eqx.filter_jit(step)(model, X)
        assert jax.tree.structure(found) == jax.tree.structure(expected)
        assert_same(jax.tree.leaves(found), jax.tree.leaves(expected))


def test_without_a_filter_all_of_an_equinox_models_weights_are_trained(shapes):
    model = filled(shapes["equinox"][1])
    found = eqx.filter_eval_shape(jaxckpt.grad(loss), model, X)
    assert found == eqx.filter_eval_shape(eqx.filter_grad(loss), model, X)
    like = shapes["equinox"][1]
    assert select([like], None, 0).paths == select([like], None, 0, eqx.is_array).paths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "path"),
    [("nnx", "layers/{}/mlp"), ("equinox", "layers/{}/mlp"), ("linen", "LinenNet/layers_{}/mlp")],
)
def test_plans_and_reports_name_the_modules_and_their_lines(shapes, framework, path):
    found = jaxckpt.report(*shapes[framework], X)
    hidden = [a for a in found.kept if a.size == len(X) * HIDDEN * 4]
    owners = {re.sub("/(up|down).*", "", a.module) for a in hidden}
    assert owners == {path.format(i) for i in range(DEPTH)}
    assert all("self.down" in a.code and "test_frameworks.py:" in a.source for a in hidden)
    assert path.format("*") in str(found) and path.format("*")[:-4] in found.advice[-1]
    where = rf"test_frameworks\.py:\d+.* in {path.format('[0-3]')}"
    assert re.search(where, " ".join(jaxckpt.plan(*shapes[framework], X, budget="50%").actions))
    assert sys.getprofile() is None


def modules_of_products(loss, model):
    graph = prepare(*select([model, X], None, 0).call(loss), False, None)[0].cited().program.graph
    return {module_path(node.origin) for node in graph.nodes if node.op == "dot_general"}


@pytest.mark.parametrize(
    ("framework", "wrap"),
    [
        ("nnx", lambda layer, x: nnx.remat(lambda m, x: m(x))(layer, x)),
        ("nnx", lambda layer, x: jaxckpt.checkpoint(layer.__call__)(x)),
        ("equinox", lambda layer, x: eqx.filter_checkpoint(layer)(x)),
        ("equinox", lambda layer, x: eqx.filter_jit(layer)(x)),
    ],
    ids=["remat", "checkpoint", "filter_checkpoint", "filter_jit"],
)
def test_modules_keep_their_names_under_transforms(shapes, framework, wrap):
    def loss(model, x):
        for layer in model.layers:
            x = wrap(layer, x)
        return x.mean()

    found = {path.removesuffix("/lora") for path in modules_of_products(loss, shapes[framework][1])}
    assert found == {f"layers/{i}/mlp/{part}" for i in range(DEPTH) for part in ("up", "down")}


@pytest.mark.parametrize(
    ("framework", "options", "error", "message"),
    [
        ("nnx", {"argnums": nnx.DiffState(0, nnx.BatchStat)}, ValueError, "Nothing in args"),
        ("nnx", {"argnums": LORA, "filter": True}, TypeError, "Drop one"),
        ("nnx", {"filter": True}, TypeError, r"Use argnums=nnx.DiffState\(0"),
        ("equinox", {"filter": False}, ValueError, "Nothing in args"),
        ("equinox", {"filter": "up"}, TypeError, "Give booleans"),
        ("equinox", {"filter": [True]}, ValueError, "like the differentiated argument"),
    ],
)
def test_a_bad_choice_is_explained(shapes, framework, options, error, message):
    with pytest.raises(error, match=message):
        jaxckpt.plan(*shapes[framework], X, budget="min", **options)
