"""The report's plots, each a function that returns a matplotlib figure."""

from .diagnostics.fit_plots import calibration, influence, predictive, reliability, replicates
from .diagnostics.posterior_plots import (
    comparison,
    densities,
    discrepancies,
    estimates,
    ranks,
)
from .graphs.plots import denoising, edges, network, objective, spectrum, weights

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
    "reliability",
    "replicates",
    "spectrum",
    "weights",
]
