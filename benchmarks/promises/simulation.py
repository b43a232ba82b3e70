"""Many seeds of the simulation, and the planted bugs that show its checker to work."""

import argparse
import gc
import logging
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from testing.simulation.bugs import BUGS, first_seed_to_catch
from testing.simulation.scenario import simulate


def tally(seed):
    try:
        cluster = simulate(seed)
    except Exception as error:
        print(f"seed {seed}: {error!r}", flush=True)
        return Counter(broken=1)
    counts = Counter(f"fault: {fault.kind}" for fault in cluster.faults)
    counts["fault: registry"] += cluster.registry_faulted
    for change in cluster.changes:
        counts[
            f"role changed by the {'balancer' if change.phase == 'balancer' else 'operator'}"
        ] += 1
    for request in cluster.router.requests:
        counts[f"request: {getattr(request.ends[0], 'code', request.ends[0])}"] += 1
        counts["attempts that failed"] += len(request.failures)
    for worker in cluster.started:
        counts["preemptions"] += worker.engine.scheduler.counts["preemptions"]
        counts["cached tokens"] += worker.engine.scheduler.counts["cached_tokens"]
    return counts


def _prepare():
    """A history makes many short-lived objects, which need not be collected so often."""
    logging.disable()
    gc.freeze()
    gc.set_threshold(200_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--jobs", type=int, help="processes; one for each core if unset")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's history")
    options = parser.parse_args()
    _prepare()
    if options.replay is not None:
        simulate(options.replay, echo=True)
        return 0
    started, seeds = time.monotonic(), range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(options.jobs, initializer=_prepare) as pool:
        counts = sum(pool.map(tally, seeds, chunksize=25), Counter())
    broken = counts.pop("broken", 0)
    print(
        f"{options.seeds:,} seeds in {time.monotonic() - started:.0f} s; {broken} broke a promise"
    )
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    caught = {name: first_seed_to_catch(name, range(300)) for name in BUGS}
    for name, seed in caught.items():
        print(f"Planted {name}: " + ("MISSED" if seed is None else f"caught by seed {seed}"))
    return int(bool(broken) or None in caught.values())


if __name__ == "__main__":
    sys.exit(main())
