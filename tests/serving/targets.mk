CLIENTS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pdgate/clients

.PHONY: clients

# guidellm and lm-eval, for the tests marked `programs`.
clients:
	cmp -s tests/serving/clients.txt $(CLIENTS)/installed.txt || { \
		$(PYTHON) -m venv --clear $(CLIENTS) && \
		$(CLIENTS)/bin/pip install --quiet --no-compile -r tests/serving/clients.txt && \
		cp tests/serving/clients.txt $(CLIENTS)/installed.txt; }
