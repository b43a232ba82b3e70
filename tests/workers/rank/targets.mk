.PHONY: triton test-kernels

# Beside the environment's packages, not among them: torch and transformers would import it.
triton: $(VENV)/triton/triton-3.7.1.dist-info

$(VENV)/triton/triton-3.7.1.dist-info: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/triton triton==3.7.1

test-kernels: $(VENV)/.test triton
	$(BIN)/pytest -m programs tests/workers/rank $(ARGS)
