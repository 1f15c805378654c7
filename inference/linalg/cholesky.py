"""The plan for sparse rows that are integrated at many φ, as in a multilevel model."""

from typing import Any

import numpy as np
from scipy import sparse

from .arrays import NUMPY, Arrays, summing
from .elimination import Elimination, Triangle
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
        local = self._place[coordinate] // self._order.shape[1]
        gram, rank = (design.T @ design).tocoo(), ranks(system)[self._order[:, 0]]
        self._pairs, self.elimination = eliminating(gram, local, coefficient, rank)

    @property
    def width(self) -> int:
        return max(self.elimination.widest, self.system.height, self.system.size)

    @property
    def dense_work(self) -> int:
        return self.elimination.tail**3

    def _triangle(self, on: Arrays, phi: Any) -> Triangle:
        return self.elimination.factor(on, phi[self._pairs[0]] * phi[self._pairs[1]])

    def integrate(self, on: Arrays, phi: Any, rng: np.random.Generator | None) -> tuple[Any, Any]:
        def flat(by_lane: Any) -> Any:
            return by_lane.mT.reshape(-1, phi.shape[1])[self._place]

        triangle, lanes = self._triangle(on, phi), self._order.shape[1]
        right = on.product(self._cross, phi[self._cross_pairs[0]] * phi[self._cross_pairs[1]])
        half = self.elimination.forward(on, triangle, right[self._order].mT)
        if rng is not None:
            half = np.concatenate([half, half + rng.standard_normal(half.shape)], -1)
        found = self.elimination.backward(on, triangle, half)
        residuals = self.system.residuals(on, phi, flat(found[..., :lanes]))
        energy = on.xp.einsum("ij,ij->j", residuals, residuals) + triangle.log_det * lanes
        energy = on.xp.where(triangle.least >= _NO_PIVOT, energy, np.inf)
        return energy, None if rng is None else flat(found[..., lanes:])

    def loses_digits(self, phi: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return not self._triangle(NUMPY, phi[:, None]).least[0] >= _LEAST_PIVOT


def ranks(system: System) -> np.ndarray:
    """The size of each coordinate's site, since the largest sites are best eliminated first."""
    sizes = [int(np.prod(shape)) for shape in system.shapes]
    return np.repeat(sizes, sizes)


def eliminating(
    gram: sparse.coo_array, coordinate: np.ndarray, coefficient: np.ndarray, rank: np.ndarray
) -> tuple[np.ndarray, Elimination]:
    """From the Gram matrix of monomials: pairs of coefficients, and a plan over their products."""
    lower, size = coordinate[gram.row] >= coordinate[gram.col], len(rank)
    a, b = gram.row[lower], gram.col[lower]
    pairs, pair = _pairs(coefficient[a], coefficient[b])
    keys, entry = np.unique(coordinate[a] * size + coordinate[b], return_inverse=True)
    weights = summing(entry, pair, gram.data[lower], (len(keys), pairs.shape[1]))
    return pairs, Elimination(keys // size, keys % size, weights, rank)


def _pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct unordered pairs, of shape (2, count), and the place of each given pair."""
    base = max(first.max(initial=0), second.max(initial=0)) + 1
    keys, place = np.unique(
        np.maximum(first, second) * base + np.minimum(first, second), return_inverse=True
    )
    return np.array(np.divmod(keys, base)), place
