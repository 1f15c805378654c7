"""The square-root form: whitened rows are compressed to the triangular factor of their stack."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas, cho_solve, lapack, solve_triangular

from ppl_models.matrices import SAFE_TO_SQUARE, qr_triangle, to_dense

from .base import Factor, SingularError

DENSE_LIMIT = 15_000  # coordinates; the factor alone then takes 1.8 GB
_IN_CACHE = 2**17  # entries of a chunk of rows
_GRAM_PAYS = 10**6  # rows × columns², below which QR is as quick as XᵀX and its checks
_FAR_FROM_ZERO = 1e3  # the columns' mean² / variance, summed, that costs XᵀX three digits
RANK = 1e-14  # a reciprocal condition number that rounding alone can give a singular matrix
_SAFE_GRAM = 1e-5  # the least eigenvalue of a unit-diagonal Gram matrix that keeps 11 digits

Chunk = Callable[[slice], np.ndarray]


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """left @ right in SciPy's BLAS, for a loop that also calls its LAPACK. Neither is copied."""
    if not (left.size and right.size):
        return np.zeros((len(left), right.shape[1]))
    turned = right.flags.f_contiguous, left.flags.f_contiguous
    first, second = right if turned[0] else right.T, left if turned[1] else left.T
    return blas.dgemm(1.0, first, second, trans_a=turned[0], trans_b=turned[1]).T


