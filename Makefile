PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests spend their time waiting on processes. `make test PARALLEL=` runs them in turn.
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: run test lint test-gpu

run: $(VENV)/.worker
	PDGATE_PARENT_PID=$$PPID exec $(BIN)/pdgate up $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(PARALLEL) $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
