import re
import sys
import types

import jax
import numpy as np
import pytest

import jaxckpt
from jaxckpt._cli import fitting, losses, plan
from jaxckpt._cli.largest import largest
from jaxckpt._planner.devices import hardware
from jaxckpt.models import FCN, BartConfig, DenseNet
from tests.cli.running import run
from tests.planner.checks import compiled_step, memory

# A running sum over the batch rules out slices of it, so the least memory grows with it.
SOURCE = """
import jax

def loss(weights, x):
    for w in weights:
        x = jax.numpy.sin(x @ w)
        x = x.cumsum(0)
    return (x**2).mean()

def make(batch):
    shape = lambda *sizes: jax.ShapeDtypeStruct(sizes, "float32")
    return loss, [shape(32, 32)] * 3, shape(batch, 32)

def fixed():
    return make(64)

def with_aux(batch):
    return lambda *args: (loss(*args), 0), *make(batch)[1:]

def only_the_loss(batch):
    return loss
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with a user's module in it."""
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


@pytest.mark.slow
def test_the_largest_batch_is_found_and_its_plan_is_saved():
    budget = 40_000
    options = ["--budget", budget, "--largest-batch", "--output", "plan.json"]
    status, printed = run("plan", "mine:make", *options)
    assert status == 0, printed
    found = re.search(r"Largest batch: (\d+) with the plain step, (\d+) with a plan", printed)
    plain, planned = map(int, found.groups())
    make = sys.modules["mine"].make
    assert plain < planned
    assert memory(compiled_step(*make(plain))) <= budget < memory(compiled_step(*make(plain + 1)))
    loss, *args = make(planned)
    assert memory(compiled_step(jaxckpt.Plan.load("plan.json").apply(loss), *args)) <= budget
    with pytest.raises(jaxckpt.BudgetError):
        jaxckpt.plan(*make(planned + 1), budget=budget)


@pytest.mark.slow
def test_the_largest_batch_for_a_whole_step():
    # The weights, their two moments and their gradients take 49,152 bytes.
    status, printed = run("plan", "mine:make", "--memory", 20_000, "--largest-batch", 1)
    assert status == 1 and "Largest batch: none" in printed and "the least possible" in printed
    status, printed = run("plan", "mine:make", "--memory", "1MiB", "--largest-batch", 40)
    assert status == 0 and "Largest batch: 40 or more" in printed, printed
    assert re.search(r"It fits: .* on the device\nModelled time: .* a step", printed)


def test_the_longest_context_is_searched_for_with_few_plans(monkeypatch):
    tried = []

    def plan_at(problem, size, args):
        tried.append(size.length)
        if size.length > 5000:
            return jaxckpt.BudgetError("too long", size.length)
        return types.SimpleNamespace(memory=1, host_memory=0, seconds=2.0, baseline_seconds=1.0)

    monkeypatch.setattr(fitting, "_plan", plan_at)
    status, printed = run("plan", "llama-3.1-8b", "--memory", "22GiB", "--longest-context")
    assert status == 0 and "Longest context: 4,608 tokens" in printed, printed
    assert "8,030,261,248 parameters, batch 1 x 4,608" in printed and "2,304 tokens/s" in printed
    assert 5120 in tried and len(set(tried)) == len(tried) <= 8


def test_auto_leaves_room_for_the_optimizer(monkeypatch, tmp_path):
    weights, batch, free = 3 * 32 * 32 * 4, 64 * 32 * 4, 1 << 18
    monkeypatch.setattr(hardware, "available_host_memory", lambda: free + 5 * weights + batch)
    options = ["--optimizer-copies", 3, "--output", "plan.json"]
    status, printed = run("plan", f"{tmp_path}/mine.py:fixed", *options)
    assert status == 0, printed
    assert "3,072 parameters\nParameters, gradients and optimizer: 60.0 KiB" in printed
    assert jaxckpt.Plan.load("plan.json").budget == free
    status, printed = run("plan", "mine:fixed", "--optimizer-copies", 99)
    assert status == 1 and "leave no memory free" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["gpt3"], "not a known model.*gpt2-xl"),
        (["gpt2", "--device", "h1000"], "not a known device.*h100.*tpu-v5e"),
        (["gpt2", "--image-size", "32"], "--image-size doesn't apply to gpt2"),
        (["gpt2", "--budget", "lots"], "can't be read"),
        (["gpt2", "--dtype", "int8"], "Use f32, bf16 or fp16"),
        (["gpt2", "--output", "mine.py"], "exists and is not a plan"),
        (["gpt2", "--output", "absent/plan.json"], "create the folder absent"),
        (["."], "config.json"),
        (["absent:make"], "There is no module absent"),
        (["absent.py:make"], "There is no file absent.py"),
        ([":make"], "must be module:function"),
        (["mine:absent"], "mine.py has no function absent"),
        (["mine:loss"], "not the loss itself"),
        (["mine:only_the_loss"], r"is not \(loss, \*arguments\)"),
        (["mine:with_aux"], "Pass --has-aux"),
        (["mine:fixed", "--largest-batch"], "takes no batch size"),
        (["mine:make", "--largest-batch", "--budget", "25%"], "needs a fixed amount"),
        (["mine:with_aux", "--has-aux", "--budget", "1"], "the least possible is"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(tmp_path, options, message):
    status, printed = run("plan", *options)
    assert status == 1
    assert re.search(message, printed), printed
    assert (tmp_path / "mine.py").read_text() == SOURCE
    assert {path.name for path in tmp_path.iterdir()} <= {"mine.py", "__pycache__"}


def test_the_built_in_losses_are_scalars():
    assert list(losses.BUILT_IN) == [*plan.TEXT_MODELS, *plan.IMAGE_MODELS]
    config = BartConfig(encoder_layers=1, decoder_layers=1, max_position_embeddings=4)
    for loss, params, data in (
        losses.bart(config, np.float32, 8),
        losses.images(DenseNet(block_sizes=[1]), 8),
        losses.images(FCN(3, widths=[4]), 8),
    ):
        assert jax.eval_shape(loss, params, *data(2))[0].shape == ()


@pytest.mark.parametrize(
    ("need", "most_tries"),
    [(lambda n: 7 * n + 50, 4), (lambda n: n**3, 25), (lambda n: 1000 * (n // 64), 25)],
)
def test_the_search_agrees_with_trying_every_size(need, most_tries):
    for budget in range(0, 9000, 97):
        tried = []

        def excess(n, budget=budget, tried=tried):
            tried.append(n)
            return need(n) - budget

        expected = max((n for n in range(1, 501) if need(n) <= budget), default=0)
        assert largest(excess, 500) == expected
        assert len(set(tried)) == len(tried) <= most_tries
