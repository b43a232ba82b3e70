"""Finds a model's files, in a folder or on the hub, checks them and takes their fingerprint."""

import contextlib
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from pdcore.errors import FatalError, describe
from workers.config import ModelConfig, Multipliers, parse_config

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _INDEX,
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MAX_HEADER_BYTES = 100_000_000
_STRIPES, _STRIPE_BYTES = 8, 32_768


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, once its config and weights have been checked."""

    folder: Path
    config: ModelConfig
    fingerprint: str
    """A digest of the config, weights and tokenizer, which does not depend on their storage."""


class _Tensor(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def open_checkpoint(model_path: str) -> Checkpoint:
    """Blocks while it downloads. Raises FatalError with one line that says what is wrong."""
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
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            reason = describe(error.__cause__ or error)[:300]
            raise FatalError(f"no such folder, and the download failed: {reason}") from None

    # A complete cached copy is preferred, so a restart needs no hub and matches its peers.
    with contextlib.suppress(FatalError):
        return _download(lambda files: fetch(files, cached=True))
    return _download(lambda files: fetch(files, cached=False))


def _download(fetch: Callable[[list[str]], Path]) -> Checkpoint:
    folder = fetch(_SMALL_FILES)
    parse_config(_read_json(folder / "config.json"))  # refuse before gigabytes are downloaded
    return _open(fetch(_SMALL_FILES + weight_files(folder)))


def _open(folder: Path) -> Checkpoint:
    config = parse_config(_read_json(folder / "config.json"))
    shapes = config.tensor_shapes()
    digests: dict[str, bytes] = {}
    for name in weight_files(folder):
        if not (folder / name).exists():
            raise FatalError(f"it has no {name} (only safetensors weights are read)")
        digests |= _digest_tensors(folder / name, shapes)
    if missing := [name for name in shapes if name not in digests]:
        raise FatalError(f"its weights lack {missing[0]}")
    if not (folder / "tokenizer.json").exists():
        how = "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        raise FatalError(f"it has no tokenizer.json; transformers writes one with {how}")
    whole = hashlib.sha256(_canonical(config))
    whole.update((folder / "tokenizer.json").read_bytes())
    whole.update(b"".join(digests[name] for name in shapes))
    return Checkpoint(folder, config, whole.hexdigest()[:32])


def _canonical(config: ModelConfig) -> bytes:
    """Leaves out unused fields that earlier releases lack, so that their workers still link."""
    if config.multipliers == Multipliers():
        config = msgspec.structs.replace(config, multipliers=msgspec.UNSET)
    if not config.layer_states:
        config = msgspec.structs.replace(config, layer_states=msgspec.UNSET)
    return msgspec.json.encode(config, order="deterministic")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FatalError(f"it has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise FatalError(f"malformed {path.name}: {error}") from None


def _digest_tensors(path: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, bytes]:
    """Check each wanted tensor of one safetensors file, and digest it."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            header = msgspec.json.decode(file.read(min(size, _MAX_HEADER_BYTES)), type=dict)
            tensors = {n: msgspec.convert(t, _Tensor) for n, t in header.items() if n in shapes}
        except (msgspec.DecodeError, UnicodeError):
            raise FatalError(f"{path.name} is not a safetensors file") from None
        digests, file_size = {}, path.stat().st_size
        for name, tensor in tensors.items():
            start, end = (8 + size + offset for offset in tensor.data_offsets)
            if tensor.dtype not in ("F32", "F16", "BF16"):
                raise FatalError(f"{name} is {tensor.dtype}: quantized weights are not supported")
            if tensor.shape != shapes[name]:
                raise FatalError(f"{name} is {tensor.shape}, but config.json says {shapes[name]}")
            if not 0 < start <= end <= file_size:
                raise FatalError(f"{path.name} is cut short")
            digests[name] = _digest(file, start, end)
    return digests


def _digest(file: BinaryIO, start: int, end: int) -> bytes:
    """Training moves every part of a tensor, so evenly spaced stripes tell two models apart."""
    digest = hashlib.sha256()
    step = max(_STRIPE_BYTES, -(-(end - start) // _STRIPES))
    for offset in (*range(start, end, step), max(start, end - _STRIPE_BYTES)):
        file.seek(offset)
        digest.update(file.read(min(_STRIPE_BYTES, end - offset)))
    return digest.digest()
