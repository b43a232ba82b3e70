.PHONY: bench-workers bench-experts bench-host bench-gpu bench-grammars

# ARGS go to the comparison of speeds, such as --llama-server PATH.
bench-workers: $(VENV)/.test
	$(BIN)/python -m benchmarks.workers.speed $(ARGS)
	$(BIN)/python -m benchmarks.workers.handoff
	$(BIN)/python -m benchmarks.workers.gaps

bench-experts: $(VENV)/.test
	$(BIN)/python -m benchmarks.workers.experts $(ARGS)

bench-host: $(VENV)/.test
	$(BIN)/python -m benchmarks.workers.host $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks.workers.speed --device cuda --dtype bfloat16 --model random-qwen3-4b

bench-grammars: $(VENV)/.test
	$(BIN)/python -m benchmarks.workers.grammars $(ARGS)
