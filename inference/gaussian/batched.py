"""Triangular algebra on stacks of small matrices, where a loop over the stack would be slow."""

from __future__ import annotations

import numpy as np
from scipy.linalg import solve_triangular


def cholesky(a: np.ndarray) -> np.ndarray:
    """Lower factors, with NaN for each matrix that is not positive definite."""
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return np.full(a.shape, np.nan) if a.ndim == 2 else np.stack([cholesky(m) for m in a])


def solve(a: np.ndarray, b: np.ndarray, *, lower: bool) -> np.ndarray:
    """Solve a x = b for triangular `a` of shape (..., k, k) and `b` of shape (..., k, p)."""
    size = a.shape[-1]
    if a.size < 4 * size**2 and b.size and np.diagonal(a, 0, -1, -2).all():
        return solve_triangular(a, b, lower=lower, check_finite=False)
    x = np.empty(b.shape)
    for i in range(size) if lower else range(size - 1, -1, -1):
        known = slice(0, i) if lower else slice(i + 1, size)
        rest = (a[..., i, None, known] @ x[..., known, :])[..., 0, :]
        x[..., i, :] = (b[..., i, :] - rest) / a[..., i, i, None]
    return x
