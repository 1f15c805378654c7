"""The few operations that differ between NumPy and JAX, so that the algebra is written once.

NumPy evaluates many points at once with nothing to compile. JAX gives gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from scipy import sparse

from . import batched

_DENSE = 0.1  # a share of nonzeros at which XLA multiplies faster than it scatters


class Arrays(NamedTuple):
    xp: Any
    product: Callable[[sparse.csr_array, Any], Any]  # over the first axis of the second operand
    cholesky: Callable[[Any], Any]
    solve: Callable[..., Any]


def _numpy_product(matrix: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    flat = x.reshape(len(x), np.prod(x.shape[1:], dtype=int))
    return (matrix @ flat).reshape(matrix.shape[0], *x.shape[1:])


def _jax_product(matrix: sparse.csr_array, x: Any) -> Any:
    if matrix.nnz > _DENSE * matrix.shape[0] * matrix.shape[1]:
        return jnp.tensordot(matrix.toarray(), x, 1)
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    terms = matrix.data.reshape(-1, *[1] * (x.ndim - 1)) * x[matrix.indices]
    return jax.ops.segment_sum(terms, rows, matrix.shape[0], indices_are_sorted=True)


NUMPY = Arrays(np, _numpy_product, batched.cholesky, batched.solve)
JAX = Arrays(
    jnp,
    _jax_product,
    lambda a: jax.lax.linalg.cholesky(a, symmetrize_input=False),
    solve_triangular,
)


def summing(
    rows: np.ndarray, columns: np.ndarray, values: Any, shape: tuple[int, int]
) -> sparse.csr_array:
    """The sparse matrix with these entries, repeats added up."""
    return sparse.csr_array((np.broadcast_to(values, rows.shape), (rows, columns)), shape)
