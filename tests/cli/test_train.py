import dataclasses
import os
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxckpt import Plan
from jaxckpt._base.sizes import format_size, parse_size
from jaxckpt._cli.text import builtin_text
from jaxckpt._cli.tokens import Tokenizer
from jaxckpt.models import GPT2
from jaxckpt.models._files import Origin
from tests.cli.running import NEW, held_out_losses, losses, run, train

RANK = ["--processes", "2", "--process-id", "2"]


def memories(printed):
    sizes = re.search(r"Working memory: (.*)", printed)[1].split(" -> ")
    return [parse_size(size, argument="memory") for size in sizes]


@pytest.fixture(scope="module")
def unplanned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, train(*NEW, "--budget", "none", "--output", folder)


@pytest.mark.slow
def test_a_budget_halves_the_memory_and_keeps_the_loss_curve(unplanned):
    plain, planned = unplanned[1], train(*NEW)
    assert len(losses(*plain)) == 12
    assert losses(*plain)[-1] < losses(*plain)[0] - 0.5
    np.testing.assert_allclose(losses(*planned), losses(*plain), atol=1e-4)
    before, after = memories(planned[1])
    assert [before] == memories(plain[1])
    assert after <= 0.51 * before  # The printed sizes are rounded.


@pytest.mark.slow
@pytest.mark.filterwarnings("error:This plan was made for")
def test_a_plan_made_from_shapes_is_trained_with(unplanned, tmp_path):
    path, sizes = tmp_path / "plan.json", ["--batch-size", "8"]
    status, printed = run("plan", unplanned[0], *sizes, "--budget", "50%", "--output", path)
    assert status == 0, printed
    common = ["--pretrained", unplanned[0], "--plan", path, "--output", tmp_path / "model"]
    common += ["--held-out", "0"]
    status, printed = train(*common, "--batch-size", "4")
    assert status == 1 and "another step: one with --batch-size 8. Drop" in printed
    done = train(*common, "--steps", "1")
    assert "in batches of 8 x 64" in done[1]
    assert losses(*done)[0] < losses(*unplanned[1])[0] - 0.5
    assert f"Working memory: {format_size(Plan.load(path).memory)}" in done[1]
    Plan.load(path).save(path)  # It has no sizes now.
    status, printed = train(*common, "--overwrite")
    assert status == 1 and "--plan was made for another step. Give" in printed


