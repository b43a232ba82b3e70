"""Install the peers, run every rig and print its table. A rig run alone has more options."""

import argparse
import subprocess
import sys


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routers", description=__doc__)
    parser.add_argument("trace", nargs="?", help="Mooncake's conversation trace, for the replay")
    trace = parser.parse_args().trace
    rigs = [["overhead"], ["processes"], ["translation"], ["scale"], ["waiting"]]
    rigs += [["replay", trace], ["drill"]]
    failed = False
    for rig, *arguments in rigs:
        print(f"\n== {rig}", flush=True)
        if None in arguments:
            print("left out, since no trace was given")
            continue
        command = [sys.executable, "-m", f"benchmarks.routers.{rig}", *arguments]
        failed |= subprocess.run(command).returncode != 0
    return int(failed)


sys.exit(main())
