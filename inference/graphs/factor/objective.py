"""Minus the log density of `graph_factor_analysis` on a list of edges, and its derivatives.

In each node's own scale, a row has the covariance M = H + FFᵀ + diag ψ, where H is that of the
smooth part. Every large product goes through SciPy's BLAS, like the factorisations around it,
because NumPy's has threads of its own and two pools slow each other.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from ppl_models.graph_factor import (
    GAIN_SPREAD,
    LEAST_NOISE,
    NOISE_PRIOR,
    OWN_PRIOR,
    TAILS,
    group_basis,
    has_own_noise,
)

from ...linalg.dense import inverse_and_root, product
from ..dual import node_sums
from ..field import fill
from ..summary import Centred

CHANCE = 4.0  # standard deviations of a test of fit, which chance hardly ever exceeds
SINGULAR = 1e13  # a condition number at which an inverse has no digits worth keeping


class Parameters(NamedTuple):
    """The model's latent sites, with the weights in place of their strengths.

    The weights have a half Student-t prior, the offsets a flat one, and the rest a standard normal.
    """

    weight: np.ndarray
    own_precision: np.ndarray
    gain: np.ndarray
    noise: np.ndarray  # of each node
    shared_noise: np.ndarray  # one number, which a form has in place of those
    loading: np.ndarray  # of shape (nodes, factors)
    offset: np.ndarray

    def flat(self) -> np.ndarray:
        return np.concatenate(self, axis=None)

    def like(self, flat: np.ndarray) -> Parameters:
        """Parameters of the same shapes, from the entries of a vector."""
        parts, start = [], 0
        for part in self:
            parts.append(flat[start : start + part.size].reshape(part.shape))
            start += part.size
        return Parameters(*parts)

    def filled(self, *values: Any) -> np.ndarray:
        """A vector that has each of `values` spread over the entries of one parameter."""
        return np.concatenate(
            [np.full(part.shape, x) for part, x in zip(self, values, strict=True)], axis=None
        )


class Pairs(NamedTuple):
    """Pairs of nodes, with source < target. A sign of −1 joins a node to the other's opposite."""

    source: np.ndarray
    target: np.ndarray
    sign: np.ndarray

    def along(self, matrix: np.ndarray) -> np.ndarray:
        """bᵀMb for each pair's incidence vector b."""
        diagonal, source, target = matrix.diagonal(), self.source, self.target
        return diagonal[source] + diagonal[target] - 2 * self.sign * matrix[source, target]

    def select(self, which: np.ndarray) -> Pairs:
        return Pairs(*(column[which] for column in self))


class Problem:
    """The signals in the nodes' units, under one form of the model. `Form` explains the terms.

    Attributes:
        alone: the nodes that have a precision of their own.
        null: the projector on the directions in which the smooth part is zero.
        reach: each node's sd, in its unit.
        rank: an order of the nodes that does not depend on that of the columns.
    """

    def __init__(
        self,
        data: Centred,
        units: np.ndarray,
        groups: np.ndarray,
        own_scales: bool,
        noise_scale: float | None,
        with_degrees: bool = True,
    ) -> None:
        self.data, self.units, self.groups = data, units, groups
        self.own_scales, self.noise_scale, self.with_degrees = own_scales, noise_scale, with_degrees
        self.size, self.count = len(units), data.count
        basis = group_basis(groups)
        self.alone, self.null = ~basis.any(axis=1), basis @ basis.T
        self.is_grouped = not self.alone.all()
        self.reach = data.sds[:, None] / np.abs(units[:, None])
        self.rank = np.argsort(np.sum(data.correlations**2, axis=0))
        gappy, rows = data.missing.any(axis=1), data.rows / units
        self.gappy, self.missing, complete = rows[gappy], data.missing[gappy], rows[~gappy]
        self.sums, self.products = data.constant[~gappy] @ complete, product(complete.T, complete)


