"""What silent packet loss on one path costs, with default settings and a spare for each worker.

A request's delay is the time that it took, less the time that the same request takes with no loss.
It needs the right to make network namespaces, and the programs nft and tc.
"""

import argparse
import sys

from benchmarks.promises.running import run_with_cluster
from testing.namespaces import network
from testing.partitions import PATHS, PartitionedCluster

OFF_PATH_S, ON_PATH_S = 5.0, 15.0


def column(delays):
    return f"{len(delays):>7}" + (f"{max(delays):>8.2f} s" if delays else " " * 10)


async def measure_cut(partitioned, name, seconds):
    """Print one row, and return what was missed."""
    trial = await partitioned.trial(name, seconds)
    off, on = trial.delays(on_path=False), trial.delays(on_path=True)
    print(f"{name:<20}{len(trial.faults):>7}{column(off)}{column(on)}", flush=True)
    misses = {
        f"a request failed: {trial.faults[:1]}": trial.faults,
        f"a request off the path was over {OFF_PATH_S:g} s late": max(off) > OFF_PATH_S,
        f"a request on the path was over {ON_PATH_S:g} s late": max(on, default=0) > ON_PATH_S,
        "no request took the path": not on and "registry" not in name,
        "the log does not name the path": not trial.naming,
        f"the log blames something else: {trial.misplaced_blame[:1]}": trial.misplaced_blame,
    }
    return [f"{name}: {miss}" for miss, happened in misses.items() if happened]


async def measure_throttle(partitioned, seconds):
    slow, *others = await partitioned.throttled_transfer(seconds)
    faults = [result.fault for result in (slow, *others) if result.fault]
    off = [result.delay for result in others]
    print(f"{'a throttled link':<20}{len(faults):>7}{column(off)}{column([slow.delay])}")
    misses = {
        f"a request failed: {faults[:1]}": faults,
        f"a request off the path was over {OFF_PATH_S:g} s late": max(off) > OFF_PATH_S,
        "the throttle did not slow the transfer": not faults and slow.delay < 0.9 * seconds,
    }
    return [f"a throttled link: {miss}" for miss, happened in misses.items() if happened]


async def run(net, cluster, options):
    partitioned = PartitionedCluster(net, cluster)
    await partitioned.start()
    print(f"{'':<27}{'Off the path':>17}{'On the path':>17}")
    print(f"{'Loss':<20}{'Failed':>7}" + f"{'Sent':>7}{'Worst':>10}" * 2)
    misses = []
    for name in options.path or PATHS:
        misses += await measure_cut(partitioned, name, options.seconds)
    if options.throttled_seconds:
        misses += await measure_throttle(partitioned, options.throttled_seconds)
    if misses:
        sys.exit("\n".join(["A target was missed:", *misses]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", action="append", choices=PATHS, help="Cut only this path.")
    parser.add_argument("--seconds", type=float, default=9, help="How long each cut lasts.")
    parser.add_argument(
        "--throttled-seconds",
        type=float,
        default=24,
        help="How long the slow transfer takes; the default outlasts --link-timeout. 0 skips it.",
    )
    options = parser.parse_args()
    with network() as net:
        run_with_cluster(lambda cluster: run(net, cluster, options))
