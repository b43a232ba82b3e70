"""Opens the model for a node, and derives the ranks' set-up and the KV pool's size from it."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from pdcore import VERSION
from pdcore.errors import FatalError
from workers.api.text import Text, load_text
from workers.checkpoint import Checkpoint, open_checkpoint
from workers.handoff import protocol
from workers.handoff.layout import Layout
from workers.messages import Loaded, Setup
from workers.settings import EngineSettings, WorkerSettings

T = TypeVar("T")
CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}
CPU_POOL_TOKENS = 16384
"""A CPU's memory is shared with other workers, so the pool does not take all that is free."""
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def layout_of(checkpoint: Checkpoint, settings: EngineSettings) -> Layout:
    """Raises FatalError if the model cannot be split as the flags ask."""
    config, sizes = checkpoint.config, (settings.tp_size, settings.pp_size)
    try:
        return Layout(config.layers, config.heads, config.kv_heads, *sizes)
    except ValueError as error:
        raise FatalError(str(error)) from None


@dataclass(frozen=True)
class Model:
    """A checkpoint with its tokenizer, and how it is split over this worker's ranks."""

    settings: WorkerSettings
    checkpoint: Checkpoint
    text: Text
    layout: Layout
    max_model_len: int

    @classmethod
    async def open(cls, settings: WorkerSettings) -> "Model":
        """Download the model if need be, and read all but its weights. Raises FatalError."""
        return await _in_background(lambda: cls._open(settings))

    @classmethod
    def _open(cls, settings: WorkerSettings) -> "Model":
        checkpoint = open_checkpoint(settings.model_path)
        config = checkpoint.config
        layout = layout_of(checkpoint, settings)
        length = settings.context_length or config.max_positions
        if length > config.max_positions:
            raise FatalError(
                f"--context-length {length} is over the model's {config.max_positions}"
            )
        text = load_text(
            checkpoint.folder,
            config.vocab_size,
            settings.chat_template,
            settings.tool_call_parser,
            settings.reasoning_parser,
        )
        return cls(settings, checkpoint, text, layout, length)

    @property
    def template_fingerprint(self) -> str:
        """A short digest of the chat template in use, which `--chat-template` may have replaced."""
        return self.text.template_fingerprint

    def terms(self) -> dict[str, str]:
        """The settings that all nodes must share. For any other flag, the leader's value wins."""
        settings = self.settings
        flags = ("disaggregation_mode", "tp_size", "pp_size", "nnodes", "dtype", "page_size")
        return {
            "the pdgate version": VERSION,
            "the model's fingerprint": self.checkpoint.fingerprint,
        } | {"--" + name.replace("_", "-"): str(getattr(settings, name)) for name in flags}

    def setup(self) -> Setup:
        """The set-up of rank 0. Each node changes the fields that differ for its own ranks."""
        settings = self.settings
        chunk = self.chunk_tokens("cpu" if settings.device == "cpu" else "cuda")
        return Setup(
            model_dir="",
            config=self.checkpoint.config,
            shard=self.layout.shard(0),
            tp_size=settings.tp_size,
            pp_size=settings.pp_size,
            device=settings.device,
            device_index=0,
            dtype=settings.dtype,
            threads=1,
            host="",
            page_size=settings.page_size,
            max_model_len=self.max_model_len,
            max_batch_tokens=chunk + settings.max_running_requests,
            max_batch_size=settings.max_running_requests,
            memory_fraction=settings.mem_fraction_static,
            max_links=0 if settings.role == "both" else settings.max_links,
            piece_tokens=settings.handoff_piece_tokens,
            timeout=settings.dist_timeout,
            link_timeout=settings.link_timeout,
        )

    def chunk_tokens(self, device: str) -> int:
        return self.settings.chunked_prefill_size or CHUNK_TOKENS[device]

    def kv_format(self, loaded: Sequence[Loaded]) -> str:
        """Raises FatalError if ranks differ in backend or dtype, as they can with `auto`."""
        kinds = [f"{rank.backend} {rank.dtype}" for rank in loaded]
        if odd := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), 0):
            difference = f"rank 0 runs {kinds[0]} and rank {odd} runs {kinds[odd]}"
            raise FatalError(f"{difference}: set --device and --dtype")
        return f"link-{protocol.VERSION} {kinds[0]} model-{self.checkpoint.fingerprint}"

    def head_bytes(self, dtype: str) -> int:
        """The size of one token's key and value, in one head of one layer."""
        return 2 * self.checkpoint.config.head_dim * _DTYPE_BYTES[dtype]

    def pool_pages(self, loaded: Sequence[Loaded]) -> int:
        """Raises FatalError if not one page fits."""
        settings, on_cpu = self.settings, loaded[0].device == "cpu"
        sharing = settings.ranks_per_node if on_cpu else 1
        fits = min(rank.spare_bytes // (rank.token_bytes * sharing) for rank in loaded)
        default = max(CPU_POOL_TOKENS, self.max_model_len) if on_cpu else fits
        if pages := min(fits, settings.max_total_tokens or default) // settings.page_size:
            return pages
        raise FatalError(
            "no memory is left for the KV pool: raise --mem-fraction-static or --tp-size, "
            "or lower --max-links or --handoff-piece-tokens"
        )


async def _in_background(work: Callable[[], T]) -> T:
    """Run `work` on a daemon thread, so that a download cannot delay the process's exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, name="open the model", daemon=True).start()
    return await asyncio.wrap_future(result)
