PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= -c constraints.txt
# One more than two cores, since many tests wait for a subprocess or a time-out.
WORKERS ?= 3
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile $(FLAGS)

# The quick tests that depend most on the versions of Python, JAX, Orbax and transformers.
VERSION_TESTS := tests/advantages/test_advantages.py tests/test_losses.py tests/test_pure_function_traps.py \
	tests/test_imports.py tests/devices/test_process.py tests/models tests/rollout/test_engine.py \
	tests/learner/test_learner.py tests/learner/test_packing.py tests/checkpoints/test_cloud_storage.py tests/devices/test_meshes.py \
	tests/checkpoints/test_stored_runs.py tests/checkpoints/test_kept_checkpoints.py \
	tests/checkpoints/test_recorded_settings.py tests/test_loaded_model.py \
	tests/rewards/test_pool.py tests/rewards/test_code_tests.py tests/tools/test_calls.py

.PHONY: train install test test-all test-versions test-kernels lint docs

train: install
	$(BIN)/rljax train $(FLAGS)

install: $(VENV)/installed

test: install
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed-all
	$(PYTEST)

test-versions: install
	$(PYTEST) -m "not slow" $(VERSION_TESTS)

test-kernels: $(VENV)/installed-compile
	$(BIN)/python -m pytest tests/devices/test_gpu_kernels.py $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"rljax needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Installing rljax into $(VENV); this takes a minute or two."
	$(BIN)/pip install --quiet $(CONSTRAINTS) -e ".[dev]"
	touch $@

$(VENV)/installed-compile: $(VENV)/installed
	$(BIN)/pip install --quiet $(CONSTRAINTS) -e ".[dev,compile]"
	touch $@

$(VENV)/installed-docs: $(VENV)/installed
	$(BIN)/pip install --quiet $(CONSTRAINTS) -e ".[dev,docs]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed
	$(BIN)/pip install --quiet $(CONSTRAINTS) -e ".[dev,slow-tests]"
	touch $@
