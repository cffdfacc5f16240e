PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Tests that time a GPU need it to themselves.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
# Modules are compiled as they are first used, which takes far less than compiling them all.
unexport PYTHONDONTWRITEBYTECODE
BIN = $(VENV)/bin

.PHONY: demo install test quick lint

demo: $(VENV)/.demo
	$(BIN)/truelap demo

install: $(VENV)/.dev

test: $(VENV)/.dev
	$(BIN)/pytest -q -n $(JOBS) --dist worksteal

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
