"""The check that the `worker` extra is installed."""

import importlib.util

from pdcore.errors import FatalError

_MODULES = ("torch", "safetensors", "tokenizers", "huggingface_hub", "jinja2", "numpy")


def require_worker_extra() -> None:
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise FatalError(
            f"a worker needs {', '.join(missing)}: install the `worker` extra, "
            "with pip install '.[worker]' in pdgate's folder"
        )
