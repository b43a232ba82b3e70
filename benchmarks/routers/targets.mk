.PHONY: bench-routers

# TRACE is the path of Mooncake's conversation_trace.jsonl; without it the replay is left out.
bench-routers: $(VENV)/.test
	$(BIN)/python -m benchmarks.routers $(TRACE)
