"""What the workers counted during a block: a fallback also gives right answers."""

import contextlib
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

_NAMES = {
    "computed": "pdgate_engine_prefill_tokens_total",
    "generated": "pdgate_engine_generated_tokens_total",
    "handoffs": "pdgate_kv_handoffs_total",
    "moved": "pdgate_kv_handoff_tokens_total",
    "bytes": "pdgate_kv_handoff_bytes_total",
}


async def _read(worker):
    families = text_string_to_metric_families((await worker.leader.get("/metrics")).text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return {short: values[name] for short, name in _NAMES.items()}


@contextlib.asynccontextmanager
async def counting(*workers):
    """Gives one object for each worker, which has `computed` and the rest after the block."""
    counts = [SimpleNamespace() for _ in workers]
    before = [await _read(worker) for worker in workers]
    yield counts
    for worker, count, earlier in zip(workers, counts, before, strict=True):
        for name, value in (await _read(worker)).items():
            setattr(count, name, value - earlier[name])
