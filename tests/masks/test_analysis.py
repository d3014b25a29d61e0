"""Which steps have rows to skip. Nothing here is compiled."""

import linecache
import re
from unittest import mock

import jax
import optax
import pytest
from jax import numpy as jnp

from jaxckpt._planner.api.plans import prepare
from jaxckpt._planner.costs.model import FLOPS
from jaxckpt._planner.driver import fusing
from jaxckpt._planner.driver.programs import Planning
from jaxckpt._planner.frontend.attention import rewrite
from jaxckpt._planner.ir.schedule import Chunk, directives
from jaxckpt._planner.masks.describe import skipped
from jaxckpt._planner.masks.skipping import Skipping
from jaxckpt._planner.solve.front import all_candidates
from jaxckpt._planner.solve.settings import Settings
from tests.masks import pieces
from tests.masks.fuzz import VOCABULARY, batch_of, model, weights


def graph_of(layers, head, **options):
    loss = model(layers, head, **options)
    return prepare(loss, (weights(), batch_of("right")), None, 0, True, None)[0].program.graph


def share(layers, head, **options):
    return Skipping(graph_of(layers, head, **options), cost=1).share


def named(value):
    return value.__name__


@pytest.mark.parametrize("head", pieces.HEADS, ids=named)
def test_each_spelling_of_a_mask_reaches_every_layer(head):
    assert share([pieces.scanned(pieces.causal), pieces.mlp], head) > 0.95


@pytest.mark.parametrize("layer", pieces.TRANSPARENT, ids=named)
def test_dead_rows_are_followed_through_a_layer(layer):
    assert share([pieces.mlp, layer, pieces.scanned(layer)], pieces.product) > 0.95


def logits(x, w):
    return x @ w["embed"].T


def integer_labels(x, w, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits(x, w), batch["labels"]).mean()


def one_hot_labels(x, w, batch):
    labels = optax.smooth_labels(jax.nn.one_hot(batch["labels"], VOCABULARY), 0.1)
    return optax.softmax_cross_entropy(logits(x, w), labels).mean()


def binary_labels(x, w, batch):
    return optax.sigmoid_binary_cross_entropy(logits(x, w)[..., 0], batch["real"] * 1.0).mean()


def either_of_two_losses(x, w, batch):
    y = logits(x, w).mean(-1)
    return jnp.where(batch["real"] & batch["scored"], y**2, jnp.abs(y)).mean()


def with_dropout(x, w, batch):
    kept = jax.random.bernoulli(jax.random.key(batch["labels"][0, 0]), 0.9, x.shape)
    return optax.huber_loss(jnp.where(kept, x, 0) @ w["a"]).mean()


@pytest.mark.parametrize(
    "head",
    [integer_labels, one_hot_labels, binary_labels, either_of_two_losses, with_dropout],
    ids=named,
)
def test_a_step_with_no_mask_has_nothing_to_skip_or_to_say(head):
    graph = graph_of([pieces.causal, pieces.messages, pieces.scanned(pieces.mlp)], head)
    assert Skipping(graph, cost=1).share == 0
    assert not list(skipped(graph, None, "cpu"))


@pytest.mark.parametrize(
    ("layer", "code"),
    [(pieces.batch_statistics, "y.mean"), (pieces.rule_with_its_own_loss, "identity(")],
)
def test_the_plan_names_the_line_that_keeps_rows_alive(layer, code):
    graph = graph_of([pieces.mlp, pieces.mlp, layer], pieces.product)
    assert Skipping(graph, cost=1).share < 0.4
    line = re.search(r"masked rows too.*pieces.py:(\d+)", "\n".join(skipped(graph, None, "cpu")))
    assert code in linecache.getline(pieces.__file__, int(line[1]))


def test_a_metric_of_all_rows_keeps_the_forward_pass_alone_alive():
    found = share([pieces.mlp] * 3, pieces.product, metric=lambda x, batch: x.max())
    assert 0.6 < found < 0.85


@pytest.mark.parametrize(("layers", "is_replaced"), [(1, True), (3, False)])
def test_loops_over_rows_replace_the_slices_of_one_layer_of_attention_only(layers, is_replaced):
    def loss(w, x, batch):
        for _ in range(layers):
            x = pieces.causal(x, w, batch)
        return jnp.mean(x.var(-1) * batch["scored"])

    batch = batch_of("right", 0, 4, 64)
    args = weights(), weights()["embed"][batch["tokens"]], batch
    program = prepare(loss, args, None, 0, False, None)[0].program
    with mock.patch.object(rewrite, "_SHORTEST_ON_CPU", 2):
        graph = Planning(program).variant(fusing.CPU).program.graph
    schedules = (each.build() for each in all_candidates(graph, Settings(FLOPS, 1, smallest=0)))
    chunks = {
        chunk
        for schedule in schedules
        for chunk in directives((*schedule.forward, *schedule.backward))
        if isinstance(chunk, Chunk)
        and [graph.nodes[n].op for n in set(chunk.nodes())].count("attention_backward") == layers
    }
    assert chunks
    skipping = Skipping(graph, cost=1)
    assert any(skipping.replaces(graph, chunk, apart=False) for chunk in chunks) == is_replaced
