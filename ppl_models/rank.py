"""Find the columns of a design matrix that are combinations of the others.

The columns get unit length, and are factored twice, with a tiny ridge and with twice that ridge.
The pivot of a redundant column is all ridge and doubles. Any other pivot stays as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import cho_solve, lapack

from .graph import sparse_factor
from .matrices import CHUNK, column_norms, nearly_full_columns, qr_block, qr_triangle

# Each ridge lies well above the rounding error of its factorisation. The first is also below
# 2e-10, the least singular value of NIST's hardest certified problem, which has full rank.
_QR_RIDGE = 1e-11
_GRAM_RIDGE = 1e-6
_QUICK_QR = 4e9  # rows × columns²: a fraction of a second, so sparsity is not worth using
_AFFORDABLE_QR = 1e12  # rows × columns²: about a minute
_SPARSE_SHARE = 0.1  # of entries that are not zero; above it the Gram matrix is as good as dense
_REGULAR = 1e3 * _QR_RIDGE  # an inverse condition number at which no pivot would feel the ridge
_LEAST_SPREAD = 4e-14  # of a column's size; a factorisation takes no less for a regular column
_SPREAD_BY_ROW = 2e-16  # times the root of the rows, as if compressing each one rounded it
_REFINEMENTS = 12  # each leaves under a tenth of a direction that is three ridges long
_NEARLY_CONSTANT = 0.99  # a cosine with the intercept at which squaring loses two digits


def least_spread(rows: float) -> float:
    """A column's sd over its size, below which it counts as constant over this many rows."""
    return max(_LEAST_SPREAD, _SPREAD_BY_ROW * np.sqrt(rows))


def redundant_columns(matrix: Any, lead: int | None, rows: float) -> tuple[np.ndarray, np.ndarray]:
    """Which columns are redundant, and for those the length below which rounding hides them.

    Of several dependent columns the later ones count as redundant. The column `lead`, which is
    the intercept's, counts as the first. The matrix may be compressed from more `rows`.
    """
    norms = column_norms(matrix)
    used = np.flatnonzero(norms)
    used = used[np.argsort(used != lead, kind="stable")]
    redundant, hidden = norms == 0, np.zeros(len(norms))
    if not len(used):
        return redundant, hidden
    if len(used) == len(norms) and _is_plainly_regular(matrix, norms):
        return redundant, hidden
    if sparse.issparse(matrix):
        unit = sparse.csr_array(matrix[:, used] @ sparse.diags_array(1 / norms[used]))
    else:
        unit = matrix[:, used] / norms[used]

    work, found = unit.shape[0] * len(used) ** 2, None
    if (
        sparse.issparse(unit)
        and work > _QUICK_QR
        and unit.nnz < _SPARSE_SHARE * np.prod(unit.shape)
    ):
        gram = _Gram(unit, used[0] == lead)
        found = _doubling(gram.pivots, _GRAM_RIDGE)
        if found[0].any() and work >= _AFFORDABLE_QR:
            gram.require_dependent(found[0])
    if found is None or (found[0].any() and work < _AFFORDABLE_QR):
        step = max(CHUNK // len(used), len(used))
        upper = qr_triangle((unit[i : i + step] for i in range(0, unit.shape[0], step)), len(used))
        if _is_plainly_regular(upper, 1.0):
            return redundant, hidden
        units = np.full(len(used), least_spread(rows) / _QR_RIDGE)
        if used[0] == lead:  # each column's ridge follows its spread, so that no origin matters
            units = np.maximum(column_norms(upper[1:]), units)
        doubles, pivots = _doubling(partial(_qr_pivots, upper / units), _QR_RIDGE)
        found = doubles, np.maximum(pivots * units, _QR_RIDGE)
    redundant[used], hidden[used] = found[0], found[1] * norms[used]
    return redundant, hidden


def _is_plainly_regular(matrix: Any, norms: Any) -> bool:
    """Whether the matrix is a triangle, as compressed rows are, and far from any dependence."""
    size = matrix.shape[1]
    if sparse.issparse(matrix) or not size <= len(matrix) <= size + 1 or np.tril(matrix, -1).any():
        return False
    return lapack.dtrcon(matrix[:size] / norms)[0] > _REGULAR


def _doubling(pivots: Callable[[float], np.ndarray], ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Which pivots follow the ridge, and all the pivots."""
    first = pivots(ridge)
    return pivots(2 * ridge) > np.sqrt(2) * first, first


def _qr_pivots(upper: np.ndarray, ridge: float) -> np.ndarray:
    size = len(upper)
    return np.abs(np.diag(lapack.dtpqrt(size, qr_block(size), ridge * np.eye(size), upper)[0]))


class _Gram:
    """The normal equations of unit columns, with those that would fill them in last."""

    def __init__(self, unit: sparse.csr_array, has_intercept: bool) -> None:
        self._lengths = np.ones(unit.shape[1])
        if has_intercept:
            # A full column far from zero is nearly the intercept's; squaring would lose the rest.
            ones = unit[:, [0]]
            along = (unit.T @ ones).toarray()[:, 0]
            along[0] = 0.0
            along[np.abs(along) < _NEARLY_CONSTANT] = 0.0
            unit = unit - ones @ sparse.csr_array(along[None])
            self._lengths = np.maximum(column_norms(unit), _QR_RIDGE / _GRAM_RIDGE)
            unit = unit @ sparse.diags_array(1 / self._lengths)
        self._unit, self._gram = unit, sparse.csc_array(unit.T @ unit)
        full = nearly_full_columns(self._gram)
        self._inner, self._edge = np.flatnonzero(~full), np.flatnonzero(full)

    def pivots(self, ridge: float) -> np.ndarray:
        (factor, _, lower), found = self._factored(ridge), np.empty(len(self._lengths))
        found[self._inner] = np.sqrt(np.abs(factor.U.diagonal()[factor.perm_c]))
        found[self._edge] = np.diag(lower)
        return found

    def require_dependent(self, redundant: np.ndarray) -> None:
        """Refuse unless the other columns cancel a random mix of these, in true residuals."""
        factor, solved, lower = self._factored(_GRAM_RIDGE)
        mix = np.random.default_rng(0).uniform(1, 2, len(redundant)) * redundant * self._lengths
        for _ in range(_REFINEMENTS):
            slope = self._unit.T @ (self._unit @ mix)
            inner = slope[self._inner]
            outer = cho_solve((lower, True), slope[self._edge] - solved.T @ inner)
            mix[self._inner] -= factor.solve(inner) - solved @ outer
            mix[self._edge] -= outer
        if np.linalg.norm(self._unit @ mix) > _QR_RIDGE:
            raise ValueError(
                "X has a column that is a combination of the others to six digits but not exactly, "
                "which a sparse design this large cannot resolve. Centre any column that lies far "
                "from zero, drop the near copy, or give a prior."
            )

    def _factored(self, ridge: float) -> tuple[Any, np.ndarray, np.ndarray]:
        """The inner columns' factor, the edge solved by it, and the factor of what is left."""
        inner, edge = self._inner, self._edge
        ridged = self._gram + ridge**2 * sparse.eye_array(len(self._lengths), format="csc")
        factor, border = sparse_factor(ridged[inner][:, inner]), ridged[:, edge].toarray()
        solved = factor.solve(border[inner])
        return factor, solved, np.linalg.cholesky(border[edge] - border[inner].T @ solved)