@dataclass(frozen=True, eq=False)
class Point:
    """Values of the parameters, with whatever follows from them, each computed on first use.

    Reading any of that raises LinAlgError where the smooth part has no valid precision.
    """

    problem: Problem
    pairs: Pairs
    values: Parameters
    ridge: float  # one over the squared scale of each weight's prior
    tails: float = TAILS  # and that prior's degrees of freedom

    def with_values(self, **values: np.ndarray) -> Point:
        return replace(self, values=self.values._replace(**values))

    @property
    def own(self) -> np.ndarray:
        """κ, each node's own precision."""
        return self.problem.alone * np.exp(OWN_PRIOR[0] + OWN_PRIOR[1] * self.values.own_precision)

    @cached_property
    def gains(self) -> np.ndarray:
        return np.exp(GAIN_SPREAD * self.values.gain)

    @cached_property
    def fixed_noise(self) -> np.ndarray:
        """The part of each node's noise variance that does not grow with its scale."""
        given = self.problem.noise_scale
        return (LEAST_NOISE if given is None else (given / self.problem.units) ** 2) / self.gains**2

    @cached_property
    def fitted_noise(self) -> np.ndarray:
        level = NOISE_PRIOR[0] + NOISE_PRIOR[1] * (self.values.noise + self.values.shared_noise)
        return np.exp(level) * (self.problem.noise_scale is None)

    @property
    def noise(self) -> np.ndarray:
        """ψ, each node's noise variance."""
        return self.fixed_noise + self.fitted_noise

    @property
    def reach(self) -> np.ndarray:
        """The prior sd of each node's loadings, which do not grow with its scale."""
        return self.problem.reach / self.gains[:, None]

    @property
    def factors(self) -> np.ndarray:
        return self.reach * self.values.loading

    @cached_property
    def smooth(self) -> np.ndarray:
        """H, which is L† on a group."""
        size, null = self.problem.size, self.problem.null
        (source, target, sign), weight = self.pairs, self.values.weight
        precision, degrees = (
            null.copy(),
            node_sums(size, source, target, weight) * self.problem.with_degrees,
        )
        precision[source, target] -= sign * weight
        precision[target, source] -= sign * weight
        precision.flat[:: size + 1] += self.own + degrees
        smooth = inverse_and_root(precision)[0]
        if smooth.diagonal().max() * precision.diagonal().max() > SINGULAR:
            raise np.linalg.LinAlgError("the precision is singular but for rounding")
        return smooth - null

    @cached_property
    def covariance(self) -> np.ndarray:
        covariance = self.smooth + product(self.factors, self.factors.T)
        covariance.flat[:: self.problem.size + 1] += self.noise
        return covariance

    @cached_property
    def _inverted(self) -> tuple[np.ndarray, np.ndarray]:
        return inverse_and_root(self.covariance)

    @property
    def precision(self) -> np.ndarray:
        return self._inverted[0]

    @property
    def root(self) -> np.ndarray:
        """The lower Cholesky factor of the covariance."""
        return self._inverted[1]

    @cached_property
    def whitening(self) -> np.ndarray:
        """The inverse of `root`, transposed, so that row i is the whitened unit vector i."""
        return lapack.dtrtri(self.root, lower=True)[0].T

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The rows' expected mean square and sum about the mean, and the gaps' part of `misfit`."""
        problem, offset, gains = self.problem, self.values.offset, self.gains
        sums, products = problem.sums - (problem.count - len(problem.gappy)) * offset, 0.0
        if offset.any():
            products = np.outer(offset, (problem.sums + sums) / 2)
            products += products.T
        squares = (problem.products - products) / gains / gains[:, None]
        if not len(problem.gappy):
            return squares / problem.count, sums / gains, 0.0
        rows = (problem.gappy - offset) / gains
        filled, unseen, log_det = fill(rows, problem.missing, self.precision)
        squares += product(filled.T, filled) + unseen
        gaps = -(log_det + problem.missing.sum()) / 2
        return squares / problem.count, sums / gains + filled.sum(axis=0), gaps

    @property
    def squares(self) -> np.ndarray:
        return self._moments[0]

    @cached_property
    def whitened_squares(self) -> np.ndarray:
        """The rows' mean square after whitening, which is the identity for a perfect fit."""
        return product(product(self.whitening.T, self.squares), self.whitening)

    @property
    def is_adequate(self) -> bool:
        """Whether what is left unexplained may be chance. On real signals it seldom is."""
        size = self.problem.size
        left = self.problem.count * np.sum((self.whitened_squares - np.eye(size)) ** 2) / 2
        freedom = (
            size * (size - 1) / 2
        )  # of a chi-squared variable, were nothing but variances fitted
        return bool(left < freedom + CHANCE * np.sqrt(2 * freedom))

    @cached_property
    def misfit(self) -> float:
        """Minus the log likelihood, up to a constant that is the same under every form."""
        problem = self.problem
        row = np.einsum("ij,ij->", self.squares, self.precision) / 2
        row += np.log(self.root.diagonal()).sum()
        scales = problem.data.seen @ np.log(np.abs(problem.units) * self.gains)
        return float(problem.count * row + self._moments[2] + scales)

    @cached_property
    def prior_precision(self) -> np.ndarray:
        """Times the flat values, it is the gradient of minus the log prior."""
        weights = (self.tails + 1) / (self.tails / self.ridge + self.values.weight**2)
        return self.values.filled(weights, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0)

    @cached_property
    def value(self) -> float:
        weights = (self.tails + 1) * np.log1p(self.ridge * self.values.weight**2 / self.tails).sum()
        normal = np.sum(np.concatenate(self.values[1:-1], axis=None) ** 2)
        return self.misfit + float(weights + normal) / 2

    @cached_property
    def _halves_of_pull(self) -> tuple[np.ndarray, np.ndarray]:
        """HP and H − HPC, for the precision P and the mean square C.

        HP is of modest size even where P is huge, so taking it first keeps the digits.
        """
        filtered = product(self.smooth, self.precision)
        return filtered, self.smooth - product(filtered, self.squares)

    @cached_property
    def pull(self) -> np.ndarray:
        """N, where raising the weight along b raises a row's log likelihood by bᵀNb / 2."""
        filtered, rest = self._halves_of_pull
        return product(filtered, rest.T)

    @cached_property
    def whitened_smooth(self) -> np.ndarray:
        return product(self.smooth, self.whitening)

    @cached_property
    def response(self) -> np.ndarray:
        """A, where a row's information about the weight along b is (bᵀAb)² / 2."""
        return product(self.whitened_smooth, self.whitened_smooth.T)

    @cached_property
    def gradient(self) -> np.ndarray:
        """Of `value`. With gaps, it is the expected gradient of the whole rows."""
        problem, scaled = self.problem, product(self.precision, self.squares)
        by_variance = self.precision.diagonal() - np.einsum("ij,ij->i", scaled, self.precision)
        by_noise = NOISE_PRIOR[1] * by_variance * self.fitted_noise / 2
        by_factor = product(self.precision, self.factors)
        by_factor -= product(scaled, by_factor)
        by_scale = 1 - scaled.diagonal() - by_variance * self.fixed_noise
        by_scale -= np.sum(by_factor * self.factors, axis=1)
        # Of `pull`, only the diagonal and the entries at the edges are needed.
        (source, target, sign), (filtered, rest) = self.pairs, self._halves_of_pull
        own = np.einsum("ij,ij->i", filtered, rest)
        across = np.einsum("ij,ij->i", filtered[source], rest[target])
        across += np.einsum("ij,ij->i", filtered[target], rest[source])
        one_row = Parameters(
            weight=(sign * across - (own[source] + own[target]) * problem.with_degrees) / 2,
            own_precision=-OWN_PRIOR[1] * self.own * own / 2,
            gain=GAIN_SPREAD * by_scale,
            noise=by_noise,
            shared_noise=by_noise.sum(keepdims=True),
            loading=self.reach * by_factor,
            offset=-np.einsum("ij,j", self.precision, self._moments[1] / problem.count)
            / self.gains,
        )
        return problem.count * one_row.flat() + self.prior_precision * self.values.flat()

    @cached_property
    def is_latent(self) -> np.ndarray:
        """Which entries of the flat values this form has. The others stay at zero."""
        problem, noise = self.problem, self.problem.noise_scale is None
        own = has_own_noise(problem.own_scales, self.values.loading.shape[1])
        nodes = problem.alone, problem.own_scales
        return self.values.filled(True, *nodes, noise and own, noise and not own, True, True)
