CLIENTS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pdgate/clients

.PHONY: clients

# guidellm and lm-eval, for the tests marked `programs`.
clients:
	cmp -s tests/serving/clients.txt $(CLIENTS)/installed.txt || { \
		$(PYTHON) -m venv --clear $(CLIENTS) && \
		$(CLIENTS)/bin/pip install --quiet --no-compile -r tests/serving/clients.txt && \
		cp tests/serving/clients.txt $(CLIENTS)/installed.txt; }

PARSER_DATA := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pdgate/parser-data

.PHONY: parser-data

clients: parser-data

# Public tool-call fixtures and real chat templates. The tests read their files and import nothing.
parser-data:
	cmp -s tests/serving/parser-data.txt $(PARSER_DATA)/installed.txt || { \
		$(PYTHON) -m pip install --quiet --no-compile --no-deps --upgrade --target $(PARSER_DATA) \
			-r tests/serving/parser-data.txt && \
		cp tests/serving/parser-data.txt $(PARSER_DATA)/installed.txt; }
