"""A package, so that its name is not taken by benchmarks/diagnostics.py."""
