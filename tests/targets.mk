.PHONY: test-fast record-release

# The tests that need no other process and no torch. tests/fast.py says how they are found.
# The simulation and the property tests need neither, but would take most of the time.
# The grammar pool starts its processes from a background task, where a skip cannot end a test.
test-fast: $(VENV)/.test
	$(BIN)/python -m pytest -q -rfE -p tests.fast \
		-m 'not (gpu or engines or programs or hypothesis)' \
		--ignore tests/simulation/test_simulation.py --ignore tests/workers/grammar/test_pool.py $(ARGS)

# Writes tests/compat/released/ again, from the commit that tests/compat/release.py names.
record-release: $(VENV)/.test triton
	$(BIN)/python -m tests.compat.record
