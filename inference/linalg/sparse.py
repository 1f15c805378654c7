"""Many coordinates and sparse rows: a sparse factorisation of the precision."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse.linalg import splu

from ppl_models.graph import sparse_factor
from ppl_models.matrices import CHUNK, nearly_full_columns, to_dense

from .base import Factor, Plan, SingularError
from .qr import ByQR

SOLVE_LIMIT = 10**11  # entries of the factor, times the number of variances asked for
BORDER_LIMIT = 10**8  # coordinates, times the dense columns and constraints among them
_DENSE_INVERSE = 5000  # coordinates, up to which Σ is formed when it is asked for
_AFFORDABLE_QR = 1e12  # rows × columns²: about a minute
_ILL_CONDITIONED = 1e7  # a condition number of the precision that leaves nine digits
_SINGULAR = 1e13  # one that leaves three, which is all that rounding leaves of a null direction
_FEW_VARIANCES = 300  # up to which a solve for each is quicker than the inverse's diagonal


class SparseFactor(Factor):
    """The density ∝ exp(−½‖A z + b‖²), where each group of coordinates sums to zero.

    The constraints, one coordinate of each group, and columns that are nearly full form a dense
    border. SuperLU factors the rest, which is positive definite.
    """

    name = "sparse LU"

    def __init__(self, rows: sparse.csr_array, size: int, group: np.ndarray | None = None) -> None:
        self._rows, offsets = rows[:, :size], rows[:, size:].toarray()
        precision = sparse.csc_array(self._rows.T @ self._rows)
        diagonal = precision.diagonal()
        group = np.full(size, -1) if group is None else group
        members = np.flatnonzero(group >= 0)
        _, first, number, counts = np.unique(group[members], True, True, True)
        units = np.bincount(number, diagonal[members]) / counts  # keeps the border well scaled
        units[units == 0] = 1.0
        weights = (units / np.sqrt(counts))[number]
        sums = sparse.csc_array((weights, (members, number)), (size, len(counts)))
        full = nearly_full_columns(precision)
        full[members[first]] = True
        self._edge, self._inner = np.flatnonzero(full), np.flatnonzero(~full)
        if size * (len(self._edge) + len(counts)) > BORDER_LIMIT:
            raise ValueError(
                f"{size:,} coordinates with {len(self._edge):,} dense columns or graph components "
                f"are past the limit of {BORDER_LIMIT:,} for their product. Fit fewer at a time."
            )
        if not (diagonal[self._inner] > 0).all():
            raise SingularError(1.0 * ((diagonal == 0) & ~full))

        inner = precision[self._inner]
        self._lu = _factor(inner[:, self._inner], self._inner, size)
        pivots = self._lu.U.diagonal()[self._lu.perm_c]
        self._border = sparse.hstack([inner[:, self._edge], sums[self._inner]]).toarray()
        self._through = self._lu.solve(self._border)
        corner = sparse.block_array(
            [[precision[self._edge][:, self._edge], sums[self._edge]], [sums[self._edge].T, None]]
        )
        schur = corner.toarray() - self._border.T @ self._through
        sign, log_det = np.linalg.slogdet(schur)
        if not (sign == (-1) ** len(counts) and (pivots > 0).all()):
            raise SingularError(self._weakest(pivots / diagonal[self._inner], size, sign))
        self._corner = lu_factor(schur)
        self.log_det = float(np.log(pivots).sum() + log_det - 2 * np.log(units).sum())

        # Inverse iteration on the unit-diagonal precision: how many digits squaring has cost.
        scale = np.sqrt(diagonal)[:, None]
        vector = np.random.default_rng(0).standard_normal((size, 1))
        for _ in range(2):
            vector = scale * self._solve(scale * vector / np.linalg.norm(vector))
        self.condition = float(np.linalg.norm(vector))
        if not self.condition < _SINGULAR:
            raise SingularError(vector[:, 0])
        self.mean = np.zeros((size, offsets.shape[1]))
        for _ in range(3):  # the later rounds refine it from true residuals
            self.mean -= self._solve(self._rows.T @ (self._rows @ self.mean + offsets))

    def _weakest(self, ratios: np.ndarray, size: int, sign: float) -> np.ndarray:
        direction = np.zeros(size)
        direction[self._inner[ratios.argmin()] if ratios.min() < 1 / _SINGULAR else self._edge] = 1
        return direction

    def _solve(self, right: np.ndarray) -> np.ndarray:
        """Σ @ right."""
        inner = self._lu.solve(right[self._inner])
        border = -self._border.T @ inner
        border[: len(self._edge)] += right[self._edge]
        border = lu_solve(self._corner, border, check_finite=False)
        out = np.empty(right.shape)
        out[self._inner] = inner - self._through @ border
        out[self._edge] = border[: len(self._edge)]
        return out

    @cached_property
    def _covariance(self) -> np.ndarray:
        return self._solve(np.eye(len(self.mean)))

    def cov_factors(self, rows: Any) -> tuple[Any, np.ndarray]:
        if len(self.mean) <= _DENSE_INVERSE:
            return to_dense(rows), rows @ self._covariance
        return to_dense(rows), self._solve(to_dense(rows).T).T

    def variance(self, rows: Any) -> np.ndarray:
        if len(self.mean) <= _DENSE_INVERSE or rows.shape[0] < _FEW_VARIANCES:
            return np.maximum(super().variance(rows), 0.0)
        rows = sparse.csr_array(rows)
        inner = rows[:, self._inner]
        sums = np.flatnonzero(np.diff(inner.indptr) > 1)
        if len(sums) * self._lu.nnz > SOLVE_LIMIT:
            raise ValueError(
                f"{len(sums):,} exact variances on a factor of {self._lu.nnz:,} entries are past "
                f"the limit of {SOLVE_LIMIT:.0e} for their product. Use .sample(n) for them."
            )
        # A row with one coordinate outside the border needs only the diagonal of the inverse.
        border = inner @ self._through
        border[:, : len(self._edge)] -= rows[:, self._edge].toarray()
        found = (border * lu_solve(self._corner, border.T).T).sum(1)
        if len(sums) < rows.shape[0]:
            found += inner**2 @ self._inverse_diagonal
        found[sums] = super().variance(rows[sums])
        return np.maximum(found, 0.0)

    @cached_property
    def _inverse_diagonal(self) -> np.ndarray:
        return _takahashi(self._lu.L.sorted_indices(), self._lu.U.diagonal())[self._lu.perm_c]

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Σ Aᵀε has covariance Σ AᵀA Σ = Σ."""
        count = self._rows.shape[0]
        out, step = np.empty((n, len(self.mean))), max(4 * CHUNK // count, 1)
        for part in np.split(out, range(step, n, step)):
            part[:] = self._solve(self._rows.T @ rng.standard_normal((len(part), count)).T).T
        return out


def _takahashi(lower: Any, pivots: np.ndarray) -> np.ndarray:
    """The diagonal of (L D Lᵀ)⁻¹, from the root of the elimination tree down."""
    size, starts = len(pivots), lower.indptr.tolist()
    below = [lower.indices[starts[j] + 1 : starts[j + 1]] for j in range(size)]
    children: list[list[int]] = [[] for _ in range(size + 1)]
    for j in range(size):
        for child in children[j]:  # an entry that underflowed is missing from the stored pattern
            at = below[j].searchsorted(inherited := below[child][1:])
            if len(at) and (at[-1] == len(below[j]) or (below[j][at] != inherited).any()):
                below[j] = np.union1d(below[j], inherited)
        children[below[j][0] if len(below[j]) else size].append(j)

    diagonal = np.empty(size)
    waiting = [(root, np.zeros((0, 0))) for root in children[size]]
    while waiting:
        j, later = waiting.pop()  # the inverse on the rows below j
        column, stored = np.zeros(len(later)), slice(starts[j] + 1, starts[j + 1])
        column[below[j].searchsorted(lower.indices[stored])] = lower.data[stored]
        across = -(later @ column)
        diagonal[j] = 1 / pivots[j] - column @ across
        if children[j]:
            front = np.empty((len(later) + 1,) * 2)
            front[0, 0], front[0, 1:], front[1:, 0], front[1:, 1:] = (
                diagonal[j],
                across,
                across,
                later,
            )
            for child in sorted(children[j], key=lambda c: -len(below[c])):
                at = below[j].searchsorted(below[child], side="right")
                waiting.append((child, front if len(at) == len(front) else front[at[:, None], at]))
    return diagonal


def _factor(matrix: Any, coordinates: np.ndarray, size: int) -> Any:
    try:
        return sparse_factor(matrix)
    except RuntimeError:  # exactly singular; a shifted copy shows where, for the error message
        shifted = splu((matrix + sparse.diags_array(1e-9 * matrix.diagonal())).tocsc())
        direction = np.zeros(size)
        direction[coordinates] = shifted.solve(np.cos(np.arange(len(coordinates))))
        raise SingularError(direction) from None


class BySparseLU(Plan):
    """The plan for a large graph or field, and for groups of coordinates that sum to zero."""

    name = "sparse LU"

    def factor(self, phi: np.ndarray | None = None) -> Factor:
        system = self.system.at(phi)
        # A dense QR can rescue ill-conditioned rows once, but not for each φ of a sampler.
        rescue = (
            self.system.is_constant and system.zero_sum is None and system.qr_work < _AFFORDABLE_QR
        )
        try:
            found = SparseFactor(system.matrix, system.size, system.zero_sum)
        except SingularError:
            if not rescue:
                raise
            return ByQR(system).factor()
        return ByQR(system).factor() if rescue and found.condition >= _ILL_CONDITIONED else found
