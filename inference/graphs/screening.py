"""Notice signals that give a misleading graph."""

import numpy as np

from ppl_models.signals import Nodes, listed

from ..errors import warn
from .summary import Centred

ODD_SCALE = 30  # times the median node's sd, which suggests another unit and not a livelier node
DUPLICATE = 1e-11  # the relative difference between two nodes that is only rounding
EVIDENCE = 4.0  # standard deviations in a test, which chance exceeds once in 30,000 times
MAX_PAIRED = 2000  # nodes, up to which the matrix of all correlations is cheap
PERSISTENT = 0.3  # a lag-one correlation at which a sixth of the rows are redundant
MAX_PERSISTENCE = 0.999  # since callers divide by one minus it


def warn_of_odd_scales(data: Centred, nodes: Nodes) -> None:
    """Name the nodes on another scale than the rest, for a fit that left them as they were."""
    norms = np.linalg.norm(data.rows, axis=0)
    odd = np.abs(np.log(norms / np.median(norms))) > np.log(ODD_SCALE)
    if odd.any():
        warn(
            f"signals: node {listed(nodes, odd)} varies over {ODD_SCALE} times more or less than "
            "the typical node, so its edges reflect its scale. Convert it to the units of the "
            "others, or pass standardize=True."
        )


def warn_of_duplicates(data: Centred, nodes: Nodes) -> None:
    """Name the nodes that repeat one another."""
    # Duplicates have the same random projections, so sorting by one makes them adjacent.
    projections = np.random.default_rng(0).standard_normal((2, len(data.rows))) @ data.rows
    projections *= np.sign(projections[0])
    norms, order = np.linalg.norm(data.rows, axis=0), np.argsort(projections[0])
    same = (np.abs(np.diff(projections[:, order])) < DUPLICATE * norms[order[1:]]).all(axis=0)
    if same.any():
        repeated = np.isin(np.arange(len(nodes)), np.r_[order[1:][same], order[:-1][same]])
        warn(
            f"signals: nodes {listed(nodes, repeated)} are duplicates, up to an offset or a sign, "
            "and so will share their edges. Keep one of each."
        )


def warn_of_gappy_nodes(data: Centred, nodes: Nodes) -> None:
    """Name the nodes that are mostly gaps. Filled from its neighbours, one looks too like them."""
    if (gappy := data.missing.sum(axis=0) > data.count / 2).any():
        warn(
            f"signals: node {listed(nodes, gappy)} is mostly gaps, so this model will overstate "
            "its edges. Drop it, or use graph_factor_analysis, which integrates gaps out."
        )


def lag_one_correlation(deviations: np.ndarray) -> float:
    """The median node's correlation between consecutive rows, once each row's mean is taken out.

    `deviations` are the readings less the node means, in their order in time.
    """
    rows = np.nan_to_num(deviations - np.nan_to_num(deviations).mean(axis=1, keepdims=True))
    squares = np.maximum(np.sum(rows**2, axis=0), np.finfo(float).tiny)
    lagged = np.sum(rows[1:] * rows[:-1], axis=0) / squares
    return float(np.clip(np.median(lagged), 0, MAX_PERSISTENCE))


def warn_of_time_order(deviations: np.ndarray) -> None:
    """Warn if consecutive rows are correlated, for a posterior that takes them as independent."""
    persistence = lag_one_correlation(deviations)
    if persistence > max(PERSISTENT, EVIDENCE / np.sqrt(len(deviations))):
        warn(
            f"signals: consecutive rows have a correlation of {persistence:.2f}, and the model "
            "takes them as independent, so its probabilities are too sure. Thin the rows, or use "
            "learn_graph(...).with_stability()."
        )


def looks_independent(data: Centred, persistence: float = 0.0) -> bool:
    """Whether the nodes could be independent, apart from a common mode that moves them all.

    With the row means regressed out of standardised noise, every correlation is −1/(n − 1), and
    the sum of their squared errors is about chi-squared. A few dependent pairs are lost in that
    sum, so the largest is tested too. `persistence`, the lag-one autocorrelation, lowers the number
    of independent rows.
    """
    size = data.rows.shape[1]
    freedom = size * (size - 3) / 2
    if freedom <= 0:
        return False
    rows = _unit_columns(data.rows)
    common = _unit_columns(rows.mean(axis=1, keepdims=True))
    rows = _unit_columns(rows - common * (common.T @ rows))
    gram = rows.T @ rows if (by_pair := size <= max(len(rows), MAX_PAIRED)) else rows @ rows.T
    count = (data.count - 2) * (1 - persistence**2) / (1 + persistence**2)
    if by_pair:
        largest = np.abs(np.triu(gram + 1 / (size - 1), 1)).max() * (size - 1) / (size - 2)
        if count * largest**2 > EVIDENCE**2 + 2 * np.log(freedom):
            return False
    excess = (np.sum(gram**2) - size**2 / (size - 1)) / 2 * count * ((size - 2) / (size - 1)) ** -2
    # The cube root of a chi-squared variable is nearly normal (Wilson and Hilferty).
    return bool(np.cbrt(excess / freedom) < 1 + EVIDENCE * np.sqrt(2 / (9 * freedom)))


def _unit_columns(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=0), np.finfo(float).tiny)
