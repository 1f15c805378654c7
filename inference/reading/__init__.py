"""From a NumPyro model to Gaussian rows: the trace, the affinity proof and the design."""
