"""The package as users get it: from a wheel or a git URL, and away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.test_docs import BLOCK

ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources in a repository of their own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("jaxckpt", "models"):
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=folder)
    return folder


def wheel_of(repository, folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    (wheel,) = folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"jaxckpt/py.typed", "jaxckpt/models/gpt2.py"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    assert all(name.startswith("jaxckpt") for name in names)
    return wheel


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_and_the_command_run_once_installed(repository, source, tmp_path):
    site = tmp_path / "site"
    origin = wheel_of(repository, tmp_path) if source == "wheel" else f"git+{repository.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", site, origin)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    where = run(sys.executable, "-c", "import jaxckpt.models as m; print(m.__file__)", **away)
    assert Path(where.strip()).is_relative_to(site)
    quick_start = "".join(BLOCK.findall((ROOT / "docs" / "index.md").read_text("utf-8")))
    assert "planned step" in run(sys.executable, "-c", quick_start, **away)
    sizes = ["--layers=1", "--width=32", "--seq-len=32", "--steps=2", "--budget=100%"]
    assert "loss" in run(site / "bin" / "jaxckpt", "train", *sizes, **away)


def test_importing_loads_nothing_heavy_and_starts_no_backend():
    script = """
import sys, jaxckpt
print(sorted({"flax", "optax", "torch", "matplotlib"} & sys.modules.keys()))
import jax
jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
print(jax.device_count("cpu"))
"""
    assert run(sys.executable, "-c", script, cwd=ROOT).split() == ["[]", "3"]
