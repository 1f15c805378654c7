"""Ordinary NumPyro models, and the Gaussian distribution on a graph."""

from .graph_factor import graph_factor_analysis
from .graph_normal import GraphNormal
from .regression import linear_regression
from .smoothness import log_degree, smooth_signals

__all__ = [
    "GraphNormal",
    "graph_factor_analysis",
    "linear_regression",
    "log_degree",
    "smooth_signals",
]
