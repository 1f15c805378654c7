"""A SciPy sparse matrix that can multiply JAX arrays."""

from typing import Any

import jax
import numpy as np
from scipy import sparse


class SparseDesign(sparse.csr_array):
    """A CSR array for which `X @ w` also works on JAX values, without going dense."""

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, jax.Array):
            return super().__matmul__(other)
        if other.shape[:1] != self.shape[1:]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {other.shape}")
        rows = np.repeat(np.arange(self.shape[0]), np.diff(self.indptr))
        entries = self.data.reshape(-1, *[1] * (other.ndim - 1)) * other[self.indices.view()]
        return jax.ops.segment_sum(entries, rows, self.shape[0], indices_are_sorted=True)
