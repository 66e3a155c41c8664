PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= -c constraints.txt
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile $(FLAGS)

.PHONY: train install test test-all test-kernels lint

train: install
	$(BIN)/rljax train $(FLAGS)

install: $(VENV)/installed

test: install
	$(PYTEST) -m "not slow"

test-all: $(VENV)/installed-all
	$(PYTEST)

test-kernels: $(VENV)/installed-compile
	$(BIN)/python -m pytest tests/scaling/test_gpu_kernels.py $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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

$(VENV)/installed-all: $(VENV)/installed
	$(BIN)/pip install --quiet $(CONSTRAINTS) -e ".[dev,slow-tests]"
	touch $@
