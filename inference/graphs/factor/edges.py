"""Add and drop the edges of `graph_factor_analysis`, between fits of their weights."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from ppl_models.graph_factor import typical_unit

from ...linalg.dense import inverse_and_root
from ..dual import node_sums
from .curvature import Curvature
from .descent import descend
from .objective import Pairs, Point

# Where nodes are alone, an edge must be this many standard errors from zero, which chance gives
# once in 1,000 pairs. Past 230 nodes the bar rises, so that few nodes have a false edge.
SIGNIFICANT = 3.3
# A pair that shares a neighbour is likelier to be an edge, so it needs only this many, and this
# share of the heaviest weight at one of its ends.
SUGGESTIVE, NOTICEABLE = 0.7, 0.1
# Within a group, an edge stays if it has this share of the typical weight, or is this many
# standard errors from zero. These four were tuned for the edges' accuracy (benchmarks/graphs.py).
HEAVY, CLEAR = 0.4, 2.5
RIDGE, RIDGE_ALONE = 0.25, 1.0  # the precision of a weight's prior, times the typical one squared
DISCOUNT = 0.8  # of a score from the likelihood ratio, which overstates a light edge by a seventh
NEW = 3  # edges that each node may propose at a time
PROMISING = 0.7  # the share of its bar that a proposal must reach, as its score is only a guess
ROUGH, ROUGH_STEPS = 0.02, 8  # the log density a node that is left to gain while edges are chosen
GROWING, REFINING = 5, 4  # rounds, in groups and among nodes that are alone
SETTLED = 0.03  # the share of new edges at which a round is the last
MOST_ROUNDS = 30  # of adding edges until there are as many as `degree` asks for


@dataclass(frozen=True)
class EdgeSearch:
    """The user's constraints on the edges, and the moves that respect them."""

    permitted: np.ndarray  # a symmetric mask of the pairs
    scale: float | None

    def fill_groups(self, point: Point) -> Point:
        """Fit every pair within a group, and then drop the edges that are light and unclear."""
        for _ in range(GROWING):
            point = refitted(self._proposed(point, 0))
        # The bar rises in steps, so that the weight of the first to go can move to the doubtful.
        for bar in 0.5, 1.0, 1.0:
            point = _pruned(point, bar)
        return point

    def refine(self, point: Point) -> Point:
        """Among nodes that are alone, add the promising pairs and drop the unclear, in turn."""
        for _ in range(REFINING):
            before = _keys(point)
            point = pruned(refitted(self._proposed(point, PROMISING)))
            if len(np.setdiff1d(_keys(point), before)) <= SETTLED * len(before):
                break
        return point

    def with_edges(self, point: Point, wanted: int) -> Point:
        """The graph of the `wanted` best edges, or as near to that many as the weights allow."""
        stiffness = 1.0
        for _ in range(MOST_ROUNDS):
            before = len(point.values.weight)
            if before >= min(1.2 * wanted + 2, self.permitted.sum() / 2):
                break
            point = _positive(refitted(self._proposed(point, 0, stiffness)))
            if len(point.values.weight) <= 1.05 * before:
                stiffness *= 4  # which spreads the weight over more edges
        for spare in 1.1, 1.0:
            merits = np.sort(merit := _merits(point))[::-1]
            keep = merit >= merits[: max(round(spare * wanted), 1)].min(initial=np.inf)
            point = _positive(refitted(_restricted(point, keep)))
        return point

    def _proposed(self, point: Point, bar: float, stiffness: float = 1.0) -> Point:
        """The point with each node's best new pairs at weight zero, under a prior that fits it."""
        point, problem = _positive(point), point.problem
        merits, signs = _proposals(point)
        merits *= self.permitted
        source, target, _ = point.pairs
        merits[source, target] = merits[target, source] = 0
        best = merits >= np.sort(merits, axis=1)[:, -min(NEW, problem.size), None]
        source, target = np.nonzero(np.triu((best | best.T) & (merits > bar), 1))
        new = source, target, signs[source, target]
        pairs = Pairs(*map(np.append, point.pairs, new, strict=True))
        if self.scale is not None:
            ridge = (self.scale / typical_unit(problem.units)) ** 4
        else:
            ridge = (RIDGE if problem.is_grouped else RIDGE_ALONE) / _typical_weight(point) ** 2
            ridge *= stiffness
        values = point.values._replace(weight=np.append(point.values.weight, np.zeros(len(source))))
        return Point(problem, pairs, values, ridge)


def refitted(point: Point) -> Point:
    """About the mode on the point's edges."""
    return descend(point, ROUGH * point.problem.size, ROUGH_STEPS).point


def pruned(point: Point) -> Point:
    """Without the edges that fall short. The worst go first, as they may hide a true edge."""
    return _pruned(_pruned(point, 0.6), 1.0)


