"""Break jobs on purpose, on this machine: for `goodput drill`, `goodput demo`, the tests and the benchmarks."""
