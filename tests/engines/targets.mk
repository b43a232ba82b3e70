.PHONY: test-engines

# The engines open ports on every interface, so they get a network with only loopback. Their own
# process namespace ends them with the tests, however those end.
ISOLATED := unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
	sh -c 'ip link set lo up && "$$@"' -

test-engines: $(VENV)/.test
	$(BIN)/python -m tests.engines.real.install
	$(ISOLATED) $(BIN)/pytest -m engines tests/engines $(ARGS)
