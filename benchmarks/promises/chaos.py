"""One fault after another in a real cluster under traffic, judged from outside."""

import argparse

from benchmarks.promises.running import run_with_cluster
from testing.chaos import run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=108)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run_with_cluster(lambda cluster: run(cluster, options.faults, options.seed))
