"""Fit the variances of a Gaussian on a graph that was learned without any."""

import numpy as np
from scipy import optimize, sparse

from .factor import Nuisance
from .field import Field
from .summary import Centred

# The variances are in units of the signals' spread, and the eigenvalues in that of the mean degree.
START = 0.1, 0.3, 0.03  # noise, a and b: signals that are mostly smooth
LOG_BOUND = 20  # on the logarithm of each, so that one whose best value is zero stays finite
ROUNDS, TOLERANCE = 50, 1e-2  # of EM; so small a gain in log density moves no interval visibly


def calibrate(data: Centred, laplacian: sparse.csr_array) -> Field:
    """The most likely Gaussian whose variance at L's eigenvalue λ is noise + a / (λ + b).

    The smoothness models fix a graph's shape but no variances, which intervals need.
    """
    size, nuisance = len(data.means), Nuisance(data)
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
