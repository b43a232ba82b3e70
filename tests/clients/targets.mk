AGENTS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pdgate/agents

.PHONY: agents

# Codex, Claude Code and openai-agents, for the tests marked `programs`.
agents:
	cmp -s tests/clients/agents.txt $(AGENTS)/installed.txt || { \
		$(PYTHON) -m venv --clear $(AGENTS) && \
		$(AGENTS)/bin/pip install --quiet -r tests/clients/agents.txt && \
		cp tests/clients/agents.txt $(AGENTS)/installed.txt; }
