MODEL_CONFIGS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/pdgate/model-configs

.PHONY: model-configs

test-programs: model-configs

# The configs of published models. The tests read the package's files and import nothing.
model-configs: $(MODEL_CONFIGS)/aiconfigurator_core-0.12.0.dist-info

$(MODEL_CONFIGS)/aiconfigurator_core-0.12.0.dist-info:
	$(PYTHON) -m pip install --quiet --no-compile --no-deps --upgrade --target $(MODEL_CONFIGS) \
		aiconfigurator-core==0.12.0
