"""Choose the penalty of a smoothness model: for a mean degree, or from the signals alone.

The search is over one number, the `slope` of a `Penalty`: the cost of an edge for each unit of
squared distance. A steeper slope gives fewer edges.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ppl_models.signals import Nodes, listed
from ppl_models.smoothness import ALPHA, DEGREE, steepness

from .alternation import Alternation, Learned, Penalty
from .candidates import Candidates
from .dual import node_sums
from .summary import Centred

# Without `degree` or `beta`, a graph is scored by the mean log error of predicting each node from
# its neighbours. These two were tuned for the accuracy of the edges (benchmarks/graphs.py).
PRICE = 0.03  # added to the score for each unit of mean degree
SLACK = 0.08  # the share of the best graph's gain over the sparsest that a denser one may give up
SPARSEST_DEGREE, MAX_CHOSEN_DEGREE = 2, 10  # from about a tree, to twice the samplers' default
SLOPE_RATIO, MAX_TRIALS = 0.75, 50  # each graph that is scored has about 15% more edges
ERROR_FLOOR = 1e-4  # of a node's variance, so that the zero error of a duplicate does not decide

SPARE_NEIGHBOURS = 12  # candidates of each node beyond twice the degree, to save most later scans
# The share by which a search may miss its number of edges. The dearer a trial is, the looser: one
# graph step, a preview, a whole solve, and one that scans. All are within the 10% that is promised.
STEP_MISS, PREVIEW_MISS, SOLVE_MISS, SCAN_MISS = 0.01, 0.03, 0.04, 0.09
MAX_ATTEMPTS, MAX_LEAP = 20, 1e6  # end a search for a number of edges that no slope gives


def learn_smooth(
    data: Centred,
    nodes: Nodes,
    barrier: bool,
    *,
    alpha: float | None,
    beta: float | None,
    degree: float | None,
    allowed: Any,
    forbidden: Any,
) -> tuple[Learned, Penalty]:
    """The mode of `log_degree` if `barrier` is set, and else of `smooth_signals`."""
    size, pairs = len(nodes), Candidates(nodes, allowed, forbidden)
    neighbours = min(int(2 * (degree or DEGREE)) + SPARE_NEIGHBOURS, size - 1)
    problem = Alternation(data, pairs, neighbours)
    if barrier and (lonely := node_sums(size, pairs.source, pairs.target, None) == 0).any():
        raise ValueError(
            f"log_degree gives every node an edge, but node {listed(nodes, lonely)} may have none. "
            "Allow it one, or drop that column."
        )
    if beta is not None:
        penalty = Penalty(float(alpha or (2 * beta if barrier else ALPHA)), float(beta), barrier)
        return problem.solve(penalty), penalty

    def at(slope: float) -> Penalty:
        """The penalty that has this slope, and the user's α or else the default."""
        if not barrier:
            return Penalty(float(alpha or ALPHA), float(alpha or ALPHA) / (4 * slope), False)
        scale = float(alpha or 2 / slope)
        return Penalty(scale, 2 / (scale * slope) / slope, True)

    slope = steepness(_nearest(problem, problem.neighbours), degree or SPARSEST_DEGREE, barrier)
    if degree is None:
        slope = _most_predictive(lambda s: problem.first_step(at(s)), slope, data)
        edges: float = len(problem.first_step(at(slope)).weight)
    else:
        edges = degree * size / 2
        slope, _ = _with_edges(lambda s: problem.first_step(at(s)), slope, edges, STEP_MISS)
    # Smoothing and filling gaps draw neighbours together, which thins the graph.
    if not problem.pairs.exhaustive:
        slope, _ = _with_edges(
            lambda s: problem.solve(at(s), preview=True), slope, edges, PREVIEW_MISS
        )
    tolerance = SOLVE_MISS if problem.pairs.exhaustive else SCAN_MISS
    slope, learned = _with_edges(lambda s: problem.solve(at(s)), slope, edges, tolerance)
    return learned, at(slope)


def _nearest(problem: Alternation, count: int) -> np.ndarray:
    """Each node's `count` least distances, rising. A node with fewer pairs repeats its last."""
    pairs, distances = problem.pairs, np.tile(problem.distances, 2)
    ends = np.r_[pairs.source, pairs.target]
    rising = np.argsort(distances)
    ranked = distances[rising[np.argsort(ends[rising].astype(np.int32), kind="stable")]]
    lengths = np.bincount(ends)[np.unique(ends), None]
    return ranked[lengths.cumsum(axis=0) - lengths + np.minimum(np.arange(count), lengths - 1)]


def _with_edges(
    solve: Callable[[float], Learned], slope: float, edges: float, tolerance: float
) -> tuple[float, Learned]:
    """The slope whose graph comes closest to a number of edges, and that graph.

    The edges fall about as 1 / √slope, which gives the first guess. Later guesses follow the
    secant, and stay between the steepest slope that was too dense and the flattest too sparse.
    """
    dense, sparse, best = 0.0, np.inf, None  # `best` holds the miss, the slope and the graph
    last: tuple[float, float] | None = None
    for attempt in range(MAX_ATTEMPTS):
        learned = solve(slope)
        ratio = len(learned.weight) / edges
        if best is None or abs(ratio - 1) < best[0]:
            best = abs(ratio - 1), slope, learned
        if best[0] <= max(tolerance, 0.5 / edges):
            break
        dense, sparse = (slope, sparse) if ratio > 1 else (dense, slope)
        power = 2.0 + attempt
        if last is not None and (ratio - last[1]) * (last[0] - slope) > 0:  # the secant, in logs
            power = min(power, np.log(last[0] / slope) / np.log(ratio / last[1]))
        last, slope = (slope, ratio), slope * ratio**power
        slope = np.clip(slope, best[1] / MAX_LEAP, best[1] * MAX_LEAP)
        if not dense < slope < sparse:
            slope = np.sqrt(dense) * np.sqrt(sparse)
        if not 0 < slope < np.inf:
            break
    assert best is not None
    return float(best[1]), best[2]


def _most_predictive(solve: Callable[[float], Learned], slope: float, data: Centred) -> float:
    """The slope of the densest graph whose neighbours predict a node about as well as any do."""
    size, scores = len(data.means), {}
    seen = np.ascontiguousarray(~data.missing.T)
    points = np.ascontiguousarray(data.rows.T) * seen
    for trial in 2 * slope * SLOPE_RATIO ** np.arange(MAX_TRIALS):
        source, target, weight = solve(trial).edges
        half = csr_array((weight, (source, target)), (size, size))
        adjacency = half + half.T
        isolated = adjacency.sum(axis=1)[:, None] == 0  # these are predicted by their mean
        totals = adjacency @ (seen if data.missing.any() else seen[:, :1])
        scored = seen & (isolated | (totals > 0))  # a gap neither predicts nor is predicted
        errors = scored * (points - adjacency @ points / (totals + (totals == 0)))
        counts = np.maximum(data.count - np.count_nonzero(~scored, axis=1), 1)
        squares = np.einsum("nt,nt->n", errors, errors) / counts + ERROR_FLOOR * data.spread**2
        degree = 2 * len(weight) / size
        scores[trial] = np.log(squares).mean() + PRICE * degree
        if degree >= min(MAX_CHOSEN_DEGREE, size - 1):
            break
    least, sparsest = min(scores.values()), scores[max(scores)]
    enough = least + SLACK * (sparsest - least) + 1e-9  # so that a tie counts as enough
    return float(min(trial for trial, score in scores.items() if score < enough))
