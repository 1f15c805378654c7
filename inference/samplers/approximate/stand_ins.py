"""Fit a quadratic to each term of the likelihood, over the range that its predictor takes."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..importance import box_cox
from ..modes import Mode
from .density import Unsuited
from .gaussian import Approximation, StandIns, free_part

_NODES = 16  # equally likely values of a normal, over which a slope is averaged
_DRAWS = 32  # from which the sd of each predictor is taken
_STILL = 1e-13  # of its size: a predictor that varies less does so by rounding
_FALL = 30.0  # the most that a weight falls by in one local fit, where a density has straight parts
_NEARBY = 0.2  # sds, over which a local fit measures the curvature
_SHARE = 0.8  # of the way that the weights move in a wide fit, since they can overshoot


class _Averages(NamedTuple):
    """Of each term under the Gaussian. Arrays have the shape (predictors, points)."""

    means: np.ndarray  # of the predictor
    sds: np.ndarray
    slopes: np.ndarray
    weights: np.ndarray  # minus the curvature


class Fitter:
    """Its noise is fixed. Else the noise of many rows would pass for a change with the point."""

    def __init__(self, size: int, rows: int, rng: np.random.Generator) -> None:
        self._noise = np.hstack([np.zeros((size, 1)), rng.standard_normal((size, _DRAWS))])
        nodes = special.ndtri((np.arange(_NODES // 2) + 0.5) / _NODES)
        nodes /= np.sqrt(np.mean(nodes**2))
        # In an order of their own for each row, so that terms of several predictors average out.
        half = rng.permuted(np.tile(nodes, (rows, 1)), axis=1)
        half *= rng.choice([-1, 1], half.shape)
        self._nodes = np.hstack([half, -half])

    def local(self, approximation: Approximation, point: np.ndarray, shift: np.ndarray) -> StandIns:
        """Those of a Newton step from the Gaussian's mean plus `shift`. It always leads uphill."""
        means, _, slopes, weights = self.averages(approximation, point[None], _NEARBY, shift)
        weights = np.maximum(np.abs(weights), approximation.stand_ins.weights[:, None] / _FALL)
        return StandIns.fixed(weights[:, 0], slopes + weights * means, point)

    def wide(self, approximation: Approximation, mode: Mode, bend: np.ndarray) -> StandIns:
        """Those that fit best over the Gaussian's own range, as in variational inference.

        They are fitted at the mode and one sd along each axis, and follow the point in between.
        """
        points, old = np.vstack([mode.point, mode.point + mode.root.T]), approximation.stand_ins
        means, sds, slopes, weights = self.averages(approximation, points, 1.0, np.zeros(1))
        weights = _SHARE * np.maximum(weights, 0)
        weights += (1 - _SHARE) * np.outer(old.weights, old.growth_at(points.T))
        influence = weights[:, 0] * sds[:, 0] ** 4  # so that a row counts as its leverage squared
        growth = np.nan_to_num(np.log(influence @ weights / (influence @ weights[:, 0])), neginf=0)
        linear = slopes / np.exp(growth) + weights[:, :1] * means
        per_offset = np.linalg.inv(box_cox(mode.root.T, bend).T)
        linear[:, 1:] = (linear[:, 1:] - linear[:, :1]) @ per_offset
        return StandIns(weights[:, 0], linear, growth[1:] @ per_offset, mode.point, bend)

    def averages(
        self, approximation: Approximation, points: np.ndarray, reach: float, shift: np.ndarray
    ) -> _Averages:
        """Under the Gaussian at each point, moved by `shift` and with its sds times `reach`."""
        density, found = approximation.density, []
        for point in points:
            given = approximation.given(density.setting(point[None]))
            z = approximation.spread(given, free_part(given.held, reach * self._noise)) + shift
            rows = density.predictors(given.setting.phi, z)
            mean, deviations = rows[:, 0], rows[:, 1:] - rows[:, :1]
            sd = np.sqrt(np.einsum("ij,ij->i", deviations, deviations) / _DRAWS)
            values = [np.repeat(x, _NODES, -1) for x in given.setting.values]
            slopes = density.likelihood(values, mean[:, None] + sd[:, None] * self._nodes)[1]
            weights = -np.einsum("ij,ij->i", slopes, self._nodes) / (_NODES * sd)
            found.append([mean, sd, slopes.mean(1), np.where(sd > _STILL * abs(mean), weights, 0)])
        if not np.isfinite(found).all():
            raise Unsuited("the likelihood has no finite slope where the approximation led")
        return _Averages(*np.transpose(found, (1, 2, 0)))
