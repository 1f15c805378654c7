"""Triangular algebra on stacks of matrices: LAPACK on each large one, NumPy across small ones."""

from math import prod

import numpy as np
from scipy.linalg import blas, lapack

_LARGE = 48  # rows, from which a call to LAPACK for each matrix costs less than it saves


def cholesky(a: np.ndarray) -> np.ndarray:
    """Lower factors from lower triangles, with NaN where one is not positive definite."""
    if a.shape[-1] < _LARGE:
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            pass
    out = np.array(a, order="C")
    for matrix in out.reshape(-1, *a.shape[-2:]):
        if lapack.dpotrf(matrix.T, overwrite_a=True)[1]:
            matrix[:] = np.nan
    return out


def solve(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray:
    """Solve a x = b for triangular `a` of shape (..., k, k) and `b` of shape (..., k, p)."""
    size, x = a.shape[-1], np.empty(b.shape)
    if b.size and (size >= _LARGE or prod(b.shape[:-2]) <= size):
        for at in np.ndindex(b.shape[:-2]):
            flip = a[at].flags.c_contiguous  # BLAS reads such a matrix as its transpose, uncopied
            x[at] = blas.dtrsm(
                1.0, a[at].T if flip else a[at], b[at], lower=lower != flip, trans_a=flip
            )
        return x
    for i in range(size) if lower else range(size - 1, -1, -1):
        known = slice(0, i) if lower else slice(i + 1, size)
        rest = (a[..., i, None, known] @ x[..., known, :])[..., 0, :]
        x[..., i, :] = (b[..., i, :] - rest) / a[..., i, i, None]
    return x