def spanning_forest(size: int, pairs: Pairs, lengths: np.ndarray) -> np.ndarray:
    """Which pairs the shortest spanning forest holds."""
    ends = pairs.source.astype(np.int32), pairs.target.astype(np.int32)
    forest = minimum_spanning_tree(sparse.csr_array((lengths, ends), (size, size))).toarray()
    return (forest + forest.T)[ends] > 0


def _pruned(point: Point, bar: float) -> Point:
    point = _positive(point)
    keep = _merits(point) > bar
    return point if keep.all() else _positive(refitted(_restricted(point, keep)))


def _positive(point: Point) -> Point:
    return _restricted(point, point.values.weight > 0)


def _restricted(point: Point, keep: np.ndarray) -> Point:
    if keep.all():
        return point
    values = point.values._replace(weight=point.values.weight[keep])
    return replace(point, pairs=point.pairs.select(keep), values=values)


def _keys(point: Point) -> np.ndarray:
    return point.pairs.source * point.problem.size + point.pairs.target


def _typical_weight(point: Point) -> float:
    """The median over nodes of the weight-averaged weight, which many tiny edges do not lower."""
    ends, weight = (point.problem.size, *point.pairs[:2]), point.values.weight
    squares, degrees = node_sums(*ends, weight**2), node_sums(*ends, weight)
    return float(np.median(squares[degrees > 0] / degrees[degrees > 0])) if weight.any() else 2.0


def _significant(size: int) -> float:
    return max(SIGNIFICANT, np.sqrt(2 * np.log(size)))


def _share_a_neighbour(size: int, pairs: Pairs) -> np.ndarray:
    """A mask of the pairs of nodes that two of the positive `pairs` join."""
    source, target, sign = pairs.select(pairs.sign > 0)
    graph = sparse.csr_array((sign, (source, target)), (size, size))
    graph += graph.T
    return (graph @ graph).toarray() > 0


def _proposals(point: Point) -> tuple[np.ndarray, np.ndarray]:
    """For every pair, the score test of a new edge as a share of its bar, and the edge's sign."""
    problem, pull, response = point.problem, point.pull, point.response
    if problem.is_grouped:
        pull, response = (x.diagonal() + x.diagonal()[:, None] - 2 * x for x in (pull, response))
        within = (problem.groups[:, None] == problem.groups) & (response > 0)
        scores = np.divide(pull, response, where=within, out=np.zeros(pull.shape))
        return scores, np.ones(pull.shape)
    # The nodes' own precisions take up the diagonal of an edge, so only the rest is evidence.
    information = np.outer(response.diagonal(), response.diagonal()) + response**2
    scores = -pull * np.sqrt(problem.count / information)
    near = _share_a_neighbour(problem.size, point.pairs) & (scores > 0)
    bars = np.where(near, SUGGESTIVE, _significant(problem.size))
    return np.abs(scores) / bars, np.where(scores < 0, -1.0, 1.0)


def _merits(point: Point) -> np.ndarray:
    """The evidence for each edge, as a share of what it needs in order to stay."""
    problem, pairs, weight = point.problem, point.pairs, point.values.weight
    if problem.is_grouped:
        # The errors allow for the noise, which light edges can mimic.
        variances = _variances(point, with_noise=True)[0]
        merits = np.maximum(weight / _typical_weight(point) / HEAVY, weight / variances**0.5 / CLEAR)
        merits[spanning_forest(problem.size, pairs, 1 / merits)] = np.inf  # keeps groups whole
        return merits
    # A heavy edge can have a large standard error, and yet be sure. The likelihood ratio of
    # dropping it shows that, once it is discounted by what other edges could make up for.
    variances, informations = _variances(point, with_noise=False)
    left = np.maximum(1 - weight * pairs.along(point.smooth), np.finfo(float).eps)
    change = weight / left * pairs.along(point.response)
    ratio = problem.count * np.maximum(np.log1p(change) - change / (1 + change), 0)
    scores = np.maximum(weight, DISCOUNT * np.sqrt(ratio / informations)) / np.sqrt(variances)
    merits = scores / _significant(problem.size)
    near = _share_a_neighbour(problem.size, pairs.select(merits > 1))[pairs[:2]] & (pairs.sign > 0)
    heaviest = np.zeros(problem.size)
    np.maximum.at(heaviest, np.concatenate(pairs[:2]), np.tile(weight, 2))
    share = weight / np.minimum(heaviest[pairs.source], heaviest[pairs.target])
    return np.maximum(merits, near * np.minimum(scores / SUGGESTIVE, share / NOTICEABLE))


def _variances(point: Point, with_noise: bool) -> np.ndarray:
    """Each weight's posterior variance, and its information if all else were known."""
    curvature, found = Curvature(point), np.zeros((2, len(point.is_latent)))
    wanted = point.values.filled(True, True, False, with_noise, with_noise, False, False)
    for block in curvature.blocks(wanted & point.is_latent):
        matrix = curvature.matrix(block)
        found[:, block] = inverse_and_root(matrix)[0].diagonal(), matrix.diagonal()
    return found[:, : len(point.values.weight)]
