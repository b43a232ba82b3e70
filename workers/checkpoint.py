"""Finds a model's files, in a folder or on the hub, checks them and takes their fingerprint."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pdcore.errors import FatalError, describe
from workers.config import ModelConfig, parse_config
from workers.extra import require_transformers
from workers.tensors import Stored, checked_weights, count_values, read_tensors

logger = logging.getLogger(__name__)

_MODELOPT = "hf_quant_config.json"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    _MODELOPT,
    _INDEX,
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, once its config and weights have been checked."""

    folder: Path
    config: ModelConfig
    fingerprint: str
    """A digest of the config, weights and tokenizer, which does not depend on their storage."""


def open_checkpoint(model_path: str) -> Checkpoint:
    """Open a model, blocking while it downloads. Raises FatalError with a one-line reason."""
    try:
        folder = Path(model_path).expanduser()
        if folder.is_dir():
            return _open(folder.absolute())
        if folder.exists() or not _HUB_NAME.fullmatch(model_path):
            raise FatalError("it is neither a folder nor the name of a model on the hub")
        return _open_from_hub(model_path)
    except FatalError as error:
        raise FatalError(f"cannot load --model-path {model_path!r}: {error}") from None
    except OSError as error:
        raise FatalError(f"cannot load --model-path {model_path!r}: {describe(error)}") from None


def weight_files(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return ["model.safetensors"]
    try:
        names = msgspec.convert(_read_json(folder / _INDEX)["weight_map"], dict[str, str]).values()
    except (KeyError, TypeError, msgspec.ValidationError):
        raise FatalError(f"{_INDEX} has no weight_map") from None
    if any(Path(name).name != name for name in names):
        raise FatalError(f"{_INDEX} names a file outside the model's folder")
    return sorted(set(names))


def _open_from_hub(name: str) -> Checkpoint:
    from huggingface_hub import errors, snapshot_download

    def fetch(files: list[str], cached: bool) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=files, local_files_only=cached))
        except errors.GatedRepoError:
            raise FatalError("it is gated: accept its terms on the hub and set HF_TOKEN") from None
        except errors.RepositoryNotFoundError:
            raise FatalError("no such folder, and no such model on the hub") from None
        except Exception as error:  # The hub's client lets its HTTP library's errors through.
            reason = describe(error.__cause__ or error)[:300]
            raise FatalError(f"no such folder, and the download failed: {reason}") from None

    # A complete cached copy is preferred, so a restart needs no hub and matches its peers.
    with contextlib.suppress(FatalError):
        return _download(lambda files: fetch(files, cached=True))
    return _download(lambda files: fetch(files, cached=False))


def _download(fetch: Callable[[list[str]], Path]) -> Checkpoint:
    folder = fetch(_SMALL_FILES)
    _check_small_files(folder)  # An unusable model is refused before its weights are fetched.
    return _open(fetch(_SMALL_FILES + weight_files(folder)))


def _check_small_files(folder: Path) -> ModelConfig:
    modelopt = _read_json(folder / _MODELOPT) if (folder / _MODELOPT).exists() else None
    config = parse_config(_read_json(folder / "config.json"), modelopt)
    if config.library:
        require_transformers(config.family)
    if not (folder / "tokenizer.json").exists():
        how = "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        raise FatalError(f"it has no tokenizer.json; transformers writes one with {how}")
    return config


def _open(folder: Path) -> Checkpoint:
    config = _check_small_files(folder)
    tensors: dict[str, Stored] = {}
    for name in weight_files(folder):
        if not (folder / name).exists():
            raise FatalError(f"it has no {name} (only safetensors weights are read)")
        tensors |= read_tensors(folder / name, config)
    whole = hashlib.sha256(_canonical(config))
    whole.update((folder / "tokenizer.json").read_bytes())
    whole.update(b"".join(tensors[name].digest for name in checked_weights(tensors, config)))
    if config.quantization:
        logger.warning(
            "the %s weights are widened as they load: %s on disk take %s over all ranks in a "
            "16-bit type, and up to twice that in float32",
            config.quantization.format.upper(),
            _gibibytes(sum(tensor.size for tensor in tensors.values())),
            _gibibytes(2 * count_values(tensors)),
        )
    return Checkpoint(folder, config, whole.hexdigest()[:32])


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.4g} GiB"


def _canonical(config: ModelConfig) -> bytes:
    """Encode the config without unused newer fields, so that 0.1.0 gets the same fingerprint."""
    unused = {  # The first release has `biased`, and no other field with a default.
        field.name: msgspec.UNSET
        for field in msgspec.structs.fields(config)
        if field.name != "biased" and getattr(config, field.name) == field.default
    }
    return msgspec.json.encode(msgspec.structs.replace(config, **unused), order="deterministic")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FatalError(f"it has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise FatalError(f"malformed {path.name}: {error}") from None
