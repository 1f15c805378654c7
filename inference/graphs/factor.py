"""The mode of `graph_factor_analysis`, in units of the signals' spread.

With P the projector on L's null space, a row is mean + z + loading · mean(z), where
z ~ N(0, L† + noise (I − P) + common P). Given the expected cross-products of the rows, the mean,
the loadings and `common` have closed forms, and the weights and `noise` take a Newton step.
"""

from typing import NamedTuple

import numpy as np

from ppl_models.graph import null_projector
from ppl_models.graph_factor import COMMON_PRIOR

from .dual import ARMIJO
from .field import Field, fill
from .summary import Centred

ROUNDS = 500  # after which the fit is reported as not converged
ROUNDING = 1e-13  # of the log density, for each reading
HALVINGS = 30  # of a Newton step, after which it is too short to matter
SPLIT = 1e13  # an entry of L† so large that a component has in effect come apart
EXCHANGES = 12  # of active sets in one step; the best feasible step so far serves if they cycle


class Nuisance:
    """The node means, the common mode and the gaps, which are fitted between steps on the graph.

    Attributes:
        offset: each node's mean, less the first estimate in `data.means`.
        loading: each node's gain on the common mode, less one.
        common: the variance of z along the null space of L.
        covariance: the expected sample covariance of z, which is all that a graph step needs.
    """

    def __init__(self, data: Centred) -> None:
        self.data, size = data, len(data.means)
        self.offset, self.loading, self.common = np.zeros(size), np.zeros(size), 1.0
        gappy = data.missing.any(axis=1)
        self._gappy, self._missing = data.rows[gappy] / data.spread, data.missing[gappy]
        rows = data.rows[~gappy] / data.spread
        self._sums, self._products = data.constant[~gappy] @ rows, rows.T @ rows
        self._moments(self._gappy, 0.0)

    def update(self, precision: np.ndarray, null: np.ndarray) -> float:
        """One round of EM. `precision` is that of z off the null space.

        Returns minus the log density before the round, less the terms in the graph alone.
        """
        count, size = self.data.count, len(null)
        whole, (shape, scale) = self._row_precision(precision, null), COMMON_PRIOR
        filled, gap_covariance, log_det = fill(self._gappy - self.offset, self._missing, whole)
        before, rank = self.offset, np.trace(null)
        covariance = self._moments(filled + before, gap_covariance)
        step = self.offset - before
        misfit = count * (np.sum(whole * covariance) + step @ whole @ step) - self._missing.sum()
        value = misfit - log_det + count * rank * np.log(self.common) + self.loading @ self.loading
        value = value / 2 + (shape + 1) * np.log(self.common) + scale / self.common

        cross, level = covariance.mean(axis=1), covariance.mean()
        scaled = count * (precision + (null - 1 / size) / self.common)
        self.loading = np.linalg.solve(level * scaled + np.eye(size), scaled @ (cross - level))
        half = np.outer(self.loading, cross - level / 2 * self.loading)
        self.covariance = covariance - half - half.T  # of z
        explained = count * np.sum(null * self.covariance)
        self.common = (explained + 2 * scale) / (count * rank + 2 * shape + 2)
        return float(value)

    def field(self, precision: np.ndarray, null: np.ndarray, noise: np.ndarray) -> Field:
        """The distribution of a row, in the signals' units."""
        unit, mean = self.data.spread, self.data.means + self.data.spread * self.offset
        return Field(mean, self._row_precision(precision, null) / unit**2, noise * unit**2)

    def _moments(self, filled: np.ndarray, gap_covariance: np.ndarray | float) -> np.ndarray:
        """Set the mean and covariance of all the rows, given those with gaps as `filled`."""
        count = self.data.count
        self.offset = (self._sums + filled.sum(axis=0)) / count
        products = self._products + filled.T @ filled + gap_covariance
        self.covariance = products / count - np.outer(self.offset, self.offset)
        return self.covariance

    def _row_precision(self, precision: np.ndarray, null: np.ndarray) -> np.ndarray:
        """The precision of a row: that of z, seen through the loadings."""
        inner, size = precision + null / self.common, len(null)
        pull = inner @ self.loading / size
        return inner - pull - pull[:, None] + self.loading @ pull / size


