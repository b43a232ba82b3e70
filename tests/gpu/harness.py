"""The workers that the GPU's tests and probes share: small ones with links, and a large one."""

import json
import os
from pathlib import Path
from unittest import mock

import msgspec
import torch

from testing.models import tiny_model
from tests.gpu import REHEARSAL
from tests.workers.rank import fake_nccl
from tests.workers.rank.ranks import Ranks, deal_pages, make_setup
from workers import messages as m
from workers.config import parse_config
from workers.handoff.layout import Layout
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.executor import Executor
from workers.rank.models.weights import Weights
from workers.rank.node import RankProgress
from workers.rank.transfer.staging import Staging

MODEL, PART = tiny_model(), m.Part((0, 40), deal_pages(1)[0])
NUCLEUS = m.Draw(m.Sampling(temperature=0.6, top_p=0.95, top_k=20))
"""Qwen3's own sampling defaults."""
SHRINK = 64 if REHEARSAL else 1
"""A rehearsal divides the large worker's batches and contexts by this."""
_QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
_REHEARSAL_SHAPE = {"num_hidden_layers": 1, "max_position_embeddings": 640}


def share_the_gpu(rank):
    """NCCL refuses two ranks on one GPU unless they seem to be on two hosts."""
    os.environ.update(NCCL_HOSTID=f"pdgate-{os.getpid()}", NCCL_IB_DISABLE="1", NCCL_MAX_CTAS="2")
    if REHEARSAL:
        fake_nccl.prepare()


def gpu_ranks(tp=1, pp=1, prepare=share_the_gpu, **changes):
    flags = {"device": "cuda", "max_batch_size": 2, "link_timeout": 60} | changes
    return Ranks(MODEL, tp, pp, prepare, **flags)


def work_behind_a_receive(link):
    """Whether a decode ran kernels for the first time while its receive waited for the peer."""
    link.decode.run(link.transfer_op(40, timeout=15))
    link.decode.forward([m.Chunk(0, [5] * 37, PART.pages, NUCLEUS)])
    link.decode.run(m.Scatter(link.number, [PART]))
    still_waiting = link.decode.is_silent(0, link.number)
    link.disconnect()
    return still_waiting


def large_worker(**shape):
    """An executor in Qwen3-8B's shape with default flags, and the notices that it gave.

    Its weights are random, and are made on the GPU. Its pool takes most of the GPU's memory.
    """
    folder = tiny_model("qwen3")
    raw = json.loads(Path(folder, "config.json").read_text())
    config = parse_config(raw | (_REHEARSAL_SHAPE if REHEARSAL else _QWEN3_8B | shape))
    shapes, batch_size = config.tensor_shapes(), 256 // SHRINK

    def read(self, name, *spans):
        made = torch.empty(shapes[name], dtype=self._device.dtype, device=self._device.where)
        return made.normal_(float(name.endswith("norm.weight")), 0.02)

    setup = msgspec.structs.replace(
        make_setup(folder, device="cuda", dtype="bfloat16", page_size=16, memory_fraction=0.85),
        config=config,
        shard=Layout(config.layers, config.heads, config.kv_heads, 1, 1).shard(0),
        max_model_len=config.max_positions,
        max_batch_tokens=2048 // SHRINK + batch_size,
        max_batch_size=batch_size,
        max_links=0,
    )
    notices = []
    with mock.patch.object(Weights, "read", read):
        executor = Executor(setup, notices.append, Mailboxes(), RankProgress())
    loaded = executor.measure()
    executor.allocate(512 if REHEARSAL else loaded.spare_bytes // loaded.token_bytes // 16)
    return executor, [notice.text for notice in notices]


def staging_for(runner, tokens):
    """A staging buffer for all of a rank's KV."""
    config = runner.setup.config
    route = m.Route(0, 0, (0, config.layers), (0, config.kv_heads))
    return Staging(route, tokens, runner.pool, runner.device)
