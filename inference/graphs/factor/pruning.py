"""Weigh the evidence for each edge of `graph_factor_analysis`, and drop those that fall short.

An edge's merit is its evidence as a share of what it needs in order to stay.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from ppl_models.graph_factor import OWN_PRIOR

from ...linalg.dense import inverse_and_root
from ..dual import node_sums
from .curvature import Curvature
from .objective import Pairs, Point

# Where nodes are alone, an edge must be this many standard errors from zero, which chance gives
# once in 1,000 pairs. Past 230 nodes the bar rises, so that few nodes have a false edge.
SIGNIFICANT = 3.3
# In a graph whose significant edges often close triangles, a pair that shares a neighbour is likely
# to be an edge. It then needs only a few standard errors, and a share of the heaviest weight at one
# of its ends.
CLUSTERED, SUGGESTIVE, NOTICEABLE = 0.15, 0.7, 0.2
# Within a group, an edge stays if it has this share of the typical weight, or is this many
# standard errors from zero. These two were tuned for the edges' accuracy (benchmarks/graphs.py).
HEAVY, CLEAR = 0.4, 2.5
DISCOUNT = 0.8  # of a score from the likelihood ratio, which overstates a light edge by a seventh
SHIFT = 1.0  # prior sds by which a node's own precision may make up for dropped edges, unfitted

Merits = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from the weights and their variances


def thinned(point: Point, bar: float = 1.0, fewest: int = 0) -> Point:
    """Without the edges whose merit is under `bar`, as long as more than `fewest` are left.

    They go one at a time, and the others take up their weight as the curvature says. Else several
    edges that can stand in for one another would all look needless, and all go.
    """
    point = positive(point)
    count, values, curvature = len(point.values.weight), point.values.flat(), Curvature(point)
    if count <= fewest:
        return point
    grouped = point.problem.is_grouped  # there, light edges can mimic the noise
    wanted = point.values.filled(True, True, False, grouped, grouped, False, False)
    blocks, covariances = curvature.blocks(wanted & point.is_latent), []
    variances, informations, home = np.zeros((3, len(values)))
    for number, block in enumerate(blocks):
        matrix = curvature.matrix(block)
        covariances.append(inverse_and_root(matrix)[0])
        variances[block], informations[block] = covariances[-1].diagonal(), matrix.diagonal()
        home[block] = number
    merits = (
        _in_groups(point)
        if grouped
        else _among_the_alone(point, variances[:count], informations[:count])
    )
    keep = np.ones(count, bool)
    for _ in range(count - fewest):
        merit = np.where(keep, merits(values[:count], np.where(keep, variances[:count], 1)), np.inf)
        if merit[worst := merit.argmin()] >= bar:
            break
        block, covariance = blocks[int(home[worst])], covariances[int(home[worst])]
        column = covariance[np.argmax(block == worst)] / np.sqrt(variances[worst])
        values[block] -= column * (values[worst] / np.sqrt(variances[worst]))
        covariance -= np.outer(column, column)
        variances[block], keep[worst] = covariance.diagonal(), False
    if keep.all():
        return point
    if not point.problem.with_degrees:  # the precision stays valid if its diagonal gains what goes
        lost = node_sums(point.problem.size, *point.pairs[:2], point.values.weight * ~keep)
        own = point.values.own_precision + np.log1p(lost / point.own) / OWN_PRIOR[1]
        return _restricted(point.with_values(own_precision=own), keep)
    moved, weight, own = point.values.like(values), point.values.weight, point.values.own_precision
    return _restricted(
        point.with_values(
            weight=np.clip(moved.weight, weight / 2, weight + weight[~keep].sum()),
            own_precision=np.clip(moved.own_precision, own - SHIFT, own + SHIFT),
        ),
        keep,
    )


def positive(point: Point) -> Point:
    """Without the pairs whose weight is zero."""
    return _restricted(point, point.values.weight > 0)


def spanning_forest(size: int, pairs: Pairs, lengths: np.ndarray) -> np.ndarray:
    """Which pairs the shortest spanning forest holds."""
    ends = pairs.source.astype(np.int32), pairs.target.astype(np.int32)
    forest = minimum_spanning_tree(sparse.csr_array((lengths, ends), (size, size))).toarray()
    return (forest + forest.T)[ends] > 0


def typical_weight(point: Point) -> float:
    """The median over nodes of the weight-averaged weight, which many tiny edges do not lower."""
    ends, weight = (point.problem.size, *point.pairs[:2]), point.values.weight
    squares, degrees = node_sums(*ends, weight**2), node_sums(*ends, weight)
    return float(np.median(squares[degrees > 0] / degrees[degrees > 0])) if weight.any() else 2.0


def significant(size: int) -> float:
    return max(SIGNIFICANT, np.sqrt(2 * np.log(size)))


def two_step_signs(size: int, pairs: Pairs) -> np.ndarray:
    """For all pairs of nodes, the prevailing sign of the paths of two edges; zero without any."""
    graph = sparse.csr_array((pairs.sign, (pairs.source, pairs.target)), (size, size))
    graph += graph.T
    return np.sign((graph @ graph).toarray())


def _restricted(point: Point, keep: np.ndarray) -> Point:
    if keep.all():
        return point
    values = point.values._replace(weight=point.values.weight[keep])
    return replace(point, pairs=point.pairs.select(keep), values=values)


def _in_groups(point: Point) -> Merits:
    """An edge must be heavy or clear. The heaviest spanning forest keeps each group whole."""
    heavy = HEAVY * typical_weight(point)
    needed = spanning_forest(point.problem.size, point.pairs, 1 / point.values.weight)

    def merits(weight: np.ndarray, variances: np.ndarray) -> np.ndarray:
        return np.where(needed, np.inf, weight / np.minimum(heavy, CLEAR * np.sqrt(variances)))

    return merits


def _among_the_alone(point: Point, variances: np.ndarray, informations: np.ndarray) -> Merits:
    """An edge must be significant, or else close a triangle.

    `variances` are the weights', and `informations` their precisions if all else were known.
    """
    size, pairs, fitted = point.problem.size, point.pairs, point.values.weight
    # A heavy edge can have a large standard error, and yet be sure. The likelihood ratio of
    # dropping it shows that, so it counts as the weight that would give the same ratio.
    left = np.maximum(1 - fitted * pairs.along(point.smooth), np.finfo(float).eps)
    change = fitted / left * pairs.along(point.response)
    ratio = point.problem.count * np.maximum(np.log1p(change) - change / (1 + change), 0)
    boost = np.maximum(
        point.problem.with_degrees * DISCOUNT * np.sqrt(ratio / informations) / fitted, 1
    )
    bar, ends, heaviest = significant(size), np.array(pairs[:2]), np.zeros(size)
    np.maximum.at(heaviest, ends.ravel(), np.tile(fitted, 2))
    noticeable = NOTICEABLE * heaviest[ends].min(axis=0)
    firm = boost * fitted > bar * np.sqrt(variances)
    near = two_step_signs(size, pairs.select(firm))[*ends] == pairs.sign
    near &= np.sum(near & firm) > CLUSTERED * firm.sum()

    def merits(weight: np.ndarray, variances: np.ndarray) -> np.ndarray:
        scores = boost * weight / np.sqrt(variances)
        return np.maximum(scores / bar, near * np.minimum(scores / SUGGESTIVE, weight / noticeable))

    return merits
