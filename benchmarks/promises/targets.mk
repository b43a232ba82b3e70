.PHONY: simulate chaos burst detection

simulate: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.simulation $(ARGS)

chaos burst detection: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.$@ $(ARGS)
