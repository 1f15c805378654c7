"""Choose the penalty of a smoothness model: for a mean degree, or from the signals alone."""

from __future__ import annotations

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

PRICE = 0.03  # of one more neighbour a node, in the mean log error of predicting from neighbours
SLACK = 0.08  # of the best graph's gain over the sparsest, which a denser one may give up
MAX_CHOSEN_DEGREE = 10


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
    problem = Alternation(data, pairs, min(int(2 * (degree or DEGREE)) + 12, size - 1))
    if barrier and (lonely := node_sums(size, pairs.source, pairs.target, None) == 0).any():
        raise ValueError(
            f"log_degree gives every node an edge, but node {listed(nodes, lonely)} may have none. "
            "Allow it one, or drop that column."
        )
    if beta is not None:
        penalty = Penalty(float(alpha or (2 * beta if barrier else ALPHA)), float(beta), barrier)
        return problem.solve(penalty), penalty

    def at(slope: float) -> Penalty:
        if not barrier:
            return Penalty(float(alpha or ALPHA), float(alpha or ALPHA) / (4 * slope), False)
        scale = float(alpha or 2 / slope)
        return Penalty(scale, 2 / (scale * slope) / slope, True)

    slope = steepness(_nearest(problem, problem.neighbours), degree or 2, barrier)
    if degree is None:
        slope = _most_predictive(lambda s: problem.first_step(at(s)), slope, data)
        edges: float = len(problem.first_step(at(slope)).weight)
    else:
        edges = degree * size / 2
        slope, _ = _with_edges(lambda s: problem.first_step(at(s)), slope, edges, 0.01)
    # Smoothing and filling gaps draw neighbours together, which thins the graph.
    if not problem.pairs.exhaustive:
        slope, _ = _with_edges(lambda s: problem.solve(at(s), preview=True), slope, edges, 0.03)
    tolerance = 0.04 if problem.pairs.exhaustive else 0.09
    slope, learned = _with_edges(lambda s: problem.solve(at(s)), slope, edges, tolerance)
    return learned, at(slope)


def _nearest(problem: Alternation, count: int) -> np.ndarray:
    """Each node's least distances, in rising order. A short list repeats its last."""
    pairs, distances = problem.pairs, np.tile(problem.distances, 2)
    ends = np.r_[pairs.source, pairs.target]
    rising = np.argsort(distances)
    ranked = distances[rising[np.argsort(ends[rising].astype(np.int32), kind="stable")]]
    lengths = np.bincount(ends)[np.unique(ends), None]
    return ranked[lengths.cumsum(axis=0) - lengths + np.minimum(np.arange(count), lengths - 1)]


def _with_edges(
    solve: Callable[[float], Learned], slope: float, edges: float, tolerance: float
) -> tuple[float, Learned]:
    """The slope that comes closest to a number of edges, which falls about as its square root."""
    dense, sparse, best = 0.0, np.inf, None
    last: tuple[float, float] | None = None
    for attempt in range(20):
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
        slope = np.clip(slope, best[1] / 1e6, best[1] * 1e6)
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
    for trial in 2 * slope * 0.75 ** np.arange(50):
        source, target, weight = solve(trial).edges
        half = csr_array((weight, (source, target)), (size, size))
        adjacency = half + half.T
        isolated = adjacency.sum(axis=1)[:, None] == 0  # these are predicted by their mean
        totals = adjacency @ (seen if data.missing.any() else seen[:, :1])
        scored = seen & (isolated | (totals > 0))  # a gap neither predicts nor is predicted
        errors = scored * (points - adjacency @ points / (totals + (totals == 0)))
        counts = np.maximum(data.count - np.count_nonzero(~scored, axis=1), 1)
        # The floor keeps a duplicate from deciding.
        squares = np.einsum("nt,nt->n", errors, errors) / counts + 1e-4 * data.spread**2
        degree = 2 * len(weight) / size
        scores[trial] = np.log(squares).mean() + PRICE * degree
        if degree >= min(MAX_CHOSEN_DEGREE, size - 1):
            break
    least, sparsest = min(scores.values()), scores[max(scores)]
    enough = least + SLACK * (sparsest - least) + 1e-9
    return float(min(trial for trial, score in scores.items() if score < enough))
