"""Gaussian algebra on plain arrays: one interface to factorisations, and the kernels behind it."""
