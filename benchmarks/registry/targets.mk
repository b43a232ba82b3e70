.PHONY: bench-registry

bench-registry: $(VENV)/.test
	$(BIN)/python -m benchmarks.registry $(ARGS)
