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
UNTIED = 2.0  # and by which it may be negative across a cut; a component gives about 5 at 100 rows
APART = 6.0  # over the root of the rows: a log ratio of two eigenvalues that chance seldom gives
DIRECTIONS = 6  # along which a cut is sought
MOST = 0.75  # of the nodes in sizeable dependent groups, which shows that the tests have power
ROUNDING = 1e-12  # an eigenvalue of a correlation matrix that may be zero
SMALLEST = 5  # nodes in a group; fewer have too few correlations to tell the forms apart


def dependent_groups(data: Centred, groups: np.ndarray) -> np.ndarray:
    """Labels that join the nodes which are plainly dependent, within each of `groups`."""
    squares = data.correlations**2 * np.maximum(data.shared - 1, 0) * (groups[:, None] == groups)
    np.fill_diagonal(squares, data.count)
    labels = np.arange(len(groups))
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


def partitions(data: Centred, parts: np.ndarray, dependent: np.ndarray) -> list[np.ndarray]:
    """The likely ways to cut `parts` into connected components, if the nodes share a scale.

    With many rows the `dependent` groups are the answer. With few, they miss weak ties, and the
    components show only in their sums.
    """
    covariance = data.correlations * np.outer(data.sds, data.sds)
    labels, waiting = parts.copy(), list(np.unique(parts))
    while waiting:
        members = np.flatnonzero(labels == waiting[-1])
        side = _cut(covariance[np.ix_(members, members)], dependent[members], data.count)
        if side is None:
            waiting.pop()
        else:
            waiting.append(labels.max() + 1)
            labels[members[side]] = waiting[-1]
    found, sizes = [parts, labels], np.bincount(dependent)[dependent]
    if np.mean(sizes >= SMALLEST) >= MOST:
        return [*found, dependent]
    while (loose := _loose_nodes(covariance, labels, data.count) & (sizes == 1)).any():
        labels = np.where(loose, labels.max() + 1 + np.arange(len(labels)), labels)
    return [*found, labels]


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

    None unless that direction stands out in the largest group and spreads over it, as under L†.
    """
    signs, sizes = np.ones(len(groups)), np.bincount(groups)
    if not SMALLEST <= sizes.max() < data.count:
        return None
    for label in np.flatnonzero(sizes > 1):
        members = np.flatnonzero(groups == label)
        variances, axes = eigh(data.correlations[np.ix_(members, members)], subset_by_index=[0, 1])
        apart = np.exp(APART / np.sqrt(data.count - len(members)))
        stands_out = variances[1] > apart * max(abs(variances[0]), ROUNDING)
        carriers = 1 / np.sum(axes[:, 0] ** 4)  # the number of nodes that the direction lies on
        if label == sizes.argmax() and not (stands_out and carriers > 1 + len(members) / 3):
            return None
        signs[members] = np.where(axes[:, 0] * axes[:, 0].sum() < 0, -1, 1)
    return signs


def _chance(total: np.ndarray, pairs: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The chance of so large a `total` of squared scores between two independent sets of nodes.

    `inner` is the product of the sets' own sums of squared correlations. The total is about a
    multiple of a chi-squared variable, with the mean `pairs` and the variance 2 · `inner`.
    """
    return special.chdtrc(pairs**2 / inner, total * pairs / inner)


def _cut(covariance: np.ndarray, dependent: np.ndarray, count: int) -> np.ndarray | None:
    """The nodes on one side of a cut across which a group's sums are not tied, if it has one."""
    size = len(covariance)
    if size < 2 * SMALLEST or np.bincount(dependent).max() > size - SMALLEST:
        return None
    # After the constant, the direction of least variance is constant on each component. With few
    # rows that direction is spread over several, so each of them gives a first cut.
    centred = covariance - covariance.mean(axis=0) - covariance.mean(axis=1)[:, None]
    centred += covariance.mean() + covariance.trace() / size
    directions = eigh(centred, subset_by_index=[0, DIRECTIONS - 1])[1].T
    _, score, side = min(
        (_best_cut(covariance, x <= np.sort(x)[:, None]) for x in directions), key=lambda x: x[0]
    )
    whole = not np.intersect1d(dependent[side], dependent[~side]).size
    return side if whole and score * np.sqrt(count) > -UNTIED else None


def _best_cut(covariance: np.ndarray, sides: np.ndarray) -> tuple[float, float, np.ndarray]:
    """The best of some cuts, improved by moving one node at a time.

    Returns the product of the variances of the two sides' sums, each for one node, which is least
    where only noise is left in them. Also returns the correlation of those sums, and one side.
    """
    size, best = len(covariance), (np.inf, 0.0, sides[0])
    while len(sides := sides[abs(sides.sum(axis=1) - size / 2) <= size / 2 - SMALLEST]):
        half, sizes = sides @ covariance, sides.sum(axis=1)
        within, across = np.sum(half * sides, axis=1), np.sum(half * ~sides, axis=1)
        both = np.abs(within * (covariance.sum() - within - 2 * across)) + np.finfo(float).tiny
        products = both / (sizes * (size - sizes))
        if products[index := products.argmin()] >= best[0]:
            break
        best = products[index], across[index] / np.sqrt(both[index]), sides[index]
        sides = sides[index] ^ np.eye(size, dtype=bool)
    return best


def _loose_nodes(covariance: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The nodes whose covariance with the rest of their group is nearer zero than a member's.

    In a component the smooth parts cancel, so it is minus the variance of the node's smooth part.
    """
    together = labels[:, None] == labels
    sums, sizes = np.sum(covariance * together, axis=1), together.sum(axis=1)
    variances, noise = covariance.diagonal(), together @ sums / sizes
    return (sizes > 1) & (sums - variances > np.minimum(noise - variances, 0) / 2)
