"""What every factorisation of a Gaussian offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy import sparse

CHUNK = 2**20  # entries in a working array


class SingularError(ArithmeticError):
    """The rows do not determine this direction."""

    def __init__(self, direction: np.ndarray) -> None:
        super().__init__(direction)
        self.direction = direction


def to_dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


class Gaussian(ABC):
    """N(mean, Σ). Several columns of `mean` share the one Σ."""

    name: str
    mean: np.ndarray  # (size, targets)
    log_det: float  # of the precision

    @abstractmethod
    def cov_factors(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """U and V with U Vᵀ = rows Σ rowsᵀ, for dense or sparse rows."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Draws from N(0, Σ), of shape (n, size)."""

    def cov(self, rows: Any) -> np.ndarray:
        left, right = self.cov_factors(rows)
        product = left @ right.T
        return product if left is right else (product + product.T) / 2

    def variance(self, rows: Any) -> np.ndarray:
        """The diagonal of `cov`, in bounded memory."""
        step = max(CHUNK // max(len(self.mean), 1), 16)
        parts = (
            self.cov_factors(rows[start : start + step]) for start in range(0, rows.shape[0], step)
        )
        return np.concatenate([np.zeros(0), *(np.einsum("ij,ij->i", *part) for part in parts)])