def test_fine_tuning_in_float16_goes_on_from_the_saved_model(unplanned, tmp_path, monkeypatch):
    folder, first = unplanned
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(builtin_text()[:5000], encoding="utf-16", newline="\r\n")
    options = ["--text", "text", "--dtype", "fp16", "--steps", "3", "--budget", "none"]
    second = train("--pretrained", folder, *options)
    assert losses(*second)[0] < losses(*first)[0] - 0.5
    assert len(held_out_losses(second[1])) == 2
    assert "Steps skipped for overflow: 0" in second[1]
    old, new = (GPT2.from_pretrained(path)[1]["wte"]["embedding"] for path in (folder, "finetuned"))
    assert 0 < np.abs(new - old).max() < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--budget", "lots"], "budget='lots' can't be read"),
        (["--budget=-1GB"], "is negative"),
        (["--budget", "nan"], "budget='nan'"),
        (["--text", "absent"], "--text absent can't be read"),
        (["--text", "short"], "it has 5 tokens, and --seq-len 64 needs 65"),
        (["--seq-len", "65"], "This model reads 64"),
        (["--steps", "0"], "'0' is not a whole number of at least 1"),
        (["--learning-rate", "nan"], "'nan' is not a positive number"),
        (["--dtype", "int8"], "Use f32, bf16 or fp16"),
        (["--plan", "absent"], "There is no plan at absent"),
        (["--plan", "absent", "--budget", "min"], "Drop --budget"),
        (["--epochs", "1", "--steps", "2"], "--epochs doesn't go with --steps"),
        (["--encoding", "klingon"], "'klingon' is unknown"),
        (["--devices", "99"], "--devices 99 is more than the"),
        (["--processes", "2"], "go together"),
        (["--coordinator", "localhost", *RANK], "must be HOST:PORT"),
        (["--coordinator", "localhost:1", *RANK], "--process-id 2 must be less than"),
        (["--memory", "1GB", "--budget", "min"], "--memory doesn't go with --budget"),
        (["--bits", "4"], "--bits needs --lora-rank"),
        (["--lora-rank", "4"], "not a GPT-2"),
        (["--revision", "v1"], "is a folder, so it has no revision"),
        (["--held-out", "99999"], "--seq-len 64 with --held-out 99999 needs"),
        (["--layers", "3"], "size a new model"),
        (["--output", "short/model"], "short is a file"),
        (["--pretrained", "./absent"], "There is no folder absent"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(
    unplanned, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short").write_text("words")
    status, printed = train("--pretrained", unplanned[0], *options)
    assert status != 0
    assert message in printed
    assert [path.name for path in tmp_path.iterdir()] == ["short"]


@pytest.mark.parametrize(
    ("environment", "detection"),
    [
        ({"SLURM_STEP_NUM_NODES": "2"}, "deactivate"),
        ({"SLURM_STEP_NUM_NODES": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, None),
    ],
)
def test_a_process_that_has_a_node_to_itself_keeps_all_its_gpus(
    monkeypatch, environment, detection
):
    def initialize(*args, cluster_detection_method, **options):
        raise ValueError(f"detection is {cluster_detection_method}")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(os, "environ", environment)
    _, printed = train("--coordinator", "localhost:1", "--processes", "2", "--process-id", "1")
    assert f"detection is {detection}" in printed


@pytest.mark.parametrize(
    ("host", "environment", "gpus"),
    [
        ("localhost", {}, [1]),
        ("localhost", {"CUDA_VISIBLE_DEVICES": "2,3"}, None),
        ("node0", {}, None),
    ],
)
def test_processes_on_one_machine_take_a_gpu_each(monkeypatch, host, environment, gpus):
    def initialize(*args, local_device_ids, **options):
        raise ValueError(f"it takes {local_device_ids}")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    monkeypatch.setattr(os, "environ", environment)
    _, printed = train("--coordinator", f"{host}:1", "--processes", "2", "--process-id", "1")
    assert f"it takes {gpus}" in printed


def test_runs_as_a_module():
    command = [sys.executable, "-m", "jaxckpt", "train", "--help"]
    assert "--budget" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.hub
def test_distilgpt2_fine_tunes_at_512_tokens_in_half_the_memory(tmp_path):
    import transformers

    # Its other five layers would only add to the time to compile.
    name, base = "distilbert/distilgpt2", tmp_path / "base"
    model, params = GPT2.from_pretrained(name)
    kept = {key: value for key, value in params.items() if not re.fullmatch("h_[1-5]", key)}
    GPT2(dataclasses.replace(model.config, n_layer=1)).save_pretrained(kept, base)
    for path in Tokenizer(Origin(name), model.config.vocab_size).files.values():
        shutil.copy(path, base)
    common = ["--pretrained", base, "--batch-size", "1", "--steps", "2"]
    common += ["--log-every", "1", "--output", tmp_path, "--overwrite", "--held-out", "0"]

    def fine_tune(budget):
        # This much work needs the machine-code optimization that the tests' process turns off.
        command = [sys.executable, "-m", "jaxckpt", "train", *common, "--budget", budget]
        env = os.environ | {"XLA_FLAGS": ""}
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        return done.returncode, done.stdout + done.stderr

    plain, planned = fine_tune("none"), fine_tune("50%")
    np.testing.assert_allclose(losses(*planned), losses(*plain), atol=1e-4)
    assert "batches of 1 x 512" in planned[1]
    assert memories(planned[1])[1] <= 0.501 * memories(plain[1])[0]

    peer, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(info.values())
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path)("A list is", return_tensors="pt")
    model, params = GPT2.from_pretrained(tmp_path)
    found = jax.jit(model.apply)({"params": params}, tokens.input_ids.numpy())
    np.testing.assert_allclose(found, peer(**tokens).logits.detach(), rtol=1e-5, atol=1e-4)
