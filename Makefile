PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Tests that time a GPU need it to themselves.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
# Modules are compiled as they are first used, which takes far less than compiling them all.
unexport PYTHONDONTWRITEBYTECODE
BIN = $(VENV)/bin
# The oldest Python and PyTorch that are supported in full, and the tests that depend most on them.
OLDEST = $(VENV)-oldest
OLDEST_PACKAGES = python=3.10 "pytorch=2.6=cpu_generic*" pip
OLDEST_TESTS = tests/backends tests/results tests/features/comparison tests/features/correctness \
	tests/features/profiling tests/features/optimization/test_apply.py \
	tests/features/optimization/test_graphed_call.py tests/system/test_overlay.py \
	tests/features/distributed/test_in_step.py tests/features/loaders/test_prefetch.py \
	tests/features/loaders/test_tune.py tests/watching/test_frameworks.py tests/watching/test_phases.py \
	--ignore tests/features/comparison/test_pairs.py

.PHONY: demo install fetch-oldest test test-oldest quick lint

demo: $(VENV)/.demo
	$(BIN)/truelap demo

install: $(VENV)/.dev

fetch-oldest: $(OLDEST)/.packages

test: $(VENV)/.dev
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

test-oldest: $(OLDEST)/.dev
	$(OLDEST)/bin/pytest -q -n $(JOBS) --dist worksteal $(OLDEST_TESTS)

quick: $(VENV)/.dev
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal -m "not slow" --ignore tests/gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.demo: pyproject.toml $(shell find src -name "*.c")
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

# conda-forge has a CPU build of this PyTorch, which is far smaller than PyPI's.
$(OLDEST)/.packages: pyproject.toml Makefile
	rm -rf $(OLDEST)
	micromamba create -q -y -p $(abspath $(OLDEST)) --override-channels -c conda-forge $(OLDEST_PACKAGES)
	$(OLDEST)/bin/pip install -q --no-compile hypothesis jax pandas pytest pytest-timeout pytest-xdist
	touch $@

# A step of its own: it builds inside the checkout, so it cannot run beside `make install`.
$(OLDEST)/.dev: $(OLDEST)/.packages
	$(OLDEST)/bin/pip install -q --no-compile -e .
	touch $@
