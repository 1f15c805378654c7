"""A Gaussian over the nodes: fill the gaps in its rows, and take the noise out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from ..linalg.dense import product

BATCH = 2**22  # entries (32 MB) in the arrays for one batch of rows with gaps


def gap_blocks(
    precision: np.ndarray, missing: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The rows with gaps, in batches of r rows that each have k gaps.

    A batch is the rows' numbers (r, 1), the columns of their gaps (r, k), and the covariance of
    each row's gaps given its readings (r, k, k).
    """
    counts = missing.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, -(-len(alike) * count * len(precision) // BATCH)):
            columns = np.nonzero(missing[rows])[1].reshape(-1, count)
            block = precision[columns[:, :, None], columns[:, None, :]]
            yield rows[:, None], columns, np.linalg.inv(block)


def fill(
    deviations: np.ndarray, missing: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The rows with each gap at its conditional mean, and two sums over the rows.

    The sums are of the gaps' conditional covariances, as one (nodes, nodes) matrix, and of the log
    determinants of those covariances.
    """
    filled, size = np.where(missing, 0, deviations), len(precision)
    total, log_det = np.zeros(size * size), 0.0
    for rows, columns, covariance in gap_blocks(precision, missing):
        pull = np.take_along_axis(product(filled[rows[:, 0]], precision), columns, axis=1)
        filled[rows, columns] = -np.einsum("rij,rj->ri", covariance, pull)
        places = columns[:, :, None] * size + columns[:, None, :]
        np.add.at(total, places.ravel(), covariance.ravel())
        log_det += np.linalg.slogdet(covariance)[1].sum()
    return filled, total.reshape(size, size), log_det


@dataclass(frozen=True)
class Field:
    """A row of readings is N(mean, precision⁻¹), of which `noise` is the noise's covariance."""

    mean: np.ndarray
    precision: np.ndarray
    noise: np.ndarray

    def times(self, scales: np.ndarray) -> Field:
        """The distribution of the readings with each node multiplied by a scale."""
        both = np.outer(scales, scales)
        return Field(self.mean * scales, self.precision / both, self.noise * both)

    def log_density(self, values: np.ndarray) -> float:
        """Of all the rows together, with their gaps integrated out."""
        missing = np.isnan(values)
        filled, _, gaps = fill(values - self.mean, missing, self.precision)
        log_det = len(values) * np.linalg.slogdet(self.precision)[1] + gaps
        squares = np.sum(filled @ self.precision * filled)
        return float(log_det - squares - np.sum(~missing) * np.log(2 * np.pi)) / 2

    def complete(self, values: np.ndarray) -> np.ndarray:
        """The readings, with the expected reading in each gap."""
        missing = np.isnan(values)
        filled = fill(values - self.mean, missing, self.precision)[0]
        return np.where(missing, self.mean + filled, values)

    def denoise(self, values: np.ndarray) -> np.ndarray:
        """The expected signals."""
        filled = self.complete(values)
        return filled - (filled - self.mean) @ (self.precision @ self.noise)


class Denoised:
    """The distribution of the sites `signals`, free of noise, and `readings`, given some rows."""

    sites = ("signals", "readings")

    def __init__(self, field: Field, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self._field, self._missing, self._shape = field, np.isnan(values), shape
        # The expected signal is the centred reading times this matrix.
        self._keep = keep = np.eye(len(field.mean)) - field.precision @ field.noise
        self._unexplained = field.noise @ keep
        self._means = {"signals": field.denoise(values), "readings": field.complete(values)}
        signals, readings = np.zeros((2, *values.shape))
        signals += self._unexplained.diagonal()
        for rows, columns, covariance in gap_blocks(field.precision, self._missing):
            readings[rows, columns] = np.einsum("rii->ri", covariance)
            signals[rows[:, 0]] += np.sum(covariance @ keep[columns] * keep[columns], 1)
        self._variances = {"signals": signals, "readings": readings}

    def mean(self, site: str) -> np.ndarray:
        return self._means[site].reshape(self._shape)

    def std(self, site: str) -> np.ndarray:
        return np.sqrt(np.maximum(self._variances[site], 0)).reshape(self._shape)

    def quantiles(self, site: str, levels: np.ndarray) -> np.ndarray:
        return self.mean(site) + np.multiply.outer(ndtri(levels), self.std(site))

    def sample(self, n: int, seed: int) -> dict[str, np.ndarray]:
        rng, errors = np.random.default_rng(seed), np.zeros((n, *self._missing.shape))
        for rows, columns, covariance in gap_blocks(self._field.precision, self._missing):
            normal = rng.standard_normal((n, *columns.shape))
            root = np.linalg.cholesky(covariance)
            errors[:, rows, columns] = np.einsum("rij,srj->sri", root, normal)
        rest = rng.multivariate_normal(
            0 * self._field.mean, self._unexplained, errors.shape[:2], check_valid="ignore"
        )
        both = {"signals": errors @ self._keep + rest, "readings": errors}
        return {site: (self._means[site] + both[site]).reshape(n, *self._shape) for site in both}
