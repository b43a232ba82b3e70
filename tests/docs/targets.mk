.PHONY: docs

docs: $(VENV)/.test
	$(BIN)/python -m tests.docs.configuration
	$(BIN)/python -m tests.docs.reference
