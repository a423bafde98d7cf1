# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_LIGHTNING := 2.5.0.post0
NEWEST_PYTHON ?= python3.15
NATIVE := $(wildcard flash_data/codecs/native/*/*.[ch])
STRESS := $(filter-out tests/stress/_%,$(wildcard tests/stress/*.py))

# Packages are installed without bytecode, to save minutes. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest test-floors test-newest test-install test-arm wheel lint bench stress docs

demo: $(VENV)/.has-examples
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest -m slow --timeout 1200 $(ARGS)

test-oldest: $(VENV)/.has-dev $(VENV)/oldest
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -n 2 tests/lightning/test_resume.py tests/lightning/test_datamodule.py tests/lightning/test_prediction_writer.py $(ARGS)

test-install: $(VENV)/.has-dev
	$(BIN)/python -m tests.installs

test-arm: $(VENV)/.has-dev
	$(BIN)/python -m tests.arm

# Both leave out DALI and the tests' heavier helpers, and so run the part of the tests that needs none.
TEST_TOOLS := albumentations boto3 cloudpickle 'datasets>=2.21' hypothesis moto[server] psutil pytest pytest-timeout \
	scikit-learn tfrecord timm
EXTRAS := episodes examples images masks mds s3 tfrecord webdataset
CORE_TESTS := $(addprefix tests/,cache foreign lightning/test_datamodule.py lightning/test_resume.py \
	loading/test_collate.py loading/test_loader.py loading/test_transport.py shards/test_fields.py \
	shards/test_tar.py inputs/test_table.py pack/test_reading.py episodes/test_lerobot.py episodes/test_policy.py \
	vision/recipes vision/test_codec.py vision/test_tasks.py)

test-floors: $(VENV)/.tools
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)/floors
	echo lightning==$(OLDEST_LIGHTNING) | $(BIN)/uv pip compile --quiet --resolution lowest-direct --python $(VENV)/floors - pyproject.toml \
		$(addprefix --extra ,$(EXTRAS) events aedat4 es) > $(VENV)/floors/pins.txt
	$(BIN)/uv pip install --quiet --python $(VENV)/floors -r $(VENV)/floors/pins.txt -e . $(TEST_TOOLS)
	$(VENV)/floors/bin/python -m tests.portable
	$(VENV)/floors/bin/pytest $(CORE_TESTS) tests/events/test_readers.py tests/events/test_tasks.py $(ARGS)

test-newest: $(VENV)/.tools
	$(BIN)/uv venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(VENV)/newest
	$(BIN)/uv pip install --quiet --python $(VENV)/newest -r pyproject.toml $(addprefix --extra ,$(EXTRAS)) -e . $(TEST_TOOLS) lightning
	$(VENV)/newest/bin/python -m tests.portable
	$(VENV)/newest/bin/pytest $(CORE_TESTS) $(ARGS)

# By way of the source distribution, so that a file missing from that is noticed. Linux only.
wheel: $(VENV)/.tools
	rm -rf build/wheel dist/flash_data-*.whl
	FLASH_DATA_NEEDS_C=1 $(BIN)/python -m build --outdir build/wheel .
	$(BIN)/auditwheel repair --patcher none --wheel-dir dist build/wheel/*.whl
	$(BIN)/abi3audit --strict dist/flash_data-*.whl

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

$(VENV)/.tools: | $(BIN)/python
	$(BIN)/pip install --quiet abi3audit "auditwheel>=6.8" build uv
	touch $@

$(VENV)/oldest: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ pytorch-lightning==$(OLDEST_LIGHTNING) lightning==$(OLDEST_LIGHTNING)
