"""Checks at start-up that packing and chunking change nothing that a model computes.

A mixer is a layer's attention or recurrent module, the only part in which tokens meet.

Two short sequences run whole through transformers' own attention, and then in shared batches over
a small pool. Each mixer gets the same input both times, so that rounding does not build up over
the layers, and a near-tie between two experts cannot fail the check.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pdcore.errors import FatalError
from workers.messages import Chunk
from workers.rank.attention.backend import AttentionBackend
from workers.rank.batch import make_batch
from workers.rank.device import Device
from workers.rank.models.library.mixers import IMPLEMENTATION
from workers.rank.pool import KvPool

RunStage = Callable[[AttentionBackend | None, Tensor, Tensor, Tensor | None], Tensor]
"""Runs a stage, given a backend, the tokens, their positions and the previous stage's output."""

_LENGTH = 12
_BATCHES = (
    ((0, 0, 5), (1, 0, 10)),
    ((1, 10, 11), (0, 5, 11)),
    ((0, 11, 12), (1, 11, 12)),
)
"""Each chunk's sequence, start and end, in a batch's order."""
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
"""A fault in packing is off by about 100%. Rounding to 16 bits causes a few percent."""


def check_packing(run: RunStage, config: Any, mixers: dict[int, nn.Module], device: Device) -> None:
    """Raises FatalError, naming the first layer that differs. A stage's ranks all call this."""
    setup, generator = device.setup, torch.Generator().manual_seed(0)
    tokens = torch.randint(setup.config.vocab_size, (2 * _LENGTH,), generator=generator)
    noise = torch.randn(2 * _LENGTH, setup.config.hidden_size, generator=generator)
    positions = torch.arange(2 * _LENGTH, device=device.where) % _LENGTH
    tokens, noise = tokens.to(device.where), noise.to(device.where, device.dtype)
    probes = {layer: _Probe(mixer) for layer, mixer in mixers.items()}

    def run_rows(backend: AttentionBackend | None, rows: list[int]) -> None:
        with ExitStack() as stack:
            for probe in probes.values():
                stack.enter_context(probe.comparing(rows) if backend else probe.recording())
            received = noise[rows] if setup.shard.pp_rank else None
            run(backend, tokens[rows], positions[rows], received)

    config._attn_implementation = "eager"
    for sequence in range(2):
        run_rows(None, _rows(sequence, 0, _LENGTH))
    config._attn_implementation = IMPLEMENTATION
    for spans, backend in zip(_BATCHES, _backends(device), strict=True):
        run_rows(backend, [row for span in spans for row in _rows(*span)])
    device.finish()
    for layer, probe in probes.items():
        if not (error := float(torch.stack(probe.errors).max())) <= _TOLERANCES[device.dtype]:
            raise FatalError(
                f"this {setup.config.family} model cannot be served in {device.dtype_name}: on "
                f"packed sequences, layer {layer} differs from transformers by {error:.1%}"
            )


def _rows(sequence: int, start: int, end: int) -> list[int]:
    return [sequence * _LENGTH + position for position in range(start, end)]


def _backends(device: Device) -> Iterator[AttentionBackend]:
    """A backend for each batch. They share a pool, in which each sequence has its own pages."""
    count = -(-_LENGTH // device.setup.page_size)
    pool = KvPool(device, 2 * count, states=2)
    pages = [list(range(count)), list(range(count, 2 * count))]
    no_rotations = torch.empty(_LENGTH, 0, device=device.where)
    for spans in _BATCHES:
        chunks = [
            Chunk(start, [0] * (end - start), pages[sequence], slot=sequence)
            for sequence, start, end in spans
        ]
        batch = make_batch(chunks, device, pool.spare_state)
        device.flush()
        yield AttentionBackend(device.setup, pool, no_rotations, batch)


class _Probe:
    """Records what one mixer takes and gives for each row, and compares later passes with that."""

    def __init__(self, mixer: nn.Module) -> None:
        self._mixer = mixer
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self.errors: list[Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            self._inputs.append(args[0] if args else kwargs["hidden_states"])
            self._outputs.append(_hidden(output))

        with self._mixer.register_forward_hook(record, with_kwargs=True):
            yield

    @contextmanager
    def comparing(self, rows: list[int]) -> Iterator[None]:
        given, expected = (
            torch.cat(kept, dim=1)[:, rows] for kept in (self._inputs, self._outputs)
        )

        def substitute(_: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            return (
                ((given, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": given})
            )

        def compare(_: nn.Module, args: Any, output: Any) -> None:
            self.errors.append((_hidden(output) - expected).norm() / expected.norm().clamp(1e-9))

        with (
            self._mixer.register_forward_pre_hook(substitute, with_kwargs=True),
            self._mixer.register_forward_hook(compare),
        ):
            yield


def _hidden(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (output[0] if isinstance(output, tuple) else output).float()
