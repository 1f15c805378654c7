"""Choose a factorisation from the shape and sparsity of the rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from .base import Gaussian, SingularError, to_dense
from .dense import DENSE_LIMIT, Triangular
from .lanes import Lanes, find_lanes
from .woodbury import Woodbury, generative


def solve(
    prior: Sequence[Any],
    data: Sequence[Any],
    shapes: Sequence[tuple[int, ...]],
    zero_sum: np.ndarray | None = None,
) -> Gaussian:
    """The Gaussian ∝ exp(−½‖A z + b‖²) of the prior's and the data's rows [A b].

    `shapes` are those of the sites in z. `zero_sum` numbers the groups that sum to zero.
    """
    size = sum(map(prod, shapes))
    if size > 32 and all(len(shape) for shape in shapes) and max(map(len, shapes)) > 1:
        rows = stack([*prior, *data], size + 1)
        entries = rows[:, :size].sorted_indices().tocoo()
        if lanes := find_lanes(shapes, entries.row, entries.col, entries.data):
            order, copies = lanes
            offsets = rows[:, [size]].toarray()[copies, 0]
            first = sparse.hstack([rows[copies[:, 0]][:, order[:, 0]], offsets], format="csr")
            split = np.searchsorted(copies[:, 0], sum(part.shape[0] for part in prior))
            groups = None if zero_sum is None else zero_sum[order[:, 0]]
            return Lanes(_factor([first[:split]], [first[split:]], len(order), groups), order)
    return _factor(prior, data, size, zero_sum)


def stack(parts: Sequence[Any], columns: int) -> sparse.csr_array:
    return sparse.vstack([sparse.csr_array((0, columns)), *map(sparse.csr_array, parts)], "csr")


def _factor(
    prior: Sequence[Any], data: Sequence[Any], size: int, zero_sum: np.ndarray | None
) -> Gaussian:
    rows = [*prior, *data] or [np.zeros((0, size + 1))]
    columns, count = rows[0].shape[1], sum(part.shape[0] for part in data)
    total = sum(part.shape[0] for part in rows)
    filled = sum(part.size for part in data)  # the stored entries of a sparse matrix
    thin = total * size**2 > 4e9 and sum(part.size for part in rows) < 0.02 * total * size
    wide = 0 < count < size and zero_sum is None and (not thin or filled > 0.1 * count * size)
    if wide and (known := generative(stack(prior, columns), size)):
        return Woodbury(
            known, to_dense(data[0]) if len(data) == 1 else np.vstack([*map(to_dense, data)])
        )
    if zero_sum is not None or (thin and filled <= 0.1 * count * size):
        from .sparse import SparseGaussian

        dense_too = zero_sum is None and total * size**2 < 1e12
        try:
            found = SparseGaussian(stack(rows, columns), size, zero_sum)
            if found.condition < 1e7 or not dense_too:
                return found
        except SingularError:
            if not dense_too:
                raise
    if size > DENSE_LIMIT:
        raise ValueError(
            f"{size:,} densely coupled coordinates are past the limit of {DENSE_LIMIT:,}. Use "
            "fewer columns, a sparse design, or a proper prior with fewer rows than columns."
        )
    covered = np.zeros(columns, bool)
    for part in prior:
        covered[part.nonzero()[1]] = True
    proper = bool(covered[:size].all()) and total - count == size
    return Triangular(rows, size, proper=proper)
