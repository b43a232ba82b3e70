"""Benchmarks. Each compares pdgate with its peers in one run."""
