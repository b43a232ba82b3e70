from workers.engine.watchdog import Watchdog
from workers.messages import Beat, Failed
from workers.settings import WorkerSettings


def test_the_rank_that_is_one_collective_behind_is_blamed_for_its_peers_error():
    watchdog = Watchdog(settings := WorkerSettings(model_path="m", tp_size=2))
    watchdog.heard(0, Beat("forward", 1, 3, collectives=8, waiting=True), 0)
    watchdog.heard(1, Beat("forward", 1, 3, collectives=7, waiting=False), 0)
    watchdog.heard(0, Failed("forward", "timed out", "", True), 0)
    cause = watchdog.verdict(None, settings.rank_timeout)
    assert (cause.rank, cause.kind) == (1, "stuck")
