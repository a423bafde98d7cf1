# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_LIGHTNING := 2.5.0.post0
NATIVE := $(wildcard flash_data/codecs/native/*/*.[ch])
STRESS := $(filter-out tests/stress/_%,$(wildcard tests/stress/*.py))

# Packages are installed without bytecode, to save minutes. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-install lint bench stress docs

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -m slow --timeout 1200 $(ARGS)

test-oldest: $(VENV)/.has-dev $(VENV)/oldest
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -n 2 tests/lightning/test_resume.py tests/lightning/test_datamodule.py $(ARGS)

test-install: $(VENV)/.has-dev
	$(BIN)/python -m tests.installs

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/.has-dev
	set -e; for script in $(STRESS:.py=); do echo "== $$script"; $(BIN)/python -m $$(echo $$script | tr / .); done

docs: $(VENV)/.has-dev
	$(BIN)/python -m tests.api_reference

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.3"

$(VENV)/.has-%: pyproject.toml setup.py constraints.txt $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@

$(VENV)/oldest: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ pytorch-lightning==$(OLDEST_LIGHTNING) lightning==$(OLDEST_LIGHTNING)
