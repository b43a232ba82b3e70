.PHONY: gpu-kit

# ARGS can name the GPU machine's Python and processor: --python-version 3.11 --arch aarch64.
gpu-kit:
	$(PYTHON) -m tests.gpu.kit $(ARGS)
