PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= -c constraints.txt
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install
# tests/conftest.py orders the files, and xdist would otherwise sort them by their number of tests.
PYTEST := $(BIN)/python -m pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

# The quick and heavy tests that depend most on the versions of Python, JAX, Orbax and transformers.
VERSION_TESTS := \
	tests/advantages/test_advantages.py \
	tests/checkpoints/test_background_saves.py \
	tests/checkpoints/test_cloud_storage.py \
	tests/checkpoints/test_kept_checkpoints.py \
	tests/checkpoints/test_stored_runs.py \
	tests/devices/test_meshes.py::test_weights_that_the_heads_cannot_split_enough_are_split_further \
	tests/devices/test_process.py \
	tests/learner/test_learner.py::test_several_updates_equal_optax_on_the_padded_loss \
	tests/learner/test_learner.py::test_the_full_logits_never_exist \
	tests/models/test_decoder.py \
	tests/models/test_delta_rule.py \
	tests/models/test_embedding.py \
	tests/models/test_experts.py \
	tests/models/test_hub.py \
	tests/models/test_kernels.py \
	tests/models/test_quantization.py::test_attention_over_an_int8_cache \
	tests/models/test_quantization.py::test_the_product_with_a_quantized_layer \
	tests/models/test_tokenizer.py \
	tests/rewards/test_code_tests.py \
	tests/rewards/test_pool.py \
	tests/test_imports.py \
	tests/test_loaded_model.py \
	tests/test_losses.py \
	tests/test_pure_function_traps.py \
	tests/tools/test_calls.py

.PHONY: train install test test-all test-versions test-kernels lint docs

train: install
	$(BIN)/rljax train $(FLAGS)

install: $(VENV)/installed

test: install
	$(PYTEST) -m "not slow and not heavy" $(FLAGS)

test-all: $(VENV)/installed-all
	$(PYTEST) $(FLAGS)

test-versions: install
	$(PYTEST) -m "not slow" $(FLAGS) $(VERSION_TESTS)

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
	$(INSTALL) --quiet $(CONSTRAINTS) -e ".[dev]"
	touch $@

$(VENV)/installed-compile: $(VENV)/installed
	$(INSTALL) --quiet $(CONSTRAINTS) -e ".[dev,compile]"
	touch $@

$(VENV)/installed-docs: $(VENV)/installed
	$(INSTALL) --quiet $(CONSTRAINTS) -e ".[dev,docs]"
	touch $@

$(VENV)/installed-all: $(VENV)/installed
	$(INSTALL) --quiet $(CONSTRAINTS) -e ".[dev,slow-tests]"
	touch $@
