.PHONY: programs test-programs screenshot

# Kubernetes, Helm, Compose, Prometheus and Chromium, for the tests marked `programs`.
programs: $(VENV)/.programs
	.ci/install-programs

test-programs: $(VENV)/.test programs triton clients agents
	$(BIN)/pytest -m programs $(PARALLEL) $(ARGS)

screenshot: $(VENV)/.test programs
	SCREENSHOT=docs/dashboard.png $(BIN)/pytest -m programs tests/operations/test_dashboard.py -k red
