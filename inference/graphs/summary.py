"""Reduce rows of signals to what the learners need, one partition at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ppl_models.signals import Nodes, deviations_from, extremes, node_means, spread_of

from ..linalg.dense import product, triangularize


@dataclass(frozen=True)
class Centred:
    """A few rows that have the same cross-products as the signals less their node means.

    The complete rows are compressed. The rows with gaps come last, each as it was.
    """

    count: int  # of the original rows
    means: np.ndarray  # of the nodes
    rows: np.ndarray  # with a first guess in each gap
    missing: np.ndarray  # where `rows` has gaps
    constant: np.ndarray  # a column of ones, compressed alike: `constant @ rows` sums the rows

    @cached_property
    def spread(self) -> float:
        """The typical node's sd, which is the unit of the default priors."""
        return spread_of(self.rows, self.count)

    @cached_property
    def seen(self) -> np.ndarray:
        """The number of each node's readings."""
        return self.count - self.missing.sum(axis=0)

    @cached_property
    def shared(self) -> np.ndarray:
        """For each pair of nodes, the number of rows in which both are read."""
        gaps = self.missing[self.missing.any(axis=1)].astype(float)
        return self.seen + self.seen[:, None] - self.count + product(gaps.T, gaps)

    @cached_property
    def sds(self) -> np.ndarray:
        """The root mean square of each node's readings about `means`."""
        return np.linalg.norm(np.where(self.missing, 0, self.rows), axis=0) / np.sqrt(self.seen)

    @cached_property
    def correlations(self) -> np.ndarray:
        """Of each pair of nodes about `means`, over the rows in which both are read."""
        scores = np.where(self.missing, 0, self.rows) / self.sds
        return np.clip(product(scores.T, scores) / np.maximum(self.shared, 1), -1, 1)

    def rescaled(self, scales: np.ndarray) -> Centred:
        """The signals with each node divided by a scale, and so with new guesses in the gaps."""
        if (scales == 1).all():
            return self
        rows, whole = np.where(self.missing, np.nan, self.rows / scales), self.constant > 0
        roots = self.constant[whole]
        found = _centred(self.count, rows[~whole], rows[whole] / roots[:, None], roots**2)
        return replace(found, means=found.means + self.means / scales)

    def about_own_means(self) -> Centred:
        """The signals less the plain mean of each node, which no other node's scale can disturb."""
        if not self.missing.any():
            return self
        shift = self.constant @ np.where(self.missing, 0, self.rows) / self.seen
        rows = self.rows - np.outer(self.constant, shift)
        return replace(self, means=self.means + shift, rows=rows)


@dataclass(frozen=True)
class Summary:
    """The complete rows as a mean and a factor of their scatter, and the other rows whole."""

    nodes: Nodes
    complete: int  # the number of rows without gaps
    mean: np.ndarray  # of those rows
    scatter: np.ndarray  # R, where RᵀR is their sum of cross-products about that mean
    gappy: np.ndarray  # the rows with gaps
    low: np.ndarray  # each node's least reading, and its greatest
    high: np.ndarray

    @property
    def count(self) -> int:
        return self.complete + len(self.gappy)

    def centred(self) -> Centred:
        stacked = np.vstack([self.mean, self.gappy])
        return _centred(
            self.count, self.scatter, stacked, np.r_[self.complete, np.ones(len(self.gappy))]
        )


def _centred(count: int, scatter: np.ndarray, stacked: np.ndarray, counts: np.ndarray) -> Centred:
    """From a factor of scatter, and rows with gaps that each stand for some observations."""
    means = node_means(stacked, counts)
    rows = np.vstack([scatter, deviations_from(means, stacked) * np.sqrt(counts)[:, None]])
    missing = np.vstack([np.zeros(scatter.shape, bool), np.isnan(stacked)])
    return Centred(count, means, rows, missing, np.r_[np.zeros(len(scatter)), np.sqrt(counts)])


def summarize(values: np.ndarray, nodes: Nodes) -> Summary:
    """The summary of (rows, nodes) readings with NaN in their gaps."""
    gaps = np.isnan(values).any(axis=1)
    complete = values[~gaps] if gaps.any() else values
    mean = complete.sum(axis=0) / max(len(complete), 1)
    scatter = _compact(complete - mean)
    return Summary(nodes, len(complete), mean, scatter, values[gaps], *extremes(values))


def merge(parts: Sequence[Summary]) -> Summary:
    """The summary of all the parts' rows."""
    counts = np.array([part.complete for part in parts])
    means = np.array([part.mean for part in parts])
    mean = counts @ means / max(counts.sum(), 1)
    between = (means - mean) * np.sqrt(counts)[:, None]
    return Summary(
        parts[0].nodes,
        int(counts.sum()),
        mean,
        _compact(np.vstack([between, *(part.scatter for part in parts)])),
        np.vstack([part.gappy for part in parts]),
        np.min([part.low for part in parts], axis=0),
        np.max([part.high for part in parts], axis=0),
    )


def _compact(rows: np.ndarray) -> np.ndarray:
    """Rows with the same cross-products: a triangular factor, if that at least halves them."""
    return triangularize(rows) if len(rows) > 2 * rows.shape[1] else rows
