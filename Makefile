PYTHON ?= python3
VENV ?= .venv
# Extra arguments: for pip, such as "jax==0.10.2 .[torch]", and for pytest.
WITH ?=
ARGS ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal

.PHONY: demo setup test test-all fuzz test-accelerators gpu-check lint format bench bench-h100 bench-step docs clean

demo: $(VENV)/.core
	$(BIN)/jaxckpt train --budget 25%

setup: $(VENV)/.test

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(VENV)/.test
	$(PYTEST) $(ARGS)

# Takes hours. Each fuzzer gets ARGS, such as --seconds 300.
fuzz: $(VENV)/.test
	$(BIN)/coverage run -m tests.planner.fuzz 1400 $(ARGS)
	$(BIN)/coverage run --append -m tests.masks.fuzz 300 $(ARGS)
	$(BIN)/coverage run --append -m tests.step.fuzz 300 $(ARGS)
	$(BIN)/coverage report --show-missing --skip-covered

# Compiles for GPU and TPU, and needs neither. Their compilers are a download of about 7 GB.
test-accelerators: $(VENV)/.test $(VENV)/.gpu $(VENV)/.tpu
	JAX_PLATFORMS=cpu XLA_FLAGS= $(BIN)/python -m pytest tests/accelerators $(ARGS)

# Installs nothing, as a machine with a card may have no network. ARGS=--cpu needs no card.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.test
	$(BIN)/python -m bench.planner --write $(ARGS)

# Compiles for H100s, and needs none.
bench-h100: $(VENV)/.test $(VENV)/.gpu
	JAX_PLATFORMS=cpu $(BIN)/python -m bench.h100 --write $(ARGS)

bench-step: $(VENV)/.test $(VENV)/.gpu
	JAX_PLATFORMS=cpu $(BIN)/python -m bench.step --write $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

clean:
	rm -rf $(VENV) build dist site *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(WITH) -e .
	touch $@

$(addprefix $(VENV)/.,test lint docs gpu tpu): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(WITH) -e ".[$*]"
	touch $@
