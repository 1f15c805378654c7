"""Seeded random models, and a judge that holds the package to NumPyro's own density of each."""
