import sys
import types

import jax
import numpy as np
import pytest

from jaxckpt._cli import commands
from jaxckpt._parity_suite import CASES, Case
from jaxckpt._parity_suite.case import Pair
from tests.parity import plugin


def main(*argv):
    return commands.main(["parity", *map(str, argv)])


@pytest.fixture
def absent():
    return "gpu" if jax.default_backend() == "tpu" else "tpu"


def test_list(capsys):
    assert main("--list", "--only", "model/", "plan/", "--skip", "gpt2", "--skip", "net") == 0
    models = [f"model/{name}" for name in ("bart-decoder-layer", "llama", "qwen3", "fcn")]
    assert capsys.readouterr().out.split() == [*models, "plan/mlp"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--only", "resnet"], "The cases are checkpoint/dict-output"),
        (["--only", "fcn", "--skip", "model"], "no case to run"),
        (["--seed", "-1"], "at least 0"),
    ],
)
def test_bad_options(argv, message, capsys):
    assert main(*argv) == 1
    assert message in capsys.readouterr().err


def test_an_absent_device_is_an_error(absent, tmp_path, capsys):
    assert main("--device", absent, "--output", tmp_path / "table.md") == 1
    out, err = capsys.readouterr()
    assert f"JAX finds no {absent.upper()}" in err and not out and not list(tmp_path.iterdir())


def test_an_absent_device_stops_pytest(absent):
    session = types.SimpleNamespace(
        config=types.SimpleNamespace(getoption={"--device": absent}.get)
    )
    with pytest.raises(pytest.UsageError, match="JAX finds no"):
        plugin.pytest_collection_finish(session)


def test_missing_pytorch_is_an_error(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main() == 1
    assert 'pip install ".[torch]"' in capsys.readouterr().err


@pytest.mark.torch
def test_writes_the_table_with_the_device_and_versions(tmp_path, capsys):
    import torch

    path = tmp_path / "table.md"
    assert main("--only", "concat", "--output", path) == 0
    text = path.read_text()
    assert text == capsys.readouterr().out
    for part in ("JAX on CPU (", f"jax {jax.__version__}", f"torch {torch.__version__}", "3 of 3"):
        assert part in text
    (line,) = (line for line in text.splitlines() if "concat" in line)
    f32, bf16, fp16 = (float(cell.split("/")[0]) for cell in line.split("|")[2:-1])
    assert 0 < f32 < fp16 < bf16


@pytest.mark.torch
def test_failures_are_in_the_table_and_the_exit_status(monkeypatch, tmp_path, capsys):
    for name, ours in {"raises": lambda x: x.nothing, "wrong": lambda x: -x, "right": abs}.items():
        case = Case(lambda rng, ours=ours: Pair(ours, abs, (np.ones(3),)))
        monkeypatch.setitem(CASES, f"planted/{name}", case)
    path = tmp_path / "table.md"
    assert main("--only", "planted", "--dtype", "bf16", "--output", path) == 1
    for part in ("ERROR", "AttributeError", "FAIL 2.0e+00", "over the limit", "1 of 3 comparisons"):
        assert part in path.read_text()
    assert "failed: planted/raises in bf16, planted/wrong in bf16." in capsys.readouterr().err


@pytest.mark.torch
def test_a_bad_output_path_fails_before_any_case_runs(tmp_path, capsys):
    assert main("--only", "concat", "--output", tmp_path / "missing" / "table.md") == 1
    out, err = capsys.readouterr()
    assert "create the folder" in err and not out
