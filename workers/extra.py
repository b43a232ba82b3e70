"""The check that the `worker` extra is installed."""

import importlib.metadata
import importlib.util

from pdcore.errors import FatalError

_MODULES = ("torch", "safetensors", "tokenizers", "huggingface_hub", "jinja2", "numpy")
_TRANSFORMERS = "5.27."
"""Ranks reach into transformers' layers, whose insides change between its minor releases."""


def require_worker_extra() -> None:
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise FatalError(
            f"a worker needs {', '.join(missing)}: install the `worker` extra, "
            "with pip install '.[worker]' in pdgate's folder"
        )


def require_transformers(family: str) -> None:
    """Checks the installed version without importing it, which would import torch."""
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        version = "none"
    if not version.startswith(_TRANSFORMERS):
        raise FatalError(
            f"{family} models need transformers {_TRANSFORMERS}x, and {version} is installed: "
            "run pip install '.[worker]' in pdgate's folder"
        )
