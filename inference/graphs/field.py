"""A Gaussian over the nodes: fill the gaps in its rows, and take the noise out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from ..results.prediction import BySite, Prediction


def gap_blocks(
    precision: np.ndarray, missing: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows (r, 1) that have equally many gaps, their columns (r, k), and the gaps' covariances."""
    counts = missing.sum(axis=1)
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for rows in np.array_split(alike, -(-len(alike) * count * len(precision) // 2**22)):
            columns = np.nonzero(missing[rows])[1].reshape(-1, count)
            block = precision[columns[:, :, None], columns[:, None, :]]
            yield rows[:, None], columns, np.linalg.inv(block)


def fill(
    deviations: np.ndarray, missing: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The rows with each gap at its conditional mean, and what is left uncertain.

    That is the sum over rows of the gaps' covariances, and of their log determinants.
    """
    filled, size = np.where(missing, 0, deviations), len(precision)
    spread, log_det = np.zeros(size * size), 0.0
    for rows, columns, covariance in gap_blocks(precision, missing):
        pull = np.take_along_axis(filled[rows[:, 0]] @ precision, columns, axis=1)
        filled[rows, columns] = -np.einsum("rij,rj->ri", covariance, pull)
        places = columns[:, :, None] * size + columns[:, None, :]
        np.add.at(spread, places.ravel(), covariance.ravel())
        log_det += np.linalg.slogdet(covariance)[1].sum()
    return filled, spread.reshape(size, size), log_det


@dataclass(frozen=True)
class Field:
    """A row of readings is N(mean, precision⁻¹), of which `noise` is the noise's covariance."""

    mean: np.ndarray
    precision: np.ndarray
    noise: np.ndarray

    def complete(self, values: np.ndarray) -> np.ndarray:
        """The readings, with the expected reading in each gap."""
        missing = np.isnan(values)
        filled = fill(values - self.mean, missing, self.precision)[0]
        return np.where(missing, self.mean + filled, values)

    def denoise(self, values: np.ndarray) -> np.ndarray:
        """The expected signals."""
        filled = self.complete(values)
        return filled - (filled - self.mean) @ (self.precision @ self.noise)

    def predict(self, values: np.ndarray, shape: tuple[int, ...]) -> Prediction:
        """The distribution of the sites `signals`, free of noise, and `readings`."""
        missing = np.isnan(values)
        keep = np.eye(len(self.mean)) - self.precision @ self.noise  # signal = reading @ keep
        unexplained = self.noise @ keep
        mean = {"signals": self.denoise(values), "readings": self.complete(values)}
        variance = {"signals": 0 * mean["signals"] + unexplained.diagonal()}
        variance["readings"] = np.zeros(values.shape)
        for rows, columns, covariance in gap_blocks(self.precision, missing):
            variance["readings"][rows, columns] = np.einsum("rii->ri", covariance)
            variance["signals"][rows[:, 0]] += np.sum(covariance @ keep[columns] * keep[columns], 1)
        means = BySite(mean, lambda site: mean[site].reshape(shape))
        stds = BySite(mean, lambda site: np.sqrt(np.maximum(variance[site], 0)).reshape(shape))

        def quantiles(site: str, levels: np.ndarray) -> np.ndarray:
            return means[site] + np.multiply.outer(ndtri(levels), stds[site])

        def draw(count: int, seed: int) -> dict[str, np.ndarray]:
            rng, errors = np.random.default_rng(seed), np.zeros((count, *values.shape))
            for rows, columns, covariance in gap_blocks(self.precision, missing):
                normal = rng.standard_normal((count, *columns.shape))
                root = np.linalg.cholesky(covariance)
                errors[:, rows, columns] = np.einsum("rij,srj->sri", root, normal)
            rest = rng.multivariate_normal(
                0 * self.mean, unexplained, errors.shape[:2], check_valid="ignore"
            )
            both = {"signals": errors @ keep + rest, "readings": errors}
            return {site: (mean[site] + both[site]).reshape(count, *shape) for site in both}

        return Prediction(means, stds, quantiles, draw)
