"""Notice signals that give a misleading graph."""

from __future__ import annotations

import warnings

import numpy as np

from ppl_models.signals import Nodes, listed

from .summary import Centred

WILD = 30  # times the median node's sd
EVIDENCE = 4.0  # standard deviations of the test for dependence
PERSISTENT = 0.3  # a lag-one correlation at which a sixth of the rows are redundant


def warn_of_odd_nodes(data: Centred, nodes: Nodes) -> None:
    """Name the nodes that repeat one another, and those on another scale than the rest."""
    norms = np.linalg.norm(data.rows, axis=0)
    wild = np.abs(np.log(norms / np.median(norms))) > np.log(WILD)
    if wild.any():
        warnings.warn(
            f"signals: node {listed(nodes, wild)} varies over {WILD} times more or less than the "
            "typical node, so its edges reflect its scale. Convert it to the units of the others.",
            stacklevel=3,
        )
    prints = np.random.default_rng(0).standard_normal((2, len(data.rows))) @ data.rows
    order = np.argsort(prints[0])
    same = (np.abs(np.diff(prints[:, order])) < 1e-11 * norms[order[1:]]).all(axis=0)
    if same.any():
        repeated = np.isin(np.arange(len(nodes)), np.r_[order[1:][same], order[:-1][same]])
        warnings.warn(
            f"signals: nodes {listed(nodes, repeated)} are duplicates, up to an offset, and will "
            "be joined by the heaviest edges. Keep one of each.",
            stacklevel=3,
        )


def warn_of_gappy_nodes(data: Centred, nodes: Nodes) -> None:
    """The smoothness models fill a gap from the neighbours, which then look too close."""
    if (gappy := data.missing.sum(axis=0) > data.count / 2).any():
        warnings.warn(
            f"signals: node {listed(nodes, gappy)} is mostly gaps, so this model will overstate "
            "its edges. Drop it, or use graph_factor_analysis, which integrates gaps out.",
            stacklevel=3,
        )


def lag_one_correlation(deviations: np.ndarray) -> float:
    """The typical node's autocorrelation about the common mode, from rows less the node means."""
    rows = np.nan_to_num(deviations - np.nan_to_num(deviations).mean(axis=1, keepdims=True))
    lagged = np.sum(rows[1:] * rows[:-1], axis=0) / np.maximum(np.sum(rows**2, axis=0), 1e-300)
    return float(np.clip(np.median(lagged), 0, 0.999))


def warn_of_time_order(deviations: np.ndarray) -> None:
    """For a posterior that counts every row as independent."""
    persistence = lag_one_correlation(deviations)
    if persistence > max(PERSISTENT, EVIDENCE / np.sqrt(len(deviations))):
        warnings.warn(
            f"signals: consecutive rows have a correlation of {persistence:.2f}, and the model "
            "takes them as independent, so its probabilities are too sure. Thin the rows, or use "
            "learn_graph(...).with_stability().",
            stacklevel=4,
        )


def looks_like_noise(data: Centred, persistence: float = 0.0) -> bool:
    """Whether the nodes could be independent, apart from a common mode.

    With the row means regressed out of standardised noise, every correlation is −1/(n − 1), and
    the sum of their squared errors is about chi-squared. `persistence`, the lag-one
    autocorrelation, lowers the number of independent rows.
    """
    size = data.rows.shape[1]
    freedom = size * (size - 3) / 2
    if freedom <= 0:
        return False
    rows = _unit_columns(data.rows)
    common = _unit_columns(rows.mean(axis=1, keepdims=True))
    rows = _unit_columns(rows - common * (common.T @ rows))
    gram = rows.T @ rows if size < len(rows) else rows @ rows.T
    count = (data.count - 2) * (1 - persistence**2) / (1 + persistence**2)
    excess = (np.sum(gram**2) - size**2 / (size - 1)) / 2 * count * ((size - 2) / (size - 1)) ** -2
    return bool(np.cbrt(excess / freedom) < 1 + EVIDENCE * np.sqrt(2 / (9 * freedom)))


def _unit_columns(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=0), np.finfo(float).tiny)
