"""Alternate between the graph and the signals, for both smoothness models.

The graph step finds the best weights for fixed signals (dual.py), and the signal step finds the
best signals for fixed weights. Here the signals are transposed into `points`, of shape
(nodes, rows), so that the squared distance between two points is the cost of joining two nodes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_models.graph import laplacian_of
from ppl_models.signals import deviations_from
from ppl_models.smoothness import GAP_PULL

from .candidates import Candidates
from .dual import DIRECT, conjugate_gradients, direct_solve, graph_step, node_sums
from .summary import Centred

ROUNDS = 2000  # after which the fit is reported as not converged
PREVIEW_ROUNDS = 4  # enough to tell the number of edges, which settles long before their weights
TOLERANCE = 1e-6  # on the error of a weight, against the largest weight
STANDSTILL = 1e-10  # a relative move that is rounding, from which no rate can be estimated
SIGNAL_TOLERANCE = 1e-18  # on a row's squared residual: nine digits, beyond what the weights need
GROWTH = 8  # times its present candidates, that a node may add in one scan

Edges = tuple[np.ndarray, np.ndarray, np.ndarray]  # source < target, and weight


@dataclass(frozen=True)
class Penalty:
    """The settings of `log_degree` if `barrier` is set, and else of `smooth_signals`."""

    alpha: float
    beta: float
    barrier: bool

    @property
    def gain(self) -> float:
        """The factor that turns the weights of `graph_step` into the model's."""
        return np.sqrt(self.alpha / (2 * self.beta)) if self.barrier else 1.0

    @property
    def slope(self) -> float:
        """The cost of an edge for each unit of squared distance."""
        return 1 / (self.beta * self.gain) if self.barrier else self.alpha / (4 * self.beta)

    def objective(self, roughness: float, weights: np.ndarray, degrees: np.ndarray) -> float:
        """The published objective. `roughness` is tr(YLYᵀ) + Σ pull · (Y − X)²."""
        if self.barrier:
            return (
                2 * roughness + self.beta * weights @ weights - self.alpha * np.log(degrees).sum()
            )
        return self.alpha * roughness + self.beta * (degrees @ degrees + 2 * weights @ weights)

    def pull(self, missing: np.ndarray) -> np.ndarray:
        """How hard each entry is tied to its reading, in units of edge weight.

        Zero marks an entry that does not move at all, as `log_degree` leaves its readings alone.
        """
        return np.where(missing, GAP_PULL, 0.0 if self.barrier else 1 / self.alpha)


@dataclass(frozen=True)
class Learned:
    """Edges with positive weights, and how the search for them went."""

    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    objective: np.ndarray
    converged: bool

    @property
    def edges(self) -> Edges:
        return self.source, self.target, self.weight


