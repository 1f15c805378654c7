"""Outputs or signals that share one design, and so one factorisation. Each is a lane."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from .base import Factor, Plan
from .system import System

_TOO_FEW = 32  # coordinates, which one QR factors sooner than copies could be looked for


def find_lanes(
    shapes: Sequence[tuple[int, ...]],
    rows: np.ndarray,
    columns: np.ndarray,
    *labels: np.ndarray,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Split a matrix, given by its entries in row order, into equal independent copies.

    Returns the columns and the rows of each copy, one copy a column, or None. `shapes` are those
    of the sites that the columns run over; `labels` must agree between the copies' entries.
    """
    for order in _candidates(shapes):
        count = order.shape[1]
        lane, local = np.empty((2, order.size), int)
        lane[order], local[order] = np.arange(count), np.arange(len(order))[:, None]
        of_entry = lane[columns]
        same_row = rows[1:] == rows[:-1]
        if (same_row & (of_entry[1:] != of_entry[:-1])).any():
            continue
        if (np.bincount(of_entry, minlength=count) * count != len(rows)).any():
            continue
        by_lane = np.argsort(of_entry, kind="stable").reshape(count, -1)
        starts = np.concatenate([[True], ~same_row])[by_lane]
        copies = [starts, local[columns[by_lane]], *(label[by_lane] for label in labels)]
        if all((copy == copy[:1]).all() for copy in copies):
            return order, rows[by_lane[:, starts[0]]].T
    return None


def _candidates(shapes: Sequence[tuple[int, ...]]) -> Iterator[np.ndarray]:
    """Lanes along the last axis of every site, then along the first."""
    starts = np.cumsum([0, *map(prod, shapes)])
    for axis in (-1, 0):
        counts = {shape[axis] if shape else 1 for shape in shapes}
        if len(counts) == 1 and (count := counts.pop()) > 1 and starts[-1] > count:
            numbered = [
                s + np.arange(prod(n)).reshape(n) for s, n in zip(starts, shapes, strict=False)
            ]
            yield np.vstack([np.moveaxis(x, axis, -1).reshape(-1, count) for x in numbered])


class Lanes(Factor):
    """Independent copies of one Factor, each with its own mean."""

    def __init__(self, shared: Factor, order: np.ndarray) -> None:
        self._shared, self._order = shared, order
        self.name = f"{shared.name}, one factorisation for {order.shape[1]} outputs"
        self.mean = np.empty((order.size, 1))
        self.mean[order, 0] = shared.mean
        self.log_det = shared.log_det * order.shape[1]

    def _by_lane(self, rows: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """For each lane, the rows that touch it and their part in it."""
        rows = sparse.csc_array(rows)
        for columns in self._order.T:
            part = rows[:, columns]
            touched = np.unique(part.indices)
            if len(touched):
                yield touched, part.tocsr()[touched]

    def cov_factors(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.cov(rows), np.eye(rows.shape[0])

    def cov(self, rows: Any) -> np.ndarray:
        total = np.zeros((rows.shape[0],) * 2)
        for touched, part in self._by_lane(rows):
            total[np.ix_(touched, touched)] += self._shared.cov(part)
        return total

    def variance(self, rows: Any) -> np.ndarray:
        total = np.zeros(rows.shape[0])
        for touched, part in self._by_lane(rows):
            total[touched] += self._shared.variance(part)
        return total

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        size, count = self._order.shape
        out = np.empty((n, self._order.size))
        out[:, self._order.T] = self._shared.noise(rng, n * count).reshape(n, count, size)
        return out


def first_lane(system: System) -> tuple[System, np.ndarray] | None:
    """If a constant system is equal copies, the first with every copy's offsets as its targets.

    The array holds the coordinates of each copy, one copy a column.
    """
    size, shapes = system.size, system.shapes
    if size <= _TOO_FEW or not all(map(len, shapes)) or max(map(len, shapes)) == 1:
        return None
    rows = system.matrix
    entries = rows[:, :size].sorted_indices().tocoo()
    if (lanes := find_lanes(shapes, entries.row, entries.col, entries.data)) is None:
        return None
    order, copies = lanes
    offsets = rows[:, [size]].toarray()[copies, 0]
    first = sparse.hstack([rows[copies[:, 0]][:, order[:, 0]], offsets], format="csr")
    split = np.searchsorted(copies[:, 0], sum(block.shape[0] for block in system.prior))
    groups = None if system.zero_sum is None else system.zero_sum[order[:, 0]]
    return System([first[:split], first[split:]], [(len(order),)], groups, 1), order


class ByLanes(Plan):
    """The plan for a constant system of equal copies: that of the first, run once for all."""

    def __init__(self, system: System, first: Plan, order: np.ndarray) -> None:
        super().__init__(system)
        self._first, self._order, self.name = first, order, first.name

    def factor(self, phi: np.ndarray | None = None) -> Factor:
        return Lanes(self._first.factor(), self._order)
