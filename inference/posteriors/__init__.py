"""Closed-form and sampled solutions, with their predictions, LOO values and streams."""
