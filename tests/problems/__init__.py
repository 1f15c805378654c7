"""Models with known answers, which the benchmarks borrow."""
