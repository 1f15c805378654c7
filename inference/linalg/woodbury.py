"""Fewer rows than coefficients: Woodbury's identity in an orthogonal form, with no d × d array.

The prior is z = m + F t with t ~ N(0, I). The data see t only through the span Q of their rows,
so a small problem is solved there, and t keeps its prior everywhere else.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from ppl_models.matrices import CHUNK, to_dense

from .arrays import Arrays, summing
from .base import Factor, Plan, SingularError
from .dense import RANK, Triangular, compress_matrix, require_full_rank
from .qr import ByQR

_DENSE_PRIOR_LIMIT = 5000  # coordinates, up to which a correlated prior is inverted: 200 MB
_SHALLOW = 8  # parents of a coordinate, and levels of a hierarchy, up to which F stays sparse
_CANCELLED = 1e-3  # of the prior variance: a smaller remainder has lost three digits


class Prior(NamedTuple):
    mean: np.ndarray  # (size, targets)
    factor: Any  # F, dense or sparse
    log_det: float  # of the precision


def generative(rows: sparse.csr_array, size: int) -> Prior | None:
    """Prior rows as a mean and a factor, or None if they are improper or costly to invert."""
    if rows.shape[0] < size:
        return None
    square, diagonal = rows[:, :size], rows.diagonal()[:size]
    if rows.shape[0] == size and diagonal.all() and square.nnz <= _SHALLOW * size:
        # Each site given its parents: a shallow hierarchy has a short Neumann series.
        inverse = sparse.diags_array(1 / diagonal, format="csr")
        step = -(inverse @ (square - sparse.diags_array(diagonal)))
        factor = term = inverse
        for _ in range(_SHALLOW):
            term = step @ term
            if not term.nnz:
                log_det = 2 * np.log(np.abs(diagonal)).sum()
                return Prior(-(factor @ rows[:, size:].toarray()), factor, log_det)
            factor = factor + term
    if size > _DENSE_PRIOR_LIMIT:
        return None
    full = compress_matrix(rows, rows.shape[1] - size)[:size]
    try:
        require_full_rank(full[:, :size])
    except SingularError:
        return None
    factor = solve_triangular(full[:, :size], np.eye(size))
    return Prior(-factor @ full[:, size:], factor, 2 * np.log(np.abs(np.diag(full))).sum())


class Woodbury(Factor):
    name = "Woodbury"

    def __init__(self, prior: Prior, rows: np.ndarray) -> None:
        size, count = len(prior.mean), len(rows)
        self._factor = prior.factor
        expected = np.einsum("ij,jk->ik", rows[:, :size], prior.mean)
        offset = expected + rows[:, size:]
        if (RANK * np.abs(expected) > 1 + np.abs(rows[:, size:])).any():  # the data are rounded off
            raise SingularError(np.abs(rows[:, :size]).max(0) * np.abs(prior.mean).max(1))
        seen = np.empty((count, size))
        for start in range(0, count, 16):  # a few rows at a time stay in the cache
            seen[start : start + 16] = rows[start : start + 16, :size] @ prior.factor
        # Householder QR keeps the digits of small rows only if the large ones come first.
        squares = np.einsum("ij,ij->j", seen, seen)
        self._order = np.argsort(-squares, kind="stable")
        for row in seen:
            row[:] = row[self._order]
        self._packed, self._block, _ = lapack.dgeqrt(min(count, 32), seen.T, overwrite_a=True)
        # A pivot has the rounding error of its column, which must not rival it or the noise.
        lost = np.hypot(np.diag(self._packed), 1) < RANK * np.sqrt(squares[self._order[:count]])
        if lost.any():
            raise SingularError(np.eye(1, size, self._order[lost.argmax()])[0])
        small = np.hstack([np.triu(self._packed[:count]).T, offset])
        self._small = Triangular([small, np.eye(count, small.shape[1])], count, check=False)
        self.mean = prior.mean + self._lift(self._small.mean, np.zeros(prior.mean.shape))
        self.log_det = prior.log_det + self._small.log_det

    def _rotate(self, columns: np.ndarray, trans: str) -> np.ndarray:
        return lapack.dgemqrt(self._packed, self._block, columns, trans=trans)[0]

    def _lift(self, seen: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """From coordinates in the span of the data, and those outside it, to z."""
        rest[: len(seen)] = seen
        t = np.empty_like(rest)
        t[self._order] = self._rotate(rest, "N")
        return self._factor @ t

    def cov_factors(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        count = len(self._small.mean)
        root = self._rotate(to_dense(rows @ self._factor).T[self._order], "T").T
        root[:, :count] = self._small.cov_factors(root[:, :count])[0]
        return root, root

    @cached_property
    def _span(self) -> np.ndarray:
        """F Q."""
        count = len(self._small.mean)
        return self._lift(np.eye(count), np.zeros((len(self.mean), count)))

    def variance(self, rows: Any) -> np.ndarray:
        """The prior variance less what the data explain; by factors only where that cancels."""
        step = rows.shape[0] if sparse.issparse(rows) else max(CHUNK // len(self.mean), 1)
        if rows.shape[0] > max(step, 1):
            starts = range(0, rows.shape[0], step)
            return np.concatenate([self.variance(rows[s : s + step]) for s in starts])
        before = np.asarray(((rows @ self._factor) ** 2).sum(1))
        seen = rows @ self._span
        outside = before - (seen**2).sum(1)
        found = outside + self._small.variance(seen)
        delicate = np.flatnonzero(found < _CANCELLED * before)
        found[delicate] = super().variance(rows[delicate])
        return found

    def noise(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self._lift(self._small.noise(rng, n).T, rng.standard_normal((n, len(self.mean))).T).T


class ByWoodbury(Plan):
    """The plan for a prior that is cheap to invert, and few other rows."""

    name = "Woodbury"
    differentiable = True

    def factor(self, phi: np.ndarray | None = None) -> Factor:
        system = self.system.at(phi)
        if self.constant_prior is not None:
            data = [to_dense(block) for block in system.data]
            return Woodbury(self.constant_prior, data[0] if len(data) == 1 else np.vstack(data))
        if len(self._other_rows) >= system.size:  # the data then span every direction
            return ByQR(system).factor()
        prior = generative(system.matrix[self.own_rows], system.size)
        if prior is None:
            raise SingularError(1.0 * (system.matrix[self.own_rows].diagonal() == 0))
        return Woodbury(prior, system.matrix[self._other_rows].toarray())

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        xp, size, count, batch = on.xp, self.system.size, len(self._other_rows), phi.shape[1]
        phi = phi[: self._rest.shape[1]]
        weight, offset = on.product(self._own, phi).reshape(2, size, batch).mT
        rows = on.product(self._rest, phi).T.reshape(batch, count, size + 1)
        seen = rows[..., :-1] / weight[:, None]
        gap = rows[..., -1:] - seen @ offset[..., None]
        order = xp.argsort(-xp.einsum("bij,bij->bj", seen, seen), axis=1)  # as in `Woodbury`
        identity = xp.broadcast_to(xp.eye(count), (batch, count, count))
        stack = xp.concatenate([seen.mT[xp.arange(batch)[:, None], order], identity], 1)
        if rng is None:
            upper = xp.linalg.qr(stack, mode="r")
        else:
            reflectors, factors = np.linalg.qr(stack, mode="raw")
            upper = np.triu(reflectors.mT[:, :count])
        log_det = xp.log(xp.abs(weight)).sum(1) + xp.log(xp.abs(xp.diagonal(upper, 0, 1, 2))).sum(1)
        fixed = -on.solve(upper.mT, gap, lower=True)[..., 0]
        energy = (fixed**2).sum(1) + 2 * log_det
        if rng is None:
            return energy, None
        # The data fix t and the noise within the span of the stack, and leave them free outside it.
        both = _times_q(reflectors, factors, np.hstack([fixed, rng.standard_normal((batch, size))]))
        t = np.empty((batch, size))
        np.put_along_axis(t, order, both[:, :size], 1)
        return energy, ((t - offset) / weight).T

    def loses_digits(self, phi: np.ndarray) -> bool:
        try:
            self.factor(phi)
        except SingularError:
            return True
        return False

    @property
    def width(self) -> int:
        return len(self._other_rows) * self.system.height

    @property
    def dense_work(self) -> int:
        return 3 * len(self._other_rows) * self.width

    @cached_property
    def constant_prior(self) -> Prior | None:
        """The prior of a constant system, if it is cheap to invert. `factor` takes any such."""
        system = self.system
        return generative(system.stacked(system.prior), system.size) if system.is_constant else None

    @cached_property
    def own_rows(self) -> np.ndarray | None:
        """For each coordinate a row that reads it alone, if all have one, as `integrate` needs.

        Such a row has just one monomial with a coordinate, since several may cancel at some φ.
        Of two rows the heavier is taken, since a compressed one may hold only rounding error.
        """
        system, size = self.system, self.system.size
        latent = np.flatnonzero(system.coordinate < size)
        pattern = system.matrix[:, latent]
        alone = np.flatnonzero(np.diff(pattern.indptr) == 1)
        alone = alone[np.argsort(-np.abs(pattern.data[pattern.indptr[alone]]), kind="stable")]
        monomial = latent[pattern.indices[pattern.indptr[alone]]]
        safe = ~np.broadcast_to(system.may_vanish, system.coordinate.shape)[monomial]
        columns, first = np.unique(system.coordinate[monomial[safe]], return_index=True)
        return alone[safe][first] if len(columns) == size else None

    @cached_property
    def _other_rows(self) -> np.ndarray:
        assert self.own_rows is not None
        return np.setdiff1d(np.arange(self.system.height), self.own_rows)

    @cached_property
    def _rest(self) -> sparse.csr_array:
        return self.system.densifier(self._other_rows)

    @cached_property
    def _own(self) -> sparse.csr_array:
        """The map from φ to each coordinate's weight in its own row, and then to their offsets."""
        system, entries = self.system, self.system.matrix[self.own_rows].tocoo()
        rows = entries.row + (system.coordinate[entries.col] == system.size) * system.size
        shape = (2 * system.size, self._rest.shape[1])
        return summing(rows, system.coefficient[entries.col], entries.data, shape)


def _times_q(reflectors: np.ndarray, factors: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Q x for each of a batch of QR factorisations in NumPy's raw form. It overwrites x."""
    for k in range(factors.shape[1])[::-1]:
        tail = reflectors[:, k, k + 1 :]
        step = factors[:, k] * (x[:, k] + np.einsum("bi,bi->b", tail, x[:, k + 1 :]))
        x[:, k] -= step
        x[:, k + 1 :] -= step[:, None] * tail
    return x
