"""What tests and benchmarks share: real clusters, tiny models, faults and the simulation."""
