"""The exact joint density of the sampled sites and the block, for a batch of points at a time."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ...linalg.arrays import NUMPY, summing
from ...linalg.mixed import MixedRows
from ...rows.joint import Joint
from ...tracing.rounding import trusted
from ..space import Space
from .likelihood import BatchedLikelihood

# Chains share Python's cost, but each has a warm-up to pay for and takes room in the cache. So
# their number falls with the root of a chain's entries.
_MOST_CHAINS, _FEWEST_CHAINS, _CHAINS_OF_ONE_ENTRY = 128, 8, 1500
_FEW = 16  # entries of a predictor


class Unsuited(Exception):
    """The approximation does not serve this model, for the reason given."""


class Setting(NamedTuple):
    """All that some points of the sampled sites set. The last axis of each array is the batch."""

    points: np.ndarray
    values: list[np.ndarray]  # of the sampled sites
    phi: np.ndarray
    log_density: np.ndarray  # the terms that do not read the block


class JointDensity:
    """The log density at coordinates z, and its gradient in them.

    Attributes:
        sums: orthonormal rows, on which the block's coordinates are held at zero.
        batch: the number of points that are evaluated together.
    """

    def __init__(self, joint: Joint) -> None:
        self.joint, self.size = joint, joint.size
        self.residuals, self.predictors = MixedRows(joint.system), MixedRows(joint.predictors)
        width = max(joint.predictors.height, joint.size)
        self.batch = int(
            np.clip(_CHAINS_OF_ONE_ENTRY / np.sqrt(width), _FEWEST_CHAINS, _MOST_CHAINS)
        )
        self.batch -= self.batch % 8
        self.space = Space(joint, most=self.batch)
        self.likelihood = BatchedLikelihood(joint, self.batch)
        self.sums = _orthonormal(joint.zero_sum, joint.size)

    @property
    def has_few_terms(self) -> bool:
        """Whether a predictor is small or enters a prior or a factor, where no rows blur it."""
        analysis = self.joint.analysis
        kinds = {analysis.call.sites[name].kind for name in analysis.likelihood.sites}
        return (
            kinds != {"observed"} or min(map(prod, analysis.likelihood.predictors.values())) < _FEW
        )

    @property
    def couplings(self) -> sparse.csr_array:
        """Nonzero for the coordinates that share a row."""
        total = sparse.csr_array((self.size, self.size))
        for system in self.joint.system, self.joint.predictors:
            rows = replace(system, blocks=[abs(system.matrix)])
            (pattern,) = rows.at(np.ones(self.joint.coefficient_count)).blocks
            total += pattern[:, :-1].T @ pattern[:, :-1]
        return total

    def setting(self, points: np.ndarray) -> Setting:
        """For points of shape (n, k). One that is not finite has no density."""
        valid = np.isfinite(points).all(1)
        parts = zip(*self.space.at(np.where(valid[:, None], points, 0.0)), strict=True)
        prior, phi, *values = (np.moveaxis(np.concatenate(x), 0, -1).copy() for x in parts)
        logs = np.where(valid, prior + self.joint.normaliser(NUMPY, phi), -np.inf)
        return Setting(points.T, values, phi, logs)

    def __call__(self, setting: Setting, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, which is −∞ where it cannot be computed, and its gradient in z."""
        phi = setting.phi
        residuals, rows = self.residuals(phi, z), self.predictors(phi, z)
        logs, slopes = self.likelihood(setting.values, rows)
        gradient = self.predictors.transposed(phi, slopes)
        gradient -= self.residuals.transposed(phi, residuals)
        return self._total(setting, residuals, rows, logs), gradient

    def logs(self, setting: Setting, z: np.ndarray) -> np.ndarray:
        """The same without the gradient."""
        residuals, rows = self.residuals(setting.phi, z), self.predictors(setting.phi, z)
        return self._total(setting, residuals, rows, self.likelihood.logs(setting.values, rows))

    def _total(
        self, setting: Setting, residuals: np.ndarray, rows: np.ndarray, logs: np.ndarray
    ) -> np.ndarray:
        logs = trusted(logs, setting.points.T, partial(self.likelihood.logs, setting.values, rows))
        logs = logs + setting.log_density - np.einsum("ij,ij->j", residuals, residuals) / 2
        return np.where(np.isfinite(logs), logs, -np.inf)


def _orthonormal(groups: np.ndarray | None, size: int) -> sparse.csr_array:
    if groups is None:
        return sparse.csr_array((0, size))
    members = np.flatnonzero(groups >= 0)
    _, row, counts = np.unique(groups[members], return_inverse=True, return_counts=True)
    return summing(row, members, counts[row] ** -0.5, (len(counts), size))
