"""The report's plots, each a function that returns a matplotlib figure."""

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
    "replicates",
    "spectrum",
    "weights",
]
