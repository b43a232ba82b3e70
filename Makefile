PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests spend their time waiting on processes. `make test PARALLEL=` runs them in turn.
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: run test lint test-floors test-gpu

run: $(VENV)/.worker
	PDGATE_PARENT_PID=$$PPID exec $(BIN)/pdgate up $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs exactly the oldest version of each dependency, so a floor that is too low cannot hide.
FLOORS ?= .venv-floors
FLOOR_TESTS := tests/bootstrap/discovery tests/pdgate/test_client.py tests/pdgate/test_up.py \
	tests/router/traffic/test_native.py tests/router/traffic/test_requests.py \
	tests/serving/test_tools.py tests/workers/node/test_hub_files.py \
	tests/workers/rank/models/test_library.py tests/workers/rank/test_sampler.py
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	$(PYTHON) -m tests.compat.floors worker kubernetes otel > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install -r $(FLOORS)/floors.txt -e '.[test]'
	$(FLOORS)/bin/pytest $(or $(ARGS),$(FLOOR_TESTS))

# Uses the Python that it finds: a GPU machine comes with its own torch.
test-gpu:
	$(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)
	$(MAKE) bench-gpu

include $(shell find benchmarks tests -name targets.mk)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. torch goes first, by its exact version, so that nothing pulls another.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt torch==2.13.0
	$(BIN)/pip install -c constraints.txt -e '.[worker,$*]'
	touch $@
