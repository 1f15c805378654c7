"""JAX functions as flat programs, which run in NumPy, on linear forms or on sets of sites."""