def inverse_and_root(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of a positive definite matrix and its lower Cholesky factor, or a LinAlgError."""
    root, failed = lapack.dpotrf(matrix.T, lower=True)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    half = lapack.dpotri(root, lower=True)[0]
    inverse = np.add(half, half.T, order="C")
    inverse.flat[:: len(inverse) + 1] /= 2
    return inverse, root


def triangularize(rows: Any) -> np.ndarray:
    """The square upper triangular R with RᵀR = rowsᵀ rows."""
    return compress_matrix(rows, 1)


def compress(
    chunk: Chunk,
    rows: int,
    columns: int,
    targets: int = 1,
    gram: Callable[[], np.ndarray] | None = None,
) -> np.ndarray:
    """Triangularize rows that are made a slice at a time, so that they never exist whole.

    The last `targets` columns are separate right-hand sides. The last row of the result holds
    the norm of each one's least-squares residual. `gram` is a faster way to the rows' Gram matrix.
    """
    step = max(_IN_CACHE // columns, 2 * columns)

    def chunks() -> Iterator[np.ndarray]:
        return (chunk(slice(start, min(start + step, rows))) for start in range(0, rows, step))

    size = columns - targets
    if size and rows > 4 * columns and rows * columns**2 > _GRAM_PAYS:
        factor = _by_centred_gram(chunks, chunk(slice(0, min(rows, 64))), size, gram)
        if factor is not None:
            return factor
    return householder(chunks(), columns, targets)


def householder(chunks: Any, columns: int, targets: int) -> np.ndarray:
    """The factor of `compress`, by QR."""
    factor = qr_triangle(chunks, columns)
    size = columns - targets
    factor[size, size:] = np.linalg.norm(factor[size:, size:], axis=0)
    return factor[: size + 1]


def _by_centred_gram(
    chunks: Callable[[], Iterator[np.ndarray]], head: np.ndarray, size: int, gram: Any
) -> np.ndarray | None:
    """Columns far from zero are nearly parallel, so take the steadiest out of the rest."""
    with np.errstate(all="ignore"):
        mean = head.mean(0)
        steadiness = np.nan_to_num(mean[:size] ** 2 / head[:, :size].var(0), posinf=1e30)
        pivot = int(steadiness.argmax())
        if steadiness[np.arange(size) != pivot].sum() < _FAR_FROM_ZERO:
            return _by_gram(chunks, size, gram)
        shift = np.where(np.arange(len(mean)) == pivot, 0.0, mean / mean[pivot])

    def centred() -> Iterator[np.ndarray]:
        for rows in chunks():
            base = rows[:, pivot, None]
            yield rows - (base[0] if (base == base[0]).all() else base) * shift

    factor = _by_gram(centred, size)
    if factor is not None:
        top = factor[:-1] + factor[:-1, pivot, None] * shift
        factor[:-1] = householder([top], len(shift), len(shift) - size)[:-1]
    return factor


def _by_gram(
    chunks: Callable[[], Iterator[np.ndarray]], size: int, whole: Any = None
) -> np.ndarray | None:
    """The same factor at the cost of XᵀX, or None where squaring would lose digits."""
    with np.errstate(all="ignore"):
        gram: Any = whole() if whole else sum(rows.T @ rows for rows in chunks())
        norms = np.sqrt(np.diag(gram))
        if not np.all(
            (norms < SAFE_TO_SQUARE)
            & ((norms > 1 / SAFE_TO_SQUARE) | (np.arange(len(norms)) >= size))
        ):
            return None
        norms[norms == 0] = 1.0
        gram /= norms
        gram /= norms[:, None]
        try:
            upper = np.linalg.cholesky(gram[:size, :size]).T
        except np.linalg.LinAlgError:
            return None
        smallest = _least_eigenvalue(upper)
        if not smallest > _SAFE_GRAM:
            return None

    def half(right: np.ndarray) -> np.ndarray:
        return solve_triangular(upper, right, trans="T", check_finite=False)

    projected = half(gram[:size, size:])
    left = np.diag(gram)[size:] - (projected**2).sum(0)
    solution = solve_triangular(upper, projected, check_finite=False)
    if (left * np.sqrt(smallest) < _SAFE_GRAM * (1 + (solution**2).sum(0))).any():
        # A close fit: the Gram formula cancels, so take one more step from the true residuals.
        weights = np.vstack([-solution, np.eye(len(left))]) / norms[:, None]
        cross, left = np.zeros_like(projected), np.zeros_like(left)
        for rows in chunks():
            residual = rows @ weights
            cross += rows[:, :size].T @ residual
            left += np.einsum("ij,ij->j", residual, residual)
        correction = half(cross / norms[:size, None])
        projected, left = upper @ solution + correction, left - (correction**2).sum(0)
    last = np.concatenate([np.zeros(size), np.sqrt(np.maximum(left, 0))])
    return np.vstack([np.hstack([upper, projected]), last]) * norms


def _least_eigenvalue(upper: np.ndarray) -> float:
    """Of upperᵀ upper, by inverse iteration."""
    vector = np.random.default_rng(0).standard_normal(len(upper))
    for _ in range(3):
        vector = cho_solve((upper, False), vector / np.linalg.norm(vector), check_finite=False)
    return float(1 / np.linalg.norm(vector))


def require_full_rank(upper: np.ndarray) -> None:
    """Raise, with the undetermined direction, if the columns are dependent to rounding error."""
    norms = np.linalg.norm(upper, axis=0)
    unit = upper / np.where(norms > 0, norms, 1.0)
    if len(unit) and not lapack.dtrcon(unit)[0] > RANK:
        pivots = np.abs(np.diag(unit))
        last = int(np.argmax(pivots <= max(pivots.min(), RANK)))
        direction = np.eye(1, len(unit), last)[0]
        direction[:last] = -solve_triangular(unit[:last, :last], unit[:last, last])
        raise SingularError(direction)


class Triangular(Factor):
    """The density ∝ exp(−½‖A z + b‖²), from the rows [A b], by QR.

    Rounding moves the answer by about 10⁻¹⁶ sds times the condition number, whether or not the
    prior is proper. Only a caller that bounds the error in another way may leave out the `check`.
    """

    name = "QR"

    def __init__(self, rows: list[Any], size: int, *, check: bool = True) -> None:
        columns = rows[0].shape[1]
        short = [
            to_dense(r) if r.shape[0] <= 2 * columns else compress_matrix(r, columns - size)
            for r in rows
        ]
        factor = householder([np.vstack(short)], columns, columns - size)
        self._upper = np.asfortranarray(factor[:size, :size])
        if check:
            require_full_rank(self._upper)
        self.mean = -self._solve(factor[:size, size:])
        self.log_det = 2 * float(np.log(np.abs(np.diag(self._upper))).sum())

    def _solve(self, right: np.ndarray, trans: str = "N") -> np.ndarray:
        return solve_triangular(self._upper, right, trans=trans, check_finite=False)

    def cov_factors(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        root = self._solve(to_dense(rows).T, "T").T
        return root, root

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self._solve(rng.standard_normal((n, len(self.mean))).T).T


def compress_matrix(rows: Any, targets: int) -> np.ndarray:
    """`compress` for rows that exist already."""
    rows = rows.tocsr() if sparse.issparse(rows) else rows
    return compress(lambda part: to_dense(rows[part]), rows.shape[0], rows.shape[1], targets)
