"""How a worker shares its memory between pages, running sequences' states and snapshots."""

import pytest

from pdcore.errors import FatalError
from testing.models import tiny_model
from workers.checkpoint import open_checkpoint
from workers.messages import Loaded
from workers.node.model import Model, layout_of
from workers.settings import WorkerSettings

MB = 10**6


def sizes(*ranks, device="cuda", **flags):
    """Each rank is (token bytes, state bytes). Gives tokens, running sequences and snapshots."""
    settings = WorkerSettings(model_path=tiny_model(), **flags)
    checkpoint = open_checkpoint(settings.model_path)
    model = Model(settings, checkpoint, None, layout_of(checkpoint, settings), 2048)
    loaded = [Loaded(device, "", "", token, 16_000 * MB, False, state) for token, state in ranks]
    allocation = model.allocation(loaded)
    running = model.scheduler(allocation, device).limits.max_running
    return allocation.pages * settings.page_size, running, len(range(running, allocation.states))


def test_a_model_with_no_recurrent_layer_gives_all_to_pages():
    assert sizes((10_000, 0)) == (1_600_000, 256, 0)


def test_small_states_get_a_slot_and_a_snapshot_for_each_sequence():
    assert sizes((10_000, MB)) == (1_548_800, 256, 256)
    assert sizes((10_000, MB), disable_radix_cache=True) == (1_574_400, 256, 0)


def test_large_states_take_half_of_the_memory_and_limit_the_batch():
    assert sizes((10_000, 100 * MB)) == (800_000, 60, 20)


def test_a_stage_may_lack_either_kind_of_layer_and_so_may_the_model():
    assert sizes((0, 100 * MB), (10_000, 0), (0, 0)) == (1_600_000, 60, 20)
    assert sizes((0, 100 * MB), max_total_tokens=4096) == (4096, 60, 20)


def test_a_cpu_takes_few_slots_unless_it_is_asked_for_a_larger_pool():
    assert sizes((10_000, MB), device="cpu") == (16384, 24, 8)
    assert sizes((10_000, MB), device="cpu", max_total_tokens=65536) == (65536, 96, 32)


def test_a_state_that_cannot_fit_is_refused_with_the_flags_to_change():
    with pytest.raises(FatalError, match="recurrent layers' state: raise --mem-fraction-static"):
        sizes((10_000, 9_000 * MB))
