.PHONY: test-fast record-release

# The tests that need no other process and no torch. tests/fast.py says how they are found.
# The simulation of whole clusters needs neither, but would double the time.
test-fast: $(VENV)/.test
	$(BIN)/python -m pytest -q -rfE -p tests.fast \
		--ignore tests/simulation/test_simulation.py $(ARGS)

# Writes tests/compat/released/ again, from the commit that tests/compat/release.py names.
record-release: $(VENV)/.test triton
	$(BIN)/python -m tests.compat.record
