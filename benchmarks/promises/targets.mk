.PHONY: simulate chaos burst detection partitions bodies

simulate: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.simulation $(ARGS)

chaos burst detection partitions bodies: $(VENV)/.test
	$(BIN)/python -m benchmarks.promises.$@ $(ARGS)
