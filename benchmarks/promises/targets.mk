.PHONY: simulate chaos burst detection partitions

simulate: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.simulation $(ARGS)

chaos burst detection partitions: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.$@ $(ARGS)
