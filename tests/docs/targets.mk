.PHONY: docs

# The second starts real services, and would print their logs.
docs: $(VENV)/.test
	$(BIN)/python -m tests.docs.configuration
	$(BIN)/python -m tests.docs.reference > /dev/null
