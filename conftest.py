"""Settings for every test and doctest."""

import importlib.util
import os

import jax
import pytest
from hypothesis import settings

pytest_plugins = ["tests.parity.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests never read or write the user's plan cache.
os.environ["JAXCKPT_CACHE_DIR"] = ""
os.environ["KERAS_BACKEND"] = "jax"

# Most of a test's time goes into machine code that runs once. `XLA_FLAGS= pytest` keeps XLA's own
# settings.
QUICK_COMPILES = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    QUICK_COMPILES += " --xla_cpu_use_fusion_emitters=false"


# Each of these marks a test as slow too.
SLOW_KINDS = "docs", "hub", "notebook", "packaging", "torch"
# So does being in one of these, where nearly every test searches for a plan or trains a model.
SLOW_PATHS = (
    "tests/bench/",
    "tests/cli/test_finetune.py",
    "tests/cli/test_resume.py",
    "tests/cli/test_train.py",
    "tests/planner/fuzz/test_teeth.py",
    "tests/planner/test_budgets.py",
    "tests/planner/test_reach_slicing.py",
    "tests/planner/test_speed.py",
    "tests/sharding/test_processes.py",
    "tests/sharding/test_train.py",
    "tests/test_tutorial_loops.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--require-torch", action="store_true", help="fail, not skip, if PyTorch is missing"
    )


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW_PATHS) or any(map(item.get_closest_marker, SLOW_KINDS)):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and importlib.util.find_spec("torch") is None:
        stop = pytest.fail if item.config.getoption("--require-torch") else pytest.skip
        stop('PyTorch is missing: pip install ".[torch]"')
