"""Gaussian algebra on plain arrays."""
