"""The rows of a system as a map at many φ, with its full columns dense and the others sparse."""

import numpy as np
from scipy import sparse

from .arrays import NUMPY, summing
from .system import System

_FULL = 0.15  # a share of nonzeros from which BLAS multiplies a column faster than SciPy does


class MixedRows:
    """The map z ↦ A(φ) z + b(φ). Arrays have a last axis for the batch."""

    def __init__(self, system: System) -> None:
        self.coefficient, self.coordinate = system.coefficient, system.coordinate
        self.system, matrix, count = system, system.matrix, len(system.coordinate)
        is_full = np.bincount(matrix.indices, minlength=count) > _FULL * system.height
        self._full, self._thin = np.flatnonzero(is_full), np.flatnonzero(~is_full)
        self._dense, self._sparse = matrix[:, self._full].toarray(), matrix[:, self._thin]
        self._transposed = self._sparse.T
        shape = (system.size + 1, count)
        self._by_coordinate = summing(self.coordinate, np.arange(count), 1.0, shape)[:-1]

    def __call__(self, phi: np.ndarray, z: np.ndarray) -> np.ndarray:
        monomials = self.system.monomials_at(NUMPY, phi, z)
        rows = self._sparse @ monomials[self._thin]
        if len(self._full):
            rows += self._dense @ monomials[self._full]
        return rows

    def transposed(self, phi: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A(φ)ᵀ rows."""
        return self.by_coordinate(phi, self.by_monomial(rows))

    def by_monomial(self, rows: np.ndarray) -> np.ndarray:
        """Mᵀ rows, where M is the matrix over the monomials."""
        found = np.empty((len(self.coordinate), rows.shape[1]))
        found[self._full], found[self._thin] = self._dense.T @ rows, self._transposed @ rows
        return found

    def by_coordinate(self, phi: np.ndarray, by_monomial: np.ndarray) -> np.ndarray:
        """A(φ)ᵀ rows, from Mᵀ rows."""
        return self._by_coordinate @ (phi[self.coefficient] * by_monomial)

    def gram(self, weights: np.ndarray) -> sparse.coo_array:
        """Mᵀ diag(weights) M."""
        full, thin, weighted = self._full, self._thin, weights[:, None] * self._dense
        within = (self._transposed.multiply(weights).tocsr() @ self._sparse).tocoo()
        beside = self.by_monomial(weighted)
        a, b = np.nonzero(beside)
        values, mirrored = beside[a, b], np.isin(a, thin)
        rows = np.concatenate([thin[within.row], a, full[b[mirrored]]])
        others = np.concatenate([thin[within.col], full[b], a[mirrored]])
        entries = np.concatenate([within.data, values, values[mirrored]])
        return sparse.coo_array((entries, (rows, others)), (len(self.coordinate),) * 2)
