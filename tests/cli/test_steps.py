"""Steps of several lengths, with a small loss in place of a model."""

import itertools
import types

import jax
import numpy as np
import optax
import pytest

from jaxckpt._cli import loop
from jaxckpt._cli.layout import Layout, place, shaped
from jaxckpt._cli.steps import Task, WithinBudget, WithinMemory
from tests.cli.chatting import SUMS, lines, save_model, turns
from tests.cli.running import losses, train


def loss(weights, x):
    for w in weights:
        x = jax.numpy.tanh(x @ w)
    return ((x**2).mean(),) * 2


@pytest.mark.slow
def test_shorter_steps_and_the_loss_alone_find_the_weights_where_the_longest_keeps_them():
    rng, optimizer = np.random.default_rng(0), optax.sgd(0.1, momentum=0.9)
    weights = list(rng.normal(0, 0.2, (2, 32, 32)).astype(np.float32))
    x, state = rng.normal(size=(64, 32)).astype(np.float32), optimizer.init(weights)
    layout = Layout.over(jax.devices()[:1], None)

    def shapes_at(length):
        return shaped((weights, state, x[:length]), layout.of_weights)

    stepper = WithinMemory(
        Task(loss, loss, optimizer, shapes_at, [8, 64], 5), memory="1MiB", offload=True
    )
    places = stepper.places()
    assert "pinned_host" in {at.memory_kind for at in jax.tree.leaves(places[0])}
    assert (stepper.lengths, stepper.evaluated_length) == ([8, 64], 8)
    found, expected = place((weights, state), places[:2]), (weights, state)
    evaluated = stepper._value.plan(found[0], x[:8]).in_shardings[0]
    assert [at.memory_kind for at in evaluated] == [at.memory_kind for at in places[0]]
    for length in (8, 64, 8):
        *found, value = stepper.step(length, *found, x[:length])
        grads, wanted = jax.jit(jax.grad(loss, has_aux=True))(expected[0], x[:length])
        updates, moments = optimizer.update(grads, expected[1])
        expected = optax.apply_updates(expected[0], updates), moments
        assert value == pytest.approx(float(wanted), rel=1e-5)
        assert jax.tree.map(lambda x: x.sharding, tuple(found)) == places[:2]
    assert stepper.evaluate(found[0], x[:8]) == pytest.approx(
        float(loss(expected[0], x[:8])[0]), rel=1e-5
    )


@pytest.mark.slow
def test_padding_less_changes_no_loss_and_speed_counts_real_tokens(tmp_path, monkeypatch):
    save_model(tmp_path, max_position_embeddings=256, num_hidden_layers=1)
    (tmp_path / "chat.jsonl").write_text(lines(*SUMS[:8], {"messages": turns("a", "b" * 200)}))
    options = ["--pretrained", tmp_path, "--text", tmp_path / "chat.jsonl", "--budget", "none"]
    options += ["--epochs", "1", "--held-out", "0", "--batch-size", "3", "--learning-rate", "0.01"]
    # Each step takes a second.
    monkeypatch.setattr(
        loop, "time", types.SimpleNamespace(perf_counter=itertools.count().__next__)
    )
    seen, step = [], WithinBudget.step

    def compared(self, length, params, state, batch, *rest):
        full = [np.pad(x, ((0, 0), (0, 256 - length))) for x in batch]
        (_, padded), _ = self._gradients[256](params, tuple(full), *rest)
        seen.append((length, float(padded), real_tokens(batch[1])))
        return step(self, length, params, state, batch, *rest)

    monkeypatch.setattr(WithinBudget, "step", compared)
    status, printed = train(*options, "--output", tmp_path / "tuned")
    lengths, padded, tokens = zip(*seen, strict=True)
    np.testing.assert_allclose(losses(status, printed), padded, atol=2e-5)
    assert sorted(lengths) == [64, 64, 256] and "which see 100% of the data" in printed
    assert f"Speed: {np.mean(tokens[1:]):.1f} tokens/s" in printed


def real_tokens(weights):
    """A conversation ends with its last scored token."""
    return sum(np.flatnonzero(row)[-1] + 1 for row in np.asarray(weights))
