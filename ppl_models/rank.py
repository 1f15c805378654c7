"""Find the columns of a design matrix that are combinations of the others.

The columns get unit length, and are factored twice, with a tiny ridge and with twice that ridge.
The pivot of a redundant column is all ridge and doubles. Any other pivot stays as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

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
        found = _doubling(_gram_pivots(unit, used[0] == lead), _GRAM_RIDGE)
    if found is None or (found[0].any() and work < _AFFORDABLE_QR):
        step = max(CHUNK // len(used), len(used))
        upper = qr_triangle((unit[i : i + step] for i in range(0, unit.shape[0], step)), len(used))
        if _is_plainly_regular(upper, 1.0):
            return redundant, hidden
        units = np.ones(len(used))
        if used[0] == lead:  # each column's ridge follows its spread, so that no origin matters
            units = np.maximum(column_norms(upper[1:]), least_spread(rows) / _QR_RIDGE)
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


def _gram_pivots(unit: sparse.csr_array, has_intercept: bool) -> Callable[[float], np.ndarray]:
    """The pivots from the normal equations, with the columns that would fill them in last."""
    if has_intercept:
        # A full column far from zero is nearly the intercept's, and squaring would lose the rest.
        ones = unit[:, [0]]
        along = (unit.T @ ones).toarray()[:, 0]
        along[0] = 0.0
        along[np.abs(along) < _NEARLY_CONSTANT] = 0.0
        unit = unit - ones @ sparse.csr_array(along[None])
        unit = unit @ sparse.diags_array(
            1 / np.maximum(column_norms(unit), _QR_RIDGE / _GRAM_RIDGE)
        )
    gram = sparse.csc_array(unit.T @ unit)
    full = nearly_full_columns(gram)
    inner, edge = np.flatnonzero(~full), np.flatnonzero(full)

    def pivots(ridge: float) -> np.ndarray:
        ridged = gram + ridge**2 * sparse.eye_array(len(full), format="csc")
        factor, squares = sparse_factor(ridged[inner][:, inner]), np.empty(len(full))
        squares[inner] = factor.U.diagonal()[factor.perm_c]
        if len(edge):
            border = ridged[:, edge].toarray()
            rest = border[edge] - border[inner].T @ factor.solve(border[inner])
            squares[edge] = np.diag(np.linalg.cholesky(rest)) ** 2
        return np.sqrt(np.abs(squares))

    return pivots
