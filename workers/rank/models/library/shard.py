"""One rank's shard of a model whose layers are transformers' own."""

import json
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pdcore.errors import FatalError, describe
from workers.rank.attention.backend import AttentionBackend
from workers.rank.device import Device
from workers.rank.groups import Collectives
from workers.rank.models.library.check import check_packing
from workers.rank.models.library.loader import Loader
from workers.rank.models.library.mixers import IMPLEMENTATION, CurrentPass, connect
from workers.rank.node import RankProgress


class LibraryShard:
    """This rank's share of one pipeline stage, with the same interface as `ModelShard`.

    The family's own `forward` runs on every stage, so its scalings, masks and rotations apply with
    no code of ours. Other stages' layers get no weights, and only pass hidden states on.
    """

    capturable = False
    """Experts, and some of transformers' layers, read values back from the device."""

    def __init__(self, device: Device, groups: Collectives, progress: RankProgress) -> None:
        setup, self._current, self._progress = device.setup, CurrentPass(), progress
        self._setup, self._dtype, self._groups = setup, device.dtype, groups
        self.first, self.last = setup.shard.pp_rank == 0, setup.shard.pp_rank == setup.pp_size - 1
        self._causal = build_empty(device)
        self._text = self._causal.base_model
        loader = Loader(self._causal, device, groups)
        mixers = self._load_layers(loader, device)
        self._load_ends(loader)
        # With its layers taken out, the whole model only turns hidden states into logits.
        setattr(self._causal, self._causal.base_model_prefix, _GivenHidden())
        check_packing(self._run, self._text.config, mixers, device)

    def forward(
        self, backend: AttentionBackend, hidden: Tensor | None, rows: Tensor | None = None
    ) -> Tensor:
        hidden = self._run(backend, backend.batch.tokens, backend.batch.positions, hidden)
        return hidden if rows is None else hidden[rows]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._causal(inputs_embeds=hidden[None]).logits
        return logits[0, :, : self._setup.config.vocab_size]

    def _run(
        self,
        backend: AttentionBackend | None,
        tokens: Tensor,
        positions: Tensor,
        hidden: Tensor | None,
    ) -> Tensor:
        received = None if hidden is None else hidden[None]
        given = {"input_ids": tokens[None]} if hidden is None else {"inputs_embeds": received}
        self._current.backend, self._current.received = backend, received
        try:
            # A layer that reads from a GPU waits there for the collectives that came before it.
            with self._groups.catching_up():
                output = self._text(**given, position_ids=positions[None], use_cache=False)
        finally:  # The backend would otherwise keep a replaced pool's memory alive.
            self._current.backend = self._current.received = None
        result: Tensor = output.last_hidden_state[0]
        return result.to(self._dtype).contiguous()

    def _load_layers(self, loader: Loader, device: Device) -> dict[int, nn.Module]:
        """Returns the module that mixes tokens in each of this stage's layers."""
        layers, (first, last) = self._text.layers, self._setup.shard.layers
        mixers = {}
        for index, layer in enumerate(layers):
            if index < first:
                layer.forward = lambda *_, **__: self._current.received
            elif index >= last:
                layer.forward = lambda hidden, *_, **__: hidden
            else:
                self._progress.layer = index
                if mixer := connect(loader.load(layer), index, self._current, device):
                    mixers[index] = mixer
                layer.register_forward_pre_hook(
                    lambda *_, index=index: setattr(self._progress, "layer", index)
                )
        return mixers

    def _load_ends(self, loader: Loader) -> None:
        """Load the embeddings on the first stage, and the final norm and the head on the last."""
        embeddings = self._causal.get_input_embeddings()
        for name, child in self._text.named_children():
            if child is embeddings and self.first:
                setattr(self._text, name, loader.embeddings(child))
            elif "Norm" in type(child).__name__:
                setattr(self._text, name, loader.load(child) if self.last else nn.Identity())
        if self.last:
            tied = embeddings if self._text.config.tie_word_embeddings else None
            self._causal.set_output_embeddings(
                loader.head(self._causal.get_output_embeddings(), tied)
            )


def build_empty(device: Device) -> Any:
    """The family's model for generating text, with its constants but with no weights."""
    settings = json.loads(device.setup.config.library, object_hook=_special_float)
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with torch.device("meta"):
            model = model_class._from_config(
                config,
                dtype=device.dtype,
                attn_implementation=IMPLEMENTATION,
                experts_implementation="eager",
            )
    except Exception as error:  # Its checks of a config raise many kinds.
        raise FatalError(f"transformers refuses config.json: {describe(error)}") from error
    # Checkpoints lack constants such as RoPE's frequencies, which initialization computes.
    constants = [name for name, _ in model.named_non_persistent_buffers(remove_duplicate=False)]
    for path, _, name in (each.rpartition(".") for each in constants):
        module = model.get_submodule(path)
        setattr(module, name, torch.zeros_like(getattr(module, name), device=device.where))
    model.initialize_weights()
    return model.eval()


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers saves it as an object."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


class _GivenHidden(nn.Module):
    """Stands in for the layers, so that the family's own code scales or caps the logits."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_Output":
        return _Output([inputs_embeds])


class _Output(list[Tensor]):
    """The layers' result. Each family reads other fields of it, which are all empty."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
