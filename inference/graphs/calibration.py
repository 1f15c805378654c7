"""Fit the variances of a Gaussian on a graph that was learned without any."""

import numpy as np
from scipy import optimize, sparse

from .field import Field, fill
from .summary import Centred

# The variances are in units of the signals' spread, and the eigenvalues in that of the mean degree.
START = 0.1, 0.3, 0.03  # noise, a and b: signals that are mostly smooth
LOG_BOUND = 20  # on the logarithm of each, so that one whose best value is zero stays finite
COMMON_PRIOR = 0.5, 0.01  # an inverse gamma so wide that the common mode may be absent or dominant
ROUNDS, TOLERANCE = 50, 1e-2  # of EM; so small a gain in log density moves no interval visibly


def calibrate(data: Centred, laplacian: sparse.csr_array) -> Field:
    """The most likely Gaussian whose variance at L's eigenvalue λ is noise + a / (λ + b).

    The smoothness models fix a graph's shape but no variances, which intervals need.
    """
    size, nuisance = len(data.means), _Nuisance(data)
    null, dense = np.full((size, size), 1 / size), laplacian.toarray()
    spectrum, axes = np.linalg.eigh(dense / (dense.diagonal().mean() or 1) - null)
    spectrum, axes = np.maximum(spectrum[1:], 0), axes[:, 1:]  # without the constant vector

    def variances(logs: np.ndarray) -> np.ndarray:
        noise, a, b = np.exp(logs)
        return noise + (a / (spectrum + b) if laplacian.nnz else 0 * spectrum)

    def misfit(logs: np.ndarray, power: np.ndarray) -> float:
        return np.sum(np.log(variances(logs)) + power / variances(logs))

    logs, previous = np.log(START), np.inf
    for _ in range(ROUNDS):
        power = np.einsum("ij,ij->j", axes, nuisance.covariance @ axes)
        logs = optimize.minimize(misfit, logs, (power,), bounds=[(-LOG_BOUND, LOG_BOUND)] * 3).x
        precision = axes / variances(logs) @ axes.T
        value = nuisance.update(precision, null) + data.count / 2 * np.log(variances(logs)).sum()
        if previous - value < TOLERANCE:
            break
        previous = value
    return nuisance.field(precision, null, np.exp(logs[0]) * (np.eye(size) - null))


class _Nuisance:
    """The node means, the common mode and the gaps, fitted between steps on the variances.

    A row is mean + z + loading · mean(z), in units of the signals' spread.

    Attributes:
        offset: each node's mean, less the first estimate in `data.means`.
        loading: each node's gain on the common mode, less one.
        common: the variance of z along the null space of L.
        covariance: the expected sample covariance of z, from which the variances are fitted.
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
