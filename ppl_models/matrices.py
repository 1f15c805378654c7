"""Operations on dense and sparse matrices that the models and the solvers both need."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

CHUNK = 2**20  # entries in a working array, which then takes 8 MB
SAFE_TO_SQUARE = 1e140  # between its inverse and it, sums of squares neither overflow nor underflow


def to_dense(matrix: Any) -> np.ndarray:
    """A sparse matrix as a NumPy array. A dense one is returned as it is."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def column_norms(matrix: Any) -> np.ndarray:
    """The length of each column; of a dense one also where its square overflows or underflows."""
    with np.errstate(over="ignore", under="ignore"):
        if sparse.issparse(matrix):
            return np.sqrt(matrix.multiply(matrix).sum(0))
        norms = np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    extreme = np.flatnonzero(~((norms > 1 / SAFE_TO_SQUARE) & (norms < SAFE_TO_SQUARE)))
    if len(extreme):
        norms[extreme] = np.hypot.reduce(matrix[:, extreme], 0, initial=0.0)
    return norms


def qr_triangle(chunks: Iterable[Any], columns: int) -> np.ndarray:
    """The square R of a QR factorisation of rows that come in dense or sparse chunks.

    Each chunk is factored beneath the triangle so far, which starts as zeros. The accuracy then
    does not depend on the order of rows of unlike size.
    """
    upper = np.zeros((columns, columns), order="F")
    for rows in chunks:
        if rows.shape[0]:
            upper = lapack.dtpqrt(0, qr_block(columns), upper, to_dense(rows), overwrite_a=True)[0]
    return upper


def qr_block(columns: int) -> int:
    """LAPACK's block size for QR. On a small matrix a larger one only wakes BLAS's threads."""
    return min(columns, 8 if columns < 200 else 32)


def nearly_full_columns(symmetric: Any) -> np.ndarray:
    """Which columns of a square CSC matrix are better kept out of a sparse factorisation.

    A minimum-degree ordering takes quadratic time on such columns, as on an intercept's. The limit
    grows as √size, like that of the AMD ordering, and spares small matrices altogether.
    """
    return np.diff(symmetric.indptr) > 500 + 20 * np.sqrt(symmetric.shape[0])