class Alternation:
    """Signals and candidate pairs, which can be solved under one penalty after another.

    Attributes:
        neighbours: how many nearest neighbours of each node are candidates from the start.
        missing: where `points` has gaps. Without any it is one column, which broadcasts.
        distances: the squared distance of each candidate pair, in the raw signals.
    """

    def __init__(self, data: Centred, pairs: Candidates, neighbours: int) -> None:
        self.pairs, self.neighbours = pairs, neighbours
        # A constant added to a row changes nothing, and a large one would cost digits.
        middle = pairs.size // 2
        self.points = (data.rows - np.partition(data.rows, middle)[:, middle, None]).T
        if pairs.size > DIRECT or data.missing.any():  # sparse products want a node's row whole
            self.points = np.ascontiguousarray(self.points)
        self.missing = data.missing.T.copy() if data.missing.any() else data.missing[:1].T
        pairs.add_nearest(self.points, neighbours)
        self.count = data.count
        self.distances = self._raw_distances()

    def first_step(self, penalty: Penalty) -> Learned:
        """The best graph for the raw signals among the candidates."""
        weights, _, solved = self._graph_step(self.distances, penalty, None)
        active = weights > 0
        edges = self.pairs.source[active], self.pairs.target[active], weights[active]
        return Learned(*edges, np.zeros(0), solved)

    def solve(self, penalty: Penalty, preview: bool = False) -> Learned:
        """Alternate from the raw signals. The last graph is optimal over all pairs.

        A preview takes a few rounds on the present candidates, to see how dense the graph gets.
        """
        pairs, points = self.pairs, self.points
        weights, dual, solved = self._graph_step(self.distances, penalty, None)
        while not preview and self._widen(points, self.distances, penalty, dual):
            weights, dual, solved = self._graph_step(self.distances, penalty, dual)
        history, pull, settled, moved = [], penalty.pull(self.missing), False, 0.0
        fixed = penalty.barrier and not self.missing.any()  # then the signals cannot move
        for _ in range(PREVIEW_ROUNDS if preview else ROUNDS):
            active = (weights > 0).nonzero()[0]
            edges = pairs.source[active], pairs.target[active], weights[active]
            points = points if fixed else signal_step(edges, self.points, pull, points)
            distances = self.distances if fixed else pairs.distances(points)
            shift = points - self.points
            roughness = (edges[2] * distances[active]).sum() + np.einsum(
                "nt,nt,nt->", pull, shift, shift
            )
            history.append(penalty.objective(roughness, edges[2], node_sums(pairs.size, *edges)))
            if settled or fixed:
                break
            previous, moved_before = weights, moved
            weights, dual, solved = self._graph_step(distances, penalty, dual)
            moved = np.abs(weights - previous).max() / weights.max()
            # Moves shrink geometrically, so the last two say how far there is to go.
            if moved**2 <= TOLERANCE * (moved_before - moved) or moved < STANDSTILL:
                settled = preview or not self._widen(points, distances, penalty, dual)
                if not settled:
                    weights, dual, solved = self._graph_step(pairs.distances(points), penalty, dual)
        return Learned(*edges, np.array(history), solved and (settled or fixed))

    def _graph_step(
        self, distances: np.ndarray, penalty: Penalty, dual: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        pairs, cost = self.pairs, penalty.slope * distances
        weights, dual, solved = graph_step(
            pairs.size, pairs.source, pairs.target, cost, penalty.barrier, dual
        )
        return penalty.gain * weights, dual, solved

    def _widen(
        self, points: np.ndarray, distances: np.ndarray, penalty: Penalty, dual: np.ndarray
    ) -> bool:
        """Add the pairs that would get a weight under this dual, and say whether there were any.

        If there were none, the graph step was optimal over all pairs.
        """
        if self.pairs.exhaustive:
            return False
        reach = dual / penalty.slope + (0 if penalty.barrier else distances.min() / 2)
        count = max(self.neighbours, GROWTH * len(distances) // self.pairs.size)
        widened = self.pairs.add_within(points, reach, count)
        if widened:
            self.distances = self._raw_distances()
        return widened

    def _raw_distances(self) -> np.ndarray:
        """Each pair's squared distance over the rows where both are read, scaled to all rows."""
        guessed = self.pairs.distances(self.points)
        if not self.missing.any():
            return guessed
        squares, lost = self.pairs.shared_distances(np.where(self.missing, np.nan, self.points))
        shared = self.count - lost
        return np.where(shared > 1, squares * self.count / np.maximum(shared, 1), guessed)


def signal_step(edges: Edges, readings: np.ndarray, pull: np.ndarray, start: np.ndarray) -> Any:
    """Solve (pull + L) y = pull · x for each column x. An entry of zero pull keeps its start."""
    size, (source, target, weight) = len(readings), edges
    if size <= DIRECT and pull.shape[1] == 1 and pull.min() == pull.max() > 0:
        diagonal, entries = 1 + node_sums(size, *edges) / pull[0], -weight / pull[0]
        return direct_solve(diagonal, source, target, entries, readings)
    laplacian = laplacian_of(size, *edges)
    inverse_diagonal = (pull > 0) / (pull + laplacian.diagonal()[:, None] + (pull == 0))
    residual = pull * (readings - start) - laplacian @ start
    squares = np.einsum("nt,nt->t", readings, readings * (pull + (pull == 0)))
    goal = SIGNAL_TOLERANCE * squares + np.finfo(float).tiny
    step = conjugate_gradients(lambda x: laplacian @ x + pull * x, residual, inverse_diagonal, goal)
    return start + step


def smoothed(values: np.ndarray, means: np.ndarray, edges: Edges, penalty: Penalty) -> np.ndarray:
    """The likeliest signals on a graph, for (rows, nodes) readings with NaN in their gaps."""

    def step(rows: np.ndarray, missing: np.ndarray) -> np.ndarray:
        levels = rows.mean(axis=1)
        points = np.ascontiguousarray(rows.T - levels)
        return (signal_step(edges, points, penalty.pull(missing.T), points) + levels).T

    rows, missing, size = deviations_from(means, values), np.isnan(values), len(means)
    gappy, none = missing.any(axis=1), np.zeros((1, size), bool)
    if penalty.barrier:
        result = rows
    else:  # the step is linear, so many rows share one solve
        result = rows @ step(np.eye(size), none) if len(rows) > 2 * size else step(rows, none)
    if gappy.any():
        result[gappy] = step(rows[gappy], missing[gappy])
    return np.where(missing, result + means, values) if penalty.barrier else result + means
