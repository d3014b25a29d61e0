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


def pytest_addoption(parser):
    parser.addoption(
        "--require-torch", action="store_true", help="fail, not skip, if PyTorch is missing"
    )


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and importlib.util.find_spec("torch") is None:
        stop = pytest.fail if item.config.getoption("--require-torch") else pytest.skip
        stop('PyTorch is missing: pip install ".[torch]"')
