"""Add and drop the edges of `graph_factor_analysis`, between fits of their weights."""

from dataclasses import dataclass

import numpy as np

from ppl_models.graph_factor import TAILS, typical_unit

from .descent import descend
from .objective import Pairs, Point
from .pruning import SUGGESTIVE, positive, significant, thinned, two_step_signs, typical_weight

RIDGE, RIDGE_ALONE = 0.25, 2.0  # the precision of a weight's prior, times the typical one squared
NEW = 3  # edges that each node may propose at a time
PROMISING = 0.7  # the share of its bar that a proposal must reach, as its score is only a guess
ROUGH = 0.02  # the log density a node that may be left to gain while edges are chosen
# Steps of such a fit. Those of a large graph are dear, and its next fit goes on from this one.
STEPS, STEPS_IF_LARGE = 60, 8
# Nodes up to which edges and factors pass for one another so well that fits must be close to tell
# them apart, and are begun from both. In a larger graph each factor shows by itself.
SMALL_GRAPH = 100
GROWING = 5  # rounds of adding edges in groups, where none is dropped in between
FEWEST_ROUNDS, GROWTH = 3, 1.05  # among nodes that are alone; more follow while the edges grow so
STIFFEST = 4**5  # times the ridge and the prior's degrees of freedom, to reach a `degree`
MOST_ROUNDS = 30  # which a dense graph or a high `degree` may take


@dataclass(frozen=True)
class EdgeSearch:
    """The user's constraints on the edges, and the moves that respect them."""

    permitted: np.ndarray  # a symmetric mask of the pairs
    scale: float | None
    contrary: bool = True  # whether a new edge's sign may be opposite to its pair's correlation

    def fill_groups(self, point: Point) -> Point:
        """Fit every pair within a group, and then drop the edges that are light and unclear."""
        for _ in range(GROWING):
            point = refitted(self._proposed(point, 0))
        return pruned(pruned(point))

    def refine(self, point: Point, most: int = MOST_ROUNDS) -> Point:
        """Among nodes that are alone, add the promising pairs and drop the unclear, in turn."""
        for rounds in range(1, most + 1):
            before = _keys(point)
            point = pruned(refitted(self._proposed(point, PROMISING)))
            growing = rounds < FEWEST_ROUNDS or len(point.values.weight) > GROWTH * len(before)
            if not growing or np.isin(_keys(point), before).all():
                break
        return point

    def with_edges(self, point: Point, wanted: int) -> Point:
        """The graph of the `wanted` best edges, or as near to that many as the weights allow."""
        stiffness = 1.0
        for _ in range(MOST_ROUNDS):
            before = len(point.values.weight)
            if before >= min(1.2 * wanted + 2, self.permitted.sum() / 2):
                break
            trial = positive(refitted(self._proposed(point, 0, stiffness)))
            point = trial if len(trial.values.weight) >= before else point
            if len(point.values.weight) <= GROWTH * before:
                if stiffness >= STIFFEST:
                    break
                stiffness *= 4  # which spreads the weight over more edges
        for spare in 1.1, 1.0:
            point = positive(refitted(thinned(point, np.inf, max(round(spare * wanted), 1))))
        return point

    def _proposed(self, point: Point, bar: float, stiffness: float = 1.0) -> Point:
        """The point with each node's best new pairs at weight zero, under a prior that fits it."""
        point, problem = positive(point), point.problem
        merits, signs = _proposals(point)
        merits *= self.permitted & (self.contrary | (signs * problem.data.correlations > 0))
        source, target, _ = point.pairs
        merits[source, target] = merits[target, source] = 0
        best = merits >= np.sort(merits, axis=1)[:, -min(NEW, problem.size), None]
        source, target = np.nonzero(np.triu((best | best.T) & (merits > bar), 1))
        new = source, target, signs[source, target]
        pairs = Pairs(*map(np.append, point.pairs, new, strict=True))
        if self.scale is not None:
            ridge = (self.scale / typical_unit(problem.units)) ** 4
        else:
            ridge = (RIDGE if problem.is_grouped else RIDGE_ALONE) / typical_weight(point) ** 2
            ridge *= stiffness
        values = point.values._replace(weight=np.append(point.values.weight, np.zeros(len(source))))
        return Point(problem, pairs, values, ridge, TAILS * stiffness)


def refitted(point: Point) -> Point:
    """About the mode on the point's edges."""
    size = point.problem.size
    return descend(point, ROUGH * size, STEPS if size <= SMALL_GRAPH else STEPS_IF_LARGE).point


def pruned(point: Point, bar: float = 1.0) -> Point:
    """The point without the edges that fall short, and fitted again."""
    thin = thinned(point, bar)
    return thin if thin is point else positive(refitted(thin))


def _keys(point: Point) -> np.ndarray:
    return point.pairs.source * point.problem.size + point.pairs.target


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
    signs = np.where(scores < 0, -1.0, 1.0)
    near = two_step_signs(problem.size, point.pairs) == signs
    bars = np.where(near, SUGGESTIVE, significant(problem.size))
    return np.abs(scores) / bars, signs
