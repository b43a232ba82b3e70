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
from workers.engine.pages import PagePool
from workers.engine.scheduler import Scheduler, SchedulerLimits
from workers.engine.snapshots import Snapshots
from workers.handoff import protocol
from workers.handoff.layout import Layout
from workers.messages import Allocate, Loaded, Setup
from workers.settings import EngineSettings, WorkerSettings

T = TypeVar("T")
CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}
CPU_POOL_TOKENS = 16384
"""A CPU's memory is shared with other workers, so the pool does not take all that is free."""
CPU_STATES, CPU_TOKENS_PER_STATE = 32, 512
"""For the same reason a CPU has few slots for fixed states, and more only with a larger pool."""
UNPAGED_POOL_TOKENS = 2**22
"""If every layer is recurrent, pages take no memory. They then only count and match tokens."""
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def layout_of(checkpoint: Checkpoint, settings: EngineSettings) -> Layout:
    """Split the model over ranks as the flags ask. Raises FatalError if it cannot be done."""
    config, sizes = checkpoint.config, (settings.tp_size, settings.pp_size)
    if settings.tp_size > 1 and not config.splits:
        raise FatalError(
            f"{config.family} models do not support tensor parallelism: use --pp-size "
            f"in place of --tp-size {settings.tp_size}"
        )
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
        """What both ends of a link must share. Raises FatalError if our own ranks differ in it."""
        kinds = [f"{rank.backend} {rank.dtype}" for rank in loaded]
        if odd := next((rank for rank, kind in enumerate(kinds) if kind != kinds[0]), 0):
            difference = f"rank 0 runs {kinds[0]} and rank {odd} runs {kinds[odd]}"
            raise FatalError(f"{difference}: set --device and --dtype")
        return f"link-{protocol.VERSION} {kinds[0]} model-{self.checkpoint.fingerprint}"

    def head_bytes(self, dtype: str) -> int:
        """The bytes of one token's KV in one head. Only programs written for 0.1.0 call this."""
        return 2 * self.checkpoint.config.head_dim * _DTYPE_BYTES[dtype]

    def pool_pages(self, loaded: Sequence[Loaded]) -> int:
        """The number of pages in the KV pool. Raises FatalError if not one fits."""
        settings, states = self.settings, self.pool_states(loaded)
        paged = [rank for rank in loaded if rank.token_bytes]
        fits = min(
            ((self._spare(r) - states * r.state_bytes) // r.token_bytes for r in paged),
            default=max(UNPAGED_POOL_TOKENS, self.max_model_len),
        )
        default = max(CPU_POOL_TOKENS, self.max_model_len) if loaded[0].device == "cpu" else fits
        if pages := min(fits, settings.max_total_tokens or default) // settings.page_size:
            return pages
        raise FatalError(
            "no memory is left for the KV pool: raise --mem-fraction-static or --tp-size, "
            "or lower --max-links or --handoff-piece-tokens"
        )

    def pool_states(self, loaded: Sequence[Loaded]) -> int:
        """The slots for fixed states, which take at most half of the memory that is left.

        Raises FatalError if the model needs them and not one fits.
        """
        settings, recurrent = self.settings, [rank for rank in loaded if rank.state_bytes]
        if not recurrent:
            return 0
        wanted = settings.max_running_requests * (1 if settings.disable_radix_cache else 2)
        if loaded[0].device == "cpu":
            tokens = settings.max_total_tokens or 0
            wanted = min(wanted, max(CPU_STATES, tokens // CPU_TOKENS_PER_STATE))
        if fits := min(self._spare(rank) // 2 // rank.state_bytes for rank in recurrent):
            return min(fits, wanted)
        raise FatalError(
            "no memory is left for the recurrent layers' state: raise --mem-fraction-static or "
            "--pp-size, or lower --max-links"
        )

    def _spare(self, rank: Loaded) -> int:
        return rank.spare_bytes // (self.settings.ranks_per_node if rank.device == "cpu" else 1)

    def allocation(self, loaded: Sequence[Loaded]) -> Allocate:
        return Allocate(self.pool_pages(loaded), self.pool_states(loaded))

    def scheduler(self, allocation: Allocate, device: str) -> Scheduler:
        """A scheduler for that pool. If state slots are short, snapshots get a quarter of them."""
        settings, states = self.settings, allocation.states
        caching, running = not settings.disable_radix_cache, settings.max_running_requests
        snapshots = None
        if states:
            running = min(running, states - states // 4 if caching else states)
            snapshots = Snapshots(range(running, states), settings.page_size)
        chunk_tokens, vocab_size = self.chunk_tokens(device), self.checkpoint.config.vocab_size
        limits = SchedulerLimits(
            self.max_model_len, running, chunk_tokens, settings.pp_size, vocab_size
        )
        return Scheduler(PagePool(allocation.pages, settings.page_size, caching), limits, snapshots)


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
