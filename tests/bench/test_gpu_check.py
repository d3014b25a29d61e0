import importlib.util
import itertools
import os
import re
import subprocess
import sys
import time
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest

from bench.gpu_check import rows, runner

ROOT = Path(__file__).resolve().parents[2]
# What comes with JAX, flax, optax and torch.
GIVEN = {"jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint", "psutil", "filelock"}


def make(tmp_path, arguments, **environment):
    output = tmp_path / "table.md"
    command = [
        "make",
        "gpu-check",
        f"PYTHON={sys.executable}",
        f"ARGS={arguments} --output {output}",
    ]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    return done, output


def test_it_passes_on_a_cpu_that_has_only_the_frameworks(tmp_path):
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    others = {re.match(r"[\w-]+", line)[0] for line in required} - GIVEN | {"transformers"}
    hidden = [name.replace("-", "_") for name in sorted(others)]
    site = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "sitecustomize.py").write_text(site)
    done, output = make(tmp_path, "--cpu", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    table = output.read_text()
    assert table.startswith("# Measured on CPU (")
    assert "stood in for: cachetools" in table
    passing = ["measured peak", "gradients against the plain ones", "compiled working memory"]
    passing += ["the result, streamed", "gradients in a scan", "every value is", "the loss falls"]
    passing += ["bf16 error", "fp16 error"] * bool(importlib.util.find_spec("torch"))
    for what in passing:
        assert re.search(rf"\| {what}.*\| ok \|", table), table
    peak, compiler = re.search(r"peak \| ([\d.]+) MiB, compiler ([\d.]+) MiB", table).groups()
    assert float(peak) > float(compiler) / 2


def test_without_a_card_it_says_so_and_fails(tmp_path):
    done, output = make(tmp_path, "", JAX_PLATFORMS="cpu")
    assert done.returncode
    assert "JAX finds no GPU here" in done.stderr
    assert "Traceback" not in done.stderr
    assert not output.exists()


def broken(setting):
    yield rows.Row("first", "1", "2", True)
    raise ValueError("no kernel\nfor this card")


def stuck(setting):
    yield rows.Row("preallocates", os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "by default"))
    time.sleep(600)


def crashing(setting):
    os._exit(1)


def test_an_error_fails_its_check_and_keeps_the_rows_before_it():
    first, second = runner.rows_of(rows.Check(broken), True)
    assert first.passed
    assert (second.found, second.passed) == ("ValueError: no kernel", False)


def faulty():
    return {
        "late": rows.Check(stuck, alone=True, seconds=0.01),
        "crashes": rows.Check(crashing, alone=True),
        "goes on": rows.Check(stuck, alone=True),
    }


@pytest.mark.slow
def test_a_check_that_hangs_or_crashes_fails_alone():
    found = runner.run(faulty(), toy=False, deadline=time.monotonic() + 300, known=faulty)
    assert [(name, *row[1::2]) for name, row in itertools.islice(found, 3)] == [
        ("late", "over its deadline of 0.01 s", False),
        ("crashes", "it crashed", False),
        ("goes on", "by default", None),
    ]
    found.close()


@pytest.mark.parametrize("seconds", [-1, 0.1])
def test_what_there_is_no_time_for_is_listed(seconds):
    names = ["plans/convnet", "parity/layer/attention"]
    runner.all_checks()
    found = dict(runner.run(names, toy=False, deadline=time.monotonic() + seconds))
    assert found == dict.fromkeys(names, runner.NOT_RUN)


def test_the_rows_that_only_a_card_can_show_come_first_and_fit_in_the_time():
    first = dict(
        itertools.takewhile(lambda c: "attention" not in c[0], runner.all_checks().items())
    )
    assert {name.partition("/")[0] for name in first} == {"transfers", "steps", "limits"}
    assert sum(check.seconds for check in first.values()) < 570


@pytest.mark.parametrize(("factor", "passed"), [(1.001, True), (1.1, False), (np.nan, False)])
def test_one_wrong_leaf_fails_the_gradients(factor, passed):
    plain = {"large": np.full(99, 1e3), "small": np.full(3, 1e-3)}
    ours = plain | {"small": factor * plain["small"]}
    assert rows.error_row("", ours, plain, 1e-2).passed is passed


@pytest.mark.parametrize(("promised", "passed"), [(4 << 30, True), (3 << 30, False)])
def test_a_step_that_takes_more_than_its_compiler_says_fails(promised, passed, monkeypatch):
    stats = types.SimpleNamespace(
        temp_size_in_bytes=promised, output_size_in_bytes=0, alias_size_in_bytes=0
    )
    step = types.SimpleNamespace(memory_analysis=lambda: stats)
    monkeypatch.setattr(rows, "peak_of", lambda call, device: 4 << 30)
    assert rows.peak_row("", step, (), rows.Setting(None, toy=False)).passed is passed
