"""Ordinary NumPyro models, and the Gaussian distribution on a graph."""

from .graph_normal import GraphNormal
from .regression import linear_regression

__all__ = ["GraphNormal", "linear_regression"]
