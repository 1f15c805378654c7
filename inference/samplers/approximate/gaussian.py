"""The Gaussian of the block given the sampled sites, with a quadratic for each other term.

With L Lᵀ for its precision, the block is z = mean + L⁻ᵀu. Any stand-ins give valid coordinates u.
Good ones make u nearly white noise, whatever the sampled sites are.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...linalg import batched
from ...linalg.arrays import NUMPY
from ...linalg.cholesky import eliminating, ranks
from ...linalg.elimination import Triangle
from ..importance import STRAIGHT, box_cox
from .density import JointDensity, Setting

_MOST_GROWTH = 10.0  # in the log of the weights, far beyond which the precision would be singular


class StandIns(NamedTuple):
    """For each predictor η, a quadratic with the slope

        exp(growth · d) (slopes · [1, d] − weight · η),

    where d is the sampled sites' offset from `centre`, bent as that of a `Proposal` is. So d levels
    off as a scale goes to zero, as the scale's effect does.
    """

    weights: np.ndarray
    slopes: np.ndarray  # (predictors, 1 + k)
    growth: np.ndarray
    centre: np.ndarray
    bend: np.ndarray

    @staticmethod
    def fixed(weights: np.ndarray, slopes: np.ndarray, centre: np.ndarray) -> StandIns:
        """Those that are the same at every point, from one column of slopes."""
        slopes, k = np.pad(slopes, [(0, 0), (0, len(centre))]), len(centre)
        return StandIns(weights, slopes, np.zeros(k), centre, np.full(k, STRAIGHT))

    def offsets(self, points: np.ndarray) -> np.ndarray:
        """d, for points of shape (k, batch)."""
        return box_cox(points.T - self.centre, self.bend).T

    def growth_at(self, points: np.ndarray) -> np.ndarray:
        """The factor on all of them, for points of shape (k, batch)."""
        logs = self.growth @ self.offsets(points)
        return np.exp(np.clip(logs, -_MOST_GROWTH, _MOST_GROWTH))


class Conditional(NamedTuple):
    """The Gaussian at each point of a setting. The last axis of each array is the batch."""

    setting: Setting
    triangle: Triangle
    half: np.ndarray  # Lᵀ mean
    held: np.ndarray  # (size, sums, batch): orthonormal directions of u that move no coordinate
    log_jacobian: np.ndarray


class Approximation:
    """The map from u to z that some stand-ins give, at any point of the sampled sites."""

    def __init__(self, density: JointDensity, stand_ins: StandIns) -> None:
        self.density, self.stand_ins = density, stand_ins
        own, other, size = density.residuals, density.predictors, density.size
        grams = [own.gram(np.ones(density.joint.system.height)), other.gram(stand_ins.weights)]
        gram = sparse.block_diag(grams, "coo")
        self._gram = gram.tocsr()
        coordinate = np.append(own.coordinate, other.coordinate)
        latent = (coordinate[gram.row] < size) & (coordinate[gram.col] < size)
        gram = sparse.coo_array((gram.data[latent], (gram.row[latent], gram.col[latent])))
        # The stand-ins' coefficients follow the others, since they carry the root of the growth.
        coefficient = np.append(
            own.coefficient, other.coefficient + density.joint.coefficient_count
        )
        rank = ranks(density.joint.system)
        self._pairs, self.elimination = eliminating(gram, coordinate, coefficient, rank)
        self._slopes = other.by_monomial(stand_ins.slopes)

    def given(self, setting: Setting) -> Conditional:
        sums, growth = self.density.sums, self.stand_ins.growth_at(setting.points)
        phi = np.concatenate([setting.phi, setting.phi * np.sqrt(growth)])
        triangle = self.elimination.factor(NUMPY, phi[self._pairs[0]] * phi[self._pairs[1]])
        right = self._gradient(setting, np.zeros((self.density.size, phi.shape[1])))[..., None]
        if sums.shape[0]:
            normals = np.broadcast_to(sums.T.toarray()[:, None], (*right.shape[:2], sums.shape[0]))
            right = np.concatenate([right, normals], -1)
        found = self.elimination.forward(NUMPY, triangle, right)
        half, held, log_jacobian = found[..., 0], found[..., 1:].mT, -triangle.log_det / 2
        if sums.shape[0]:
            root = np.tril(batched.cholesky(np.einsum("iab,icb->bac", held, held)))
            held = batched.solve(root, held.T, lower=True).T
            log_jacobian -= np.log(np.diagonal(root, 0, 1, 2)).sum(1)
        return Conditional(setting, triangle, free_part(held, half), held, log_jacobian)

    def coordinates(self, given: Conditional, u: np.ndarray) -> np.ndarray:
        """z, from the free part of u."""
        return self.elimination.backward(NUMPY, given.triangle, (given.half + u)[..., None])[..., 0]

    def spread(self, given: Conditional, u: np.ndarray) -> np.ndarray:
        """The same for many u at a single point."""
        return self.elimination.backward(NUMPY, given.triangle, (given.half + u)[:, None])[:, 0]

    def whitened(self, given: Conditional, gradient: np.ndarray) -> np.ndarray:
        """A gradient in z as one in u."""
        found = self.elimination.forward(NUMPY, given.triangle, gradient[..., None])[..., 0]
        return free_part(given.held, found)

    def noise_of(self, given: Conditional, z: np.ndarray) -> np.ndarray:
        """The free part of the u that gives z."""
        return -self.whitened(given, self._gradient(given.setting, z))

    def _gradient(self, setting: Setting, z: np.ndarray) -> np.ndarray:
        """Of the Gaussian's log density. It takes no pass over the predictors."""
        own, other, phi = self.density.residuals, self.density.predictors, setting.phi
        pulls = self._gram @ np.vstack([x.system.monomials_at(NUMPY, phi, z) for x in (own, other)])
        first, second = np.split(pulls, [len(own.coordinate)])
        offsets = self.stand_ins.offsets(setting.points)
        slopes = self._slopes[:, :1] + self._slopes[:, 1:] @ offsets
        second = (slopes - second) * self.stand_ins.growth_at(setting.points)
        return other.by_coordinate(phi, second) - own.by_coordinate(phi, first)


def free_part(held: np.ndarray, u: np.ndarray) -> np.ndarray:
    """u without its parts along the held directions."""
    if not held.size:
        return u
    return u - np.einsum("iab,ab->ib", held, np.einsum("iab,ib->ab", held, u))
