"""The plan for sparse rows that are integrated at many φ, as in a multilevel model."""

from typing import Any

import numpy as np

from .arrays import NUMPY, Arrays, summing
from .elimination import Elimination
from .lanes import find_lanes
from .sparse import BySparseLU
from .system import System

_LEAST_PIVOT = 1e-9  # of its diagonal entry; a smaller pivot has under seven digits left
_NO_PIVOT = 1e-13  # one with under three, whose φ is given no density


class ByCholesky(BySparseLU):
    """The normal equations, level by level. The sum of squares comes from true residuals."""

    name = "sparse Cholesky"
    differentiable = True

    def __init__(self, system: System) -> None:
        super().__init__(system)
        size, shapes = system.size, system.shapes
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
        self.elimination = Elimination(
            keys // count, keys % count, weights, np.repeat(sizes, sizes)[self._order[:, 0]]
        )

    @property
    def width(self) -> int:
        return max(self.elimination.widest, self.system.height, self.system.size)

    def _solve(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple:
        right = on.product(self._cross, phi[self._cross_pairs[0]] * phi[self._cross_pairs[1]])
        right = right[self._order].mT
        noise = None if rng is None else rng.standard_normal(right.shape)
        return self.elimination.solve(on, phi[self._pairs[0]] * phi[self._pairs[1]], right, noise)

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        def flat(by_lane: Any) -> Any:
            return by_lane.mT.reshape(-1, phi.shape[1])[self._place]

        log_det, mean, noise, least = self._solve(on, phi, rng)
        residuals = self.system.residuals(on, phi, flat(mean))
        energy = on.xp.einsum("ij,ij->j", residuals, residuals) + log_det * self._order.shape[1]
        energy = on.xp.where(least >= _NO_PIVOT, energy, np.inf)
        return energy, None if rng is None else flat(mean + noise)

    def loses_digits(self, phi: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return not self._solve(NUMPY, phi[:, None], None)[3][0] >= _LEAST_PIVOT


def _pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct unordered pairs, of shape (2, count), and the place of each given pair."""
    base = max(first.max(initial=0), second.max(initial=0)) + 1
    keys, place = np.unique(
        np.maximum(first, second) * base + np.minimum(first, second), return_inverse=True
    )
    return np.array(np.divmod(keys, base)), place
