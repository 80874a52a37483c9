"""The benchmark: a harness, the peers, and one module for each family of workloads."""