class _Point(NamedTuple):
    """The parameters of the graph step, with the matrices that follow from them."""

    values: np.ndarray  # the weights, then the noise variance
    smooth: np.ndarray  # L†
    precision: np.ndarray  # (L† + noise (I − P))†
    penalty: float  # the log determinant and the priors, as terms of minus the log density


class FactorSolver:
    """Newton's method for the weights on a list of pairs, and for the noise variance.

    `start` holds the weights and then the noise variance, which stays as it is if `fixed_noise`.
    `ridge` is the precision of the half-normal prior on each weight.
    """

    def __init__(
        self,
        nuisance: Nuisance,
        source: np.ndarray,
        target: np.ndarray,
        start: np.ndarray,
        ridge: float,
        fixed_noise: bool,
    ) -> None:
        self.nuisance, self.source, self.target = nuisance, source, target
        self.ridge, self.fixed_noise = ridge, fixed_noise
        self.size, self.count = len(nuisance.offset), nuisance.data.count
        self.null = null_projector(self.size, source, target)
        self.point = self._at(start)

    @property
    def weights(self) -> np.ndarray:
        return self.point.values[:-1]

    def solve(self, tolerance: float, max_edges: int) -> tuple[np.ndarray, bool]:
        """Iterate. Returns minus the log density in each round, and whether it settled."""
        history: list[float] = []
        for _ in range(ROUNDS):
            history.append(
                self.nuisance.update(self.point.precision, self.null) + self.point.penalty
            )
            rounding = ROUNDING * self.count * self.size
            if len(history) > 1 and history[-2] - history[-1] < tolerance + rounding:
                return np.array(history), True
            self._newton(max_edges)
        return np.array(history), False

    def standard_errors(self) -> np.ndarray:
        """The weights' standard errors. They allow for the noise, which light edges can mimic."""
        pairs = np.arange(len(self.source))
        return np.sqrt(np.linalg.inv(self._fisher(pairs)).diagonal()[pairs])

    def _fisher(self, pairs: np.ndarray) -> np.ndarray:
        """The expected Hessian in the weights of some pairs and in the noise variance."""
        _, smooth, precision, _ = self.point
        filtered = precision @ smooth
        block = self._across(smooth @ filtered, pairs) ** 2
        return self._curvature(pairs, block, filtered.T @ filtered, np.sum(precision**2))

    def _curvature(
        self, pairs: np.ndarray, block: np.ndarray, border: np.ndarray, corner: float
    ) -> np.ndarray:
        """The Hessian for all rows, from one row's second derivatives.

        `block` is in two weights, `border` in a weight and the noise, and `corner` in the noise.
        The corner is raised a little, for graphs whose weights can mimic the noise exactly.
        """
        side = -self._along(border)[pairs, None]
        matrix = self.count / 2 * np.block([[block, side], [side.T, corner * (1 + 1e-9)]])
        matrix[np.diag_indices(len(pairs))] += self.ridge
        return matrix[:-1, :-1] if self.fixed_noise else matrix

    def _at(self, values: np.ndarray) -> _Point:
        """The point with these values. Raises LinAlgError if zero weights split a component."""
        weights, noise, identity = values[:-1], values[-1], np.eye(self.size)
        adjacency = np.zeros((self.size, self.size))
        adjacency[self.source, self.target] = adjacency[self.target, self.source] = weights
        smooth = np.linalg.inv(np.diag(adjacency.sum(axis=1)) - adjacency + self.null) - self.null
        covariance = smooth + noise * (identity - self.null) + self.null
        log_det = 2 * np.log(np.linalg.cholesky(covariance).diagonal()).sum()
        penalty = (self.count * log_det + self.ridge * weights @ weights + noise) / 2
        return _Point(values, smooth, np.linalg.inv(covariance) - self.null, penalty)

    def _value(self, point: _Point) -> float:
        """Minus the expected log density, up to terms that the graph step leaves alone."""
        return point.penalty + self.count / 2 * np.sum(point.precision * self.nuisance.covariance)

    def _along(self, matrix: np.ndarray) -> np.ndarray:
        """bᵀMb for each pair's incidence vector b."""
        diagonal = matrix.diagonal()
        return diagonal[self.source] + diagonal[self.target] - 2 * matrix[self.source, self.target]

    def _across(self, matrix: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """BᵀMB for the incidence matrix B of some pairs."""
        source, target = self.source[pairs], self.target[pairs]
        half = np.ascontiguousarray((matrix[source] - matrix[target]).T)
        return half[source] - half[target]

    def _newton(self, max_edges: int) -> None:
        """One step on the edges and the most promising other pairs, which keeps weights ≥ 0."""
        values, smooth, precision, _ = self.point
        half, covariance = self.count / 2, self.nuisance.covariance
        filtered = precision @ smooth
        projected = covariance @ filtered
        expected, found = smooth @ filtered, filtered.T @ projected
        twice = precision @ covariance @ precision
        gradient = np.r_[
            half * self._along(found - expected) + self.ridge * values[:-1],
            half * np.trace(precision - twice) + 0.5,
        ]
        promise = (self.weights == 0) * -gradient[:-1] / np.abs(self._along(expected))
        room = min(self.size, max_edges - np.count_nonzero(self.weights))
        best = np.argsort(-promise)[: max(room, 0)]
        pairs = np.union1d(np.flatnonzero(self.weights), best[promise[best] > 0])

        a, b = self._across(expected, pairs), self._across(found, pairs)
        mixed = filtered.T @ precision @ projected
        matrix = self._curvature(
            pairs,
            a * (2 * b - a) + 2 * self._across(smooth, pairs) * (a - b),
            mixed + mixed.T - filtered.T @ filtered,
            np.sum(precision * (2 * twice - precision)),
        )
        try:
            np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:  # away from the mode, the Hessian may be indefinite
            matrix = self._fisher(pairs)
        free = pairs if self.fixed_noise else np.r_[pairs, len(values) - 1]
        step = np.zeros(len(values))
        step[free] = _bounded_step(matrix, gradient[free], values[free])
        self._line_search(step, gradient @ step)

    def _line_search(self, step: np.ndarray, slope: float) -> None:
        """Move by the longest of step, step / 2, ... that gains enough; stay if none does."""
        value = self._value(self.point)
        for length in 0.5 ** np.arange(HALVINGS):
            try:
                trial = self._at(self.point.values + length * step)
            except np.linalg.LinAlgError:  # this step splits a component, so try a shorter one
                continue
            if trial.smooth.max() < SPLIT and self._value(trial) <= value + ARMIJO * length * slope:
                self.point = trial
                return


def _bounded_step(hessian: np.ndarray, gradient: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The minimum of a quadratic over values + step ≥ 0, by exchanging active sets."""
    free = np.ones(len(values), bool)
    best, least = np.maximum(-gradient / hessian.diagonal(), -values), 0.0
    for _ in range(EXCHANGES):
        step = np.where(free, 0, -values)
        step[free] = -np.linalg.solve(hessian[free][:, free], (gradient + hessian @ step)[free])
        feasible = np.maximum(step, -values)
        if (change := feasible @ (gradient + hessian @ feasible / 2)) < least:
            best, least = feasible, change
        wanted = np.where(free, values + step > 0, gradient + hessian @ step < 0)
        if (wanted == free).all():
            break
        free = wanted
    return best
