"""Integrate z out of exp(−½‖A(φ) z + b(φ)‖²), for a batch of coefficient vectors φ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .arrays import NUMPY, Arrays, summing
from .base import SingularError
from .dense import require_full_rank, triangularize
from .elimination import Elimination
from .lanes import find_lanes

TAIL_LIMIT = 3000  # densely coupled coordinates
GRAM_LIMIT = 5 * 10**7  # pairs of monomials that share a row


class System(NamedTuple):
    """The residuals `matrix @ m`, where monomial k is φ[coefficient[k]] · z[coordinate[k]].

    The coordinate numbered `size` is the constant 1.
    """

    matrix: sparse.csr_array
    coefficient: np.ndarray
    coordinate: np.ndarray
    size: int

    def residuals(self, on: Arrays, phi: Any, z: Any) -> Any:
        """For φ of shape (coefficients, batch) and z of shape (size, batch)."""
        padded = on.xp.concatenate([z, on.xp.ones((1, z.shape[1]))])
        return on.product(self.matrix, phi[self.coefficient] * padded[self.coordinate])

    def at(self, phi: np.ndarray) -> sparse.csr_array:
        """The rows [A b] for one φ."""
        count = len(self.coordinate)
        return self.matrix @ summing(
            np.arange(count), self.coordinate, phi[self.coefficient], (count, self.size + 1)
        )

    def densifier(self, rows: np.ndarray) -> sparse.csr_array:
        """The map from φ to these rows of [A b], flattened."""
        entries = self.matrix[rows].tocoo()
        flat = entries.row.astype(int) * (self.size + 1) + self.coordinate[entries.col]
        shape = (len(rows) * (self.size + 1), self.coefficient.max() + 1)
        return summing(flat, self.coefficient[entries.col], entries.data, shape)


class Engine(ABC):
    name: str
    width: int  # the entries that one φ needs in a working array
    differentiable = True

    @abstractmethod
    def __call__(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        """min ‖A z + b‖² + log det AᵀA, and with `rng` one draw of z, of shape (size, batch)."""

    def least_pivot(self, phi: np.ndarray) -> float:
        """For the normal equations, the least share of a diagonal entry that survives."""
        return 1.0


class ByQR(Engine):
    """Few coordinates, or ill-conditioned ones."""

    name = "QR"

    def __init__(self, system: System) -> None:
        self._size, self._rows = system.size, system.matrix.shape[0]
        self._dense = system.densifier(np.arange(self._rows))
        self.width = (self._rows + self._size + 1) * (self._size + 1)

    def __call__(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        xp, size, batch = on.xp, self._size, phi.shape[1]
        rows = on.product(self._dense, phi[: self._dense.shape[1]]).T.reshape(
            batch, self._rows, size + 1
        )
        # A last row with residual 1 keeps the stack of full rank, as its derivative needs.
        extra = np.zeros((max(size + 1 - self._rows, 1), size + 1))
        extra[-1, -1] = 1.0
        upper = xp.linalg.qr(
            xp.concatenate([rows, xp.broadcast_to(extra, (batch, *extra.shape))], 1), mode="r"
        )
        pivots = xp.diagonal(upper, 0, 1, 2)
        energy = pivots[:, -1] ** 2 - 1 + 2 * xp.log(xp.abs(pivots[:, :-1])).sum(1)
        if rng is None:
            return energy, None
        right = rng.standard_normal((batch, size, 1)) - upper[:, :-1, -1:]
        return energy, on.solve(upper[:, :-1, :-1], right, lower=False)[..., 0].T


class ByWoodbury(Engine):
    """One row for each coordinate alone, and few other rows."""

    name = "Woodbury"

    def __init__(self, system: System, own: np.ndarray) -> None:
        self._size, rest = system.size, np.setdiff1d(np.arange(system.matrix.shape[0]), own)
        self._rest, self._count = system.densifier(rest), len(rest)
        entries = system.matrix[own].tocoo()
        constant = system.coordinate[entries.col] == system.size
        shape = (2 * system.size, self._rest.shape[1])
        self._own = summing(
            entries.row + constant * system.size,
            system.coefficient[entries.col],
            entries.data,
            shape,
        )
        self.width = len(rest) * (system.size + len(rest))

    def __call__(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        xp, size, count, batch = on.xp, self._size, self._count, phi.shape[1]
        phi = phi[: self._rest.shape[1]]
        weight, offset = on.product(self._own, phi).reshape(2, size, batch).mT
        rows = on.product(self._rest, phi).T.reshape(batch, count, size + 1)
        seen = rows[..., :-1] / weight[:, None]
        gap = rows[..., -1:] - seen @ offset[..., None]
        identity = xp.broadcast_to(xp.eye(count), (batch, count, count))
        upper = xp.linalg.qr(xp.concatenate([seen.mT, identity], 1), mode="r")
        log_det = xp.log(xp.abs(weight)).sum(1) + xp.log(xp.abs(xp.diagonal(upper, 0, 1, 2))).sum(1)
        energy = (on.solve(upper.mT, gap, lower=True) ** 2).sum((1, 2)) + 2 * log_det
        if rng is None:
            return energy, None
        prior = rng.standard_normal((batch, size, 1))
        misfit = on.solve(upper.mT, gap + seen @ prior + rng.standard_normal(gap.shape), lower=True)
        moved = prior - seen.mT @ on.solve(upper, misfit, lower=False)
        return energy, ((moved[..., 0] - offset) / weight).T


class ByCholesky(Engine):
    """The normal equations, level by level. The sum of squares comes from true residuals."""

    name = "sparse Cholesky"

    def __init__(self, system: System, shapes: Sequence[tuple[int, ...]]) -> None:
        self._system, size = system, system.size
        latent = system.coordinate < size
        design = system.matrix[:, np.flatnonzero(latent)].sorted_indices()
        coordinate, coefficient = system.coordinate[latent], system.coefficient[latent]

        cross = (design.T @ system.matrix[:, np.flatnonzero(~latent)]).tocoo()
        self._cross_pairs, pair = _pairs(
            coefficient[cross.row], system.coefficient[~latent][cross.col]
        )
        self._cross = summing(
            coordinate[cross.row], pair, -cross.data, (size, self._cross_pairs.shape[1])
        )

        entries = design.tocoo()
        lanes = find_lanes(
            shapes, entries.row, coordinate[entries.col], entries.data, coefficient[entries.col]
        )
        self._order = lanes[0] if lanes else np.arange(size)[:, None]
        if lanes:
            design = design[lanes[1][:, 0]]
            self.name += f", one factorisation for {self._order.shape[1]} outputs"
        self._place = np.argsort(self._order.ravel())
        local, count = self._place[coordinate] // self._order.shape[1], len(self._order)
        gram = (design.T @ design).tocoo()
        lower = local[gram.row] >= local[gram.col]
        a, b = gram.row[lower], gram.col[lower]
        self._pairs, pair = _pairs(coefficient[a], coefficient[b])
        keys, entry = np.unique(local[a] * count + local[b], return_inverse=True)
        weights = summing(entry, pair, gram.data[lower], (len(keys), self._pairs.shape[1]))
        sizes = [int(np.prod(shape)) for shape in shapes]
        self.plan = Elimination(
            keys // count, keys % count, weights, np.repeat(sizes, sizes)[self._order[:, 0]]
        )
        self.width = max(self.plan.widest, system.matrix.shape[0], size)

    def _solve(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple:
        right = on.product(self._cross, phi[self._cross_pairs[0]] * phi[self._cross_pairs[1]])
        right = right[self._order].mT
        noise = None if rng is None else rng.standard_normal(right.shape)
        return self.plan.solve(on, phi[self._pairs[0]] * phi[self._pairs[1]], right, noise)

    def __call__(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        def flat(by_lane: Any) -> Any:
            return by_lane.mT.reshape(-1, phi.shape[1])[self._place]

        log_det, mean, noise, _ = self._solve(on, phi, rng)
        residuals = self._system.residuals(on, phi, flat(mean))
        energy = on.xp.einsum("ij,ij->j", residuals, residuals) + log_det * self._order.shape[1]
        return energy, None if rng is None else flat(mean + noise)

    def least_pivot(self, phi: np.ndarray) -> float:
        return float(np.nan_to_num(self._solve(NUMPY, phi[:, None], None)[3][0]))


class OneByOne(Engine):
    """A large graph or field: SuperLU for each φ in turn."""

    name = "sparse LU"
    differentiable = False

    def __init__(self, system: System, zero_sum: np.ndarray | None) -> None:
        self._system, self._zero_sum, self.width = system, zero_sum, 10 * system.size

    def __call__(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        from .sparse import SparseGaussian

        size = self._system.size
        energy, draws = np.full(phi.shape[1], np.inf), np.zeros((size, phi.shape[1]))
        for k in np.flatnonzero(np.isfinite(phi).all(0)):
            rows = self._system.at(phi[:, k])
            try:
                gaussian = SparseGaussian(rows, size, self._zero_sum)
            except SingularError:
                continue
            energy[k] = np.sum((rows @ np.append(gaussian.mean, 1)) ** 2) + gaussian.log_det
            if rng is not None:
                draws[:, k] = gaussian.mean[:, 0] + gaussian.noise(rng, 1)[0]
        return energy, draws


def fastest(
    system: System, shapes: Sequence[tuple[int, ...]], zero_sum: np.ndarray | None
) -> Engine:
    """The engine that suits the system's shape."""
    rows, size = system.matrix.shape[0], system.size
    if zero_sum is not None:
        return OneByOne(system, zero_sum)
    if rows * size**2 < 3e4:
        return ByQR(system)
    lengths = np.diff(system.matrix.indptr).astype(float)
    if rows < 1.5 * size and lengths.sum() > 0.1 * size * (rows - size):
        pattern = system.at(np.ones(system.coefficient.max() + 1))[:, :size]
        alone = np.flatnonzero(np.diff(pattern.indptr) == 1)
        columns, first = np.unique(pattern.indices[pattern.indptr[alone]], return_index=True)
        if len(columns) == size and rows > size:
            return ByWoodbury(system, alone[first])
    pairs = min((lengths**2).sum(), len(system.coordinate) ** 2)
    if pairs > min(GRAM_LIMIT, rows * size**2 / 20 + 20 * size**2) and size <= TAIL_LIMIT:
        return ByQR(system)
    if pairs <= 20 * GRAM_LIMIT and (engine := ByCholesky(system, shapes)).plan.tail <= TAIL_LIMIT:
        return engine
    return OneByOne(system, None)


def require_proper(system: System, phi: np.ndarray) -> None:
    """Raise `SingularError` if the rows at this φ leave a direction undetermined."""
    from .sparse import SparseGaussian

    rows = system.at(phi)
    if rows.shape[0] * system.size**2 < 1e10:
        require_full_rank(triangularize(rows)[:-1, :-1])
    else:
        SparseGaussian(rows, system.size)


def _pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct unordered pairs, of shape (2, count), and the place of each given pair."""
    base = max(first.max(initial=0), second.max(initial=0)) + 1
    keys, place = np.unique(
        np.maximum(first, second) * base + np.minimum(first, second), return_inverse=True
    )
    return np.array(np.divmod(keys, base)), place
