"""The Fisher information of `graph_factor_analysis`, in blocks of parameters that interact most.

Each parameter but the shared noise and the offsets changes the covariance M by c (uvᵀ + vuᵀ). With
u and v whitened, a row's information about two of them is c c' (u·u' v·v' + u·v' v·u').
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from ppl_models.graph_factor import GAIN_SPREAD, NOISE_PRIOR, OWN_PRIOR

from ...linalg.dense import product
from .objective import Point

ONE_BLOCK = 1000  # parameters, up to which the whole matrix is worth its cost
BLOCK = 300  # beyond that: about as many as keep a block in the processor's cache
ROUNDING = 1e-11  # of the diagonal, so that a block stays definite; it changes steps, not the mode


class Curvature:
    """The expected Hessian of `Point.value`, as if no reading were missing."""

    def __init__(self, point: Point) -> None:
        self.point, values, problem = point, point.values, point.problem
        size, (source, target, sign) = problem.size, point.pairs
        whitening, node = point.whitening, np.arange(size)
        factors = product(point.factors.T, whitening)
        # A scale multiplies a row and a column of M, but for the factors and the fixed noise.
        scaled = (
            point.root - point.fixed_noise[:, None] * whitening - product(point.factors, factors)
        )
        smooth = point.whitened_smooth
        edges = smooth[source] - sign[:, None] * smooth[target]
        # An entry's u is the row `_left` of these, and its v the row `_right`.
        self._vectors, self._factors = (
            np.vstack([smooth, whitening, scaled, edges, factors]),
            factors,
        )
        unit, edge = size + node, 3 * size + np.arange(len(edges))
        factor = 3 * size + len(edges) + np.arange(len(factors))
        left, right, size_of_edge = (
            (edge, edge, -0.5) if problem.with_degrees else (source, target, sign)
        )
        self._left = values.filled(left, node, unit, unit, 0, unit[:, None], 0)
        self._right = values.filled(right, node, size + unit, unit, 0, factor, 0)
        self._noise = NOISE_PRIOR[1] * point.fitted_noise
        own, shift = -OWN_PRIOR[1] * point.own / 2, self._noise / 2
        self._size = values.filled(size_of_edge, own, GAIN_SPREAD, shift, 0, point.reach, 0)
        self._level = len(source) + 3 * size

    def blocks(self, wanted: np.ndarray) -> list[np.ndarray]:
        """The wanted entries of the flat values in blocks, with neighbouring nodes together.

        The offsets are left out, and so are the loadings unless all fit in one block.
        """
        values, size = self.point.values, self.point.problem.size
        entries = np.flatnonzero(wanted[:-size])
        if len(entries) <= ONE_BLOCK:
            return [entries]
        (source, target, _), rank = self.point.pairs, self.point.problem.rank
        graph = sparse.csr_array((np.ones(len(source)), (source, target)), (size, size))
        order = reverse_cuthill_mckee((graph + graph.T)[rank][:, rank].sorted_indices(), True)
        place = np.argsort(rank[order])
        low, high = np.sort([place[source], place[target]], axis=0)
        key = values.filled(low + high / size, place, place, place, -1, 0, 0)
        entries = entries[entries <= self._level]
        entries = entries[np.argsort(key[entries], kind="stable")]
        return np.array_split(entries, -(-len(entries) // BLOCK))

    def matrix(self, entries: np.ndarray) -> np.ndarray:
        """The block of some entries of the flat values."""
        point, size = self.point, self._size[entries]
        ends = np.stack([self._left[entries], self._right[entries]])
        used, (left, right) = np.unique(ends, return_inverse=True)
        vectors = self._vectors[used]
        gram = product(vectors, vectors.T)
        with_u = gram[left] * size[:, None]
        mixed = with_u.take(right, axis=1)
        matrix = (
            with_u.take(left, axis=1) * size * gram[right].take(right, axis=1) + mixed * mixed.T
        )
        for level in np.flatnonzero(entries == self._level):
            u, v = size[:, None] * vectors[left], vectors[right]
            change = product(point.whitening.T * self._noise, point.whitening)
            matrix[level] = matrix[:, level] = np.einsum("ij,ij->i", product(u, change), v)
            matrix[level, level] = np.einsum("ij,ij->", change, change) / 2
        matrix *= point.problem.count
        matrix.flat[:: len(entries) + 1] += (
            point.prior_precision[entries] + ROUNDING * matrix.diagonal()
        )
        return matrix

    def solve_rest(self, gradient: np.ndarray) -> np.ndarray:
        """The inverse curvature times a gradient, in the loadings and in the offsets alone."""
        point, parts = self.point, self.point.values.like(gradient)
        problem, factors = point.problem, self._factors
        inner = problem.count * factors @ factors.T + np.eye(len(factors)) / point.reach.max() ** 2
        scaled = np.column_stack([parts.loading / point.reach, parts.offset * point.gains])
        solved = product(point.covariance, scaled)
        loading = np.linalg.solve(inner, solved[:, :-1].T).T / point.reach
        return parts.filled(0, 0, 0, 0, 0, loading, solved[:, -1] * point.gains / problem.count)
