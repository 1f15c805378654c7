"""Tests of which nodes are independent of which, from their correlations.

Under Dong et al.'s model, the smooth part sums to zero on each connected component, so that the
parts of a component are negatively correlated. That makes the components a choice to get right
before any weight is fitted: two that are taken for one get heavy edges between them.
"""

import numpy as np
from scipy import special
from scipy.linalg import eigh
from scipy.sparse.csgraph import connected_components

from ..summary import Centred

LEVEL = 0.01  # the chance that a test finds a dependence where there is none
CLEAR = 3.0  # standard errors by which a sum of correlations is plainly negative
MARGIN = 2.0  # standard errors by which it must fall short of what a connected group would give
# Standard errors by which a typical member of a group is tied to the rest, from which on a node
# that shows no tie is taken to have none.
POWERFUL = 8.0
APART = 6.0  # over the root of the rows: a log ratio of two eigenvalues that chance seldom gives
ROUNDING = 1e-12  # an eigenvalue of a correlation matrix that may be zero
SMALLEST = 5  # nodes in a group; fewer have too few correlations to tell the forms apart


def dependent_groups(data: Centred, groups: np.ndarray) -> np.ndarray:
    """Labels that join the nodes which are plainly dependent, within each of `groups`."""
    squares, labels = _squared_scores(data) * (groups[:, None] == groups), np.arange(len(groups))
    while (count := labels.max() + 1) > 1:
        order, sizes = np.argsort(labels), np.bincount(labels)
        starts = sizes.cumsum() - sizes
        sums = np.add.reduceat(np.add.reduceat(squares[order], starts)[:, order], starts, axis=1)
        inner = sums.diagonal() / data.count
        chances = _chance(sums, np.outer(sizes, sizes), np.outer(inner, inner))
        found, merged = connected_components(chances < LEVEL / special.comb(count, 2), False)
        if found == count:
            break
        labels = merged[labels]
    return labels


def split_groups(data: Centred, groups: np.ndarray) -> np.ndarray:
    """Labels that cut each of `groups` wherever it is plainly not one connected component.

    This finds the components where the rows are too few to show each node's dependence. It takes
    the nodes to share a scale.
    """
    squares, covariance = _squared_scores(data), data.correlations * np.outer(data.sds, data.sds)
    labels, waiting = groups.copy(), list(np.unique(groups))
    while waiting:
        members = np.flatnonzero(labels == waiting[-1])
        within = np.ix_(members, members)
        side = _cut(covariance[within], squares[within], data.count) if len(members) > 1 else None
        if side is None:
            waiting.pop()
        else:
            waiting.append(labels.max() + 1)
            labels[members[side]] = waiting[-1]
    return labels


def sums_to_zero(data: Centred, units: np.ndarray, groups: np.ndarray) -> bool:
    """Whether the groups' sums vary plainly less than they would if the nodes were independent."""
    sds = data.sds / units
    within = (groups[:, None] == groups) & (np.bincount(groups)[groups] >= SMALLEST)
    within &= ~np.eye(len(groups), dtype=bool)
    products = np.outer(sds, sds) * within
    error = np.sqrt(2 * np.sum(products**2) / data.count)
    return bool(np.sum(products * data.correlations) < -CLEAR * error)


def upright_signs(data: Centred, groups: np.ndarray) -> np.ndarray | None:
    """The sign of each node in the direction in which its group varies least.

    None unless that direction stands out in the largest group, as the constant does under L†.
    """
    signs, sizes = np.ones(len(groups)), np.bincount(groups)
    if not SMALLEST <= sizes.max() < data.count:
        return None
    for label in np.flatnonzero(sizes > 1):
        members = np.flatnonzero(groups == label)
        variances, axes = eigh(data.correlations[np.ix_(members, members)], subset_by_index=[0, 1])
        apart = np.exp(APART / np.sqrt(data.count - len(members)))
        if label == sizes.argmax() and variances[1] < apart * max(variances[0], ROUNDING):
            return None
        signs[members] = np.where(axes[:, 0] * axes[:, 0].sum() < 0, -1, 1)
    return signs


def _squared_scores(data: Centred) -> np.ndarray:
    """Each correlation over its standard error under independence, squared."""
    scores = data.correlations**2 * np.maximum(data.shared - 1, 0)
    np.fill_diagonal(scores, data.count)
    return scores


def _chance(total: np.ndarray, pairs: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The chance of so large a `total` of squared scores between two independent sets of nodes.

    `inner` is the product of the sets' own sums of squared correlations. The total is about a
    multiple of a chi-squared variable, with the mean `pairs` and the variance 2 · `inner`.
    """
    return special.chdtrc(pairs**2 / inner, total * pairs / inner)


def _cut(covariance: np.ndarray, squares: np.ndarray, count: int) -> np.ndarray | None:
    """The nodes on one side of the plainest cut through a group, if it has any."""
    size = len(covariance)
    # After the constant, the direction of least variance is constant on each component.
    centring = np.eye(size) - 1 / size
    least = np.linalg.eigh(centring @ covariance @ centring + covariance.trace() / size)[1][:, 0]
    sides = np.vstack([np.eye(size), least <= np.sort(least)[1:-2, None]])
    sizes, others = sides.sum(axis=1), 1 - sides

    def parts(matrix: np.ndarray) -> np.ndarray:
        """The sum of a matrix within each side, across to the rest, and within the rest."""
        half = sides @ matrix
        within, across = np.sum(half * sides, axis=1), np.sum(half * others, axis=1)
        return np.array([within, across, matrix.sum() - within - 2 * across])

    variance, across, rest = parts(covariance)
    error = np.sqrt(np.abs(variance * rest) / count) + np.finfo(float).tiny
    # In one component, the sides' smooth parts cancel, and only the noise is left in the sum.
    noise = covariance.sum() / size
    tie = np.minimum(variance - noise * sizes, rest - noise * (size - sizes)) / error
    shortfall = tie + across / error
    own, total, own_rest = parts(squares)
    chance = _chance(total, sizes * (size - sizes), own * own_rest / count**2)
    plain = (shortfall > MARGIN) | (np.median(tie[:size]) > POWERFUL)
    fit = (chance > LEVEL) & (across > -CLEAR * error) & plain
    return sides[np.argmax(np.where(fit, shortfall, -np.inf))] > 0 if fit.any() else None
