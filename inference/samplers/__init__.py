"""Importance sampling, the search for modes, and NUTS."""
