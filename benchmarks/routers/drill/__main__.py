"""A black-box fault drill for any PD router that takes sglang-router's flags.

Each scenario gets fresh mock engines and a fresh router, started with FLAGS and
`--pd-disaggregation --prefill URL PORT --decode URL`. Exits 0 only if the first router passes all.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile

from benchmarks.routers.drill import faults, neighbours
from benchmarks.routers.drill.rig import (
    CLOSE_S,
    DEADLINE_S,
    FLAGS,
    STARTUP_S,
    Rig,
    need,
    until,
)
from testing import peers

RIGS = (
    *(faults.TwoPairs, faults.WithFollowers, faults.ShortTimeout, faults.OnePair),
    *(neighbours.HardClients, neighbours.HardEngines, neighbours.UnreadLog),
)
SCENARIOS = {n: rig for rig in RIGS for n in vars(rig) if n[0] != "_" and not hasattr(Rig, n)}


async def run(name: str, command: str, slots: asyncio.Semaphore) -> str:
    """Play one scenario; return why it failed, or nothing."""
    async with slots, (rig := SCENARIOS[name]()).http:
        with contextlib.closing(rig), tempfile.TemporaryFile() as log:
            await rig.launch(command, log)
            try:
                async with asyncio.timeout(STARTUP_S + 1) as deadline:
                    await until(rig.warm, STARTUP_S, "not every engine has served a request")
                    await rig.hang_up()
                    rig.legs, rig.calls = [], []
                    deadline.reschedule(asyncio.get_running_loop().time() + DEADLINE_S)
                    await getattr(rig, name)()
                # Owed in every scenario: no orphan leg, and a new room for every attempt.
                await until(rig.open_legs, CLOSE_S, "legs are still open", want=False)
                used = [(leg.engine.role, room[2]) for leg in rig.legs for room in leg.rooms]
                need(len(used) == len(set(used)), "a bootstrap room was used twice")
            except Exception as problem:  # whatever a router provokes fails that scenario alone
                log.seek(0)
                words = f" [router: {log.read()[-300:]!r}]" if rig.router.poll() else ""
                return f"{str(problem) or repr(problem)} [legs: {rig.summary()}]{words}"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(rig.router.pid, signal.SIGKILL)
                rig.router.wait()
                await rig.hang_up()
    return ""


async def score(router: str, command: str, names: list[str], options: argparse.Namespace) -> int:
    slots, passed = asyncio.Semaphore(options.jobs), 0
    for name, task in [(name, asyncio.create_task(run(name, command, slots))) for name in names]:
        reason = " ".join((await task).split())
        passed += not reason
        line = f"FAIL {router} {name}: {reason}" if reason else f"PASS {router} {name}"
        record = {"router": router, "name": name, "passed": not reason, "reason": reason}
        print(json.dumps(record) if options.json else line, flush=True)
    return passed


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    peers.add_router_flag(parser)
    parser.add_argument("--only", default=",".join(SCENARIOS), help="of: " + ", ".join(SCENARIOS))
    parser.add_argument("--flags", default=FLAGS, help="in place of FLAGS: %(default)s")
    parser.add_argument("--jobs", type=int, default=4, help="scenarios at a time")
    parser.add_argument("--json", action="store_true", help="one JSON object per scenario line")
    options = parser.parse_args()
    if unknown := set(names := options.only.split(",")) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    scores = {
        router: await score(router, f"{command} {options.flags}", names, options)
        for router, command in peers.chosen(options).items()
    }
    for router, passed in scores.items():
        print(f"{router:24}{passed}/{len(names)}", file=sys.stderr if options.json else None)
    return int(next(iter(scores.values())) < len(names))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that routers are cleaned up
    raise SystemExit(asyncio.run(main()))
