"""Bursts at a four-stage prefill and a four-stage decode: served, or refused early, never lost."""

import argparse
import asyncio

from benchmarks.promises.running import run_with_cluster
from pdgate.bench import BenchSettings
from pdgate.bench.load import Load
from pdgate.bench.report import as_table, spread, summarize
from pdgate.bench.workload import make_workload
from testing.ranks import LAST_WORDS
from testing.waiting import until

INPUT, OUTPUT = 128, 100


def load_of(cluster, count, seed, **shape):
    lengths = {"input_len": INPUT, "output_len": OUTPUT, "vocab_size": 320}
    settings = BenchSettings(
        url=cluster.router.url, num_prompts=count, seed=seed, **lengths, **shape
    )
    return Load(settings, make_workload(settings))


async def send(title, load):
    await load.send()
    report = summarize(load.outcomes, slo_ttft=2, slo_tpot=0.1)
    print(f"\n== {title}; at most {load.most_open:,} open\n{as_table(report)}", flush=True)
    assert report.short == 0 and "timeout" not in report.failures
    return report


async def run(cluster, count, running):
    cluster.add_router("--max-concurrent-requests", running, "--queue-size", running // 2)
    pool = ("--max-running-requests", running, "--max-total-tokens", running * 256)
    workers = [cluster.add_worker(role, *pool, pp=4) for role in ("prefill", "decode")]
    await cluster.ready()
    pids = [await worker.rank_pids() for worker in workers]

    closed = load_of(cluster, 2 * running, 1, max_concurrency=running)
    capacity = (await send("A closed loop, for the capacity", closed)).requests_per_s

    bursty = load_of(cluster, count, 2, request_rate=0.8 * capacity, burstiness=0.1)
    report = await send(f"Bursts at 0.8 times that, {0.8 * capacity:.0f} a second", bursty)
    assert report.completed == count

    excess = load_of(cluster, 4 * running, 3, request_rate=2 * capacity, burstiness=0.1)
    report = await send("Bursts at twice the capacity", excess)
    assert report.failures and all(cause.startswith("HTTP 429") for cause in report.failures)
    waits = spread(outcome.ended - outcome.sent for outcome in excess.outcomes if outcome.failure)
    print(f"A refusal took {waits.p50:.3f} s at the median, and {waits.max:.3f} s at most")
    assert not await cluster.incidents() and pids == [await w.rank_pids() for w in workers]
    assert await cluster.router.metric("pdgate_router_retries_total") == 0
    for worker in workers:
        await worker.at_rest()

    doomed = load_of(cluster, 2 * running, 4, request_rate=2 * capacity, burstiness=0.1)
    sending = asyncio.create_task(send("The decode's rank 0 aborts in mid-burst", doomed))
    await until(lambda: doomed.open >= running // 2, "the burst to build up", timeout=300)
    await workers[1].arm(0, "abort")
    report = await sending
    assert report.requests == 2 * running and "cut stream" not in report.failures
    [incident] = await cluster.incidents()
    assert incident["cause"]["rank"] == 0 and LAST_WORDS in incident["cause"]["error"]
    told = sum(
        LAST_WORDS in outcome.failure.detail for outcome in doomed.outcomes if outcome.failure
    )
    print(f"{told:,} of the {report.failed:,} errors quote the rank's last words")
    print(f"The incident: {incident['cause']['error']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--running", type=int, default=2048, help="the most at once")
    options = parser.parse_args()
    run_with_cluster(lambda cluster: run(cluster, options.requests, options.running))
