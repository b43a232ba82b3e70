"""Overlapping faults in a real cluster under mixed traffic, judged from outside."""

import argparse
import contextlib

from benchmarks.promises.running import run_with_cluster
from testing.chaos import run
from testing.chaos.wires import LossyHost
from testing.namespaces import network


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=170)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no-loss", action="store_true", help="leave out silent loss, which needs root and nft"
    )
    options = parser.parse_args()
    with contextlib.nullcontext() if options.no_loss else network() as net:
        host = net and LossyHost(net)
        run_with_cluster(lambda cluster: run(cluster, options.faults, options.seed, host))


if __name__ == "__main__":
    main()
