"""Llama-style models, from a config to a saved adapter, within a memory limit."""

import re
import shutil

import jax
import numpy as np
import pytest

from jaxckpt import Plan
from jaxckpt._base.sizes import format_size
from jaxckpt._cli.checkpoints import Checkpoints
from jaxckpt.models import Llama
from tests.cli.chatting import SUMS, lines, save_model
from tests.cli.running import held_out_losses, losses, run, train

SIZES = ["--batch-size", "8", "--seq-len", "32"]
LORA = [*SIZES, "--lora-rank", "2", "--bits", "8"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_model(folder)
    (folder / "chat.jsonl").write_text(lines(*SUMS))
    return folder


def fine_tune(base, *options):
    common = ["--text", base / "chat.jsonl", "--steps", "4", "--learning-rate", "0.01"]
    return train("--pretrained", base, *common, *options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:This plan was made for")
def test_a_plan_from_a_config_trains_an_adapter_as_no_plan_does(base, tmp_path, monkeypatch):
    shutil.copy(base / "config.json", tmp_path)
    path = tmp_path / "plan.json"
    status, printed = run("plan", tmp_path, *LORA, "--memory", "60%", "--output", path)
    assert status == 0, printed
    plan = Plan.load(path)
    assert plan.memory <= 0.6 * plan.baseline_memory
    assert f"It fits: {format_size(plan.memory)}" in printed and "tokens/s" in printed
    assert re.search(r"frozen +[\d.]+ KiB", printed)

    # The planned run goes on from a copy of the plain run's checkpoint.
    save = Checkpoints.save

    def save_and_copy(self, *args):
        save(self, *args)
        shutil.copytree(self.folder, tmp_path / "planned/checkpoints")

    monkeypatch.setattr(Checkpoints, "save", save_and_copy)
    plain = fine_tune(
        base, *LORA, "--budget", "none", "--save-every", "2", "--output", tmp_path / "plain"
    )
    options = ["--plan", path, "--output", tmp_path / "planned", "--resume"]
    planned = fine_tune(base, *options)
    np.testing.assert_allclose(losses(*planned), losses(*plain)[2:], atol=1e-4)
    assert f"-> {format_size(plan.memory)}" in planned[1]
    before, after = held_out_losses(plain[1])
    assert held_out_losses(planned[1])[-1] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.05

    model = Llama.from_pretrained(base)[0]
    found, expected = (model.load_adapter(tmp_path / name)[1] for name in ("planned", "plain"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), found, expected)
    plan.save(path)  # It has no sizes now.
    status, printed = fine_tune(
        base, *LORA, "--batch-size", "4", *options[:2], "--output", tmp_path / "no"
    )
    assert status == 1 and "--plan was made for another step. Give" in printed


@pytest.mark.slow
def test_all_weights_are_trained_in_the_memory_that_there_is(base, tmp_path):
    done = fine_tune(base, *SIZES, "--held-out", "0", "--dtype", "fp16", "--output", tmp_path)
    assert losses(*done)[-1] < losses(*done)[0] - 0.5 and "skips the rows" in done[1]
    old, new = (Llama.from_pretrained(folder)[1] for folder in (base, tmp_path))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), old, new)))
    assert (tmp_path / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_a_bad_record_stops_the_run_before_it_plans(base, tmp_path):
    (tmp_path / "bad.jsonl").write_text(lines(*SUMS[:2], {"prompt": "a"}))
    output = ["--output", tmp_path / "model"]
    status, printed = fine_tune(base, "--text", tmp_path / "bad.jsonl", *output)
    assert status == 1 and "line 3: it has neither" in printed and "Model:" not in printed
