"""The report's plots, each a function that returns a matplotlib figure."""

from .diagnostics.graph_plots import denoising, edges, network, objective, spectrum, weights
from .diagnostics.posterior_plots import (
    calibration,
    comparison,
    densities,
    discrepancies,
    estimates,
    influence,
    predictive,
    ranks,
    replicates,
)

__all__ = [
    "calibration",
    "comparison",
    "denoising",
    "densities",
    "discrepancies",
    "edges",
    "estimates",
    "influence",
    "network",
    "objective",
    "predictive",
    "ranks",
    "replicates",
    "spectrum",
    "weights",
]
