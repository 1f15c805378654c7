"""The evidence, by importance sampling from the approximation, where that is close enough."""

import numpy as np
from scipy import special

from .. import importance
from ..psis import MAX_K, pareto_k
from .gaussian import Approximation
from .moves import state_at
from .population import GUARD

_GLANCE, _DRAWS = 128, 1024  # the first tell whether the rest are worth making
_EFFICIENT = 0.25  # which gives a standard error of 0.05 at most
_TAILS = 4  # degrees of freedom for each coordinate, at which a Student-t loses next to nothing


def evidence(
    approximation: Approximation, proposal: importance.Proposal | None, rng: np.random.Generator
) -> tuple[float, float] | None:
    """The log evidence and its standard error, or None."""
    batch, ratios = approximation.density.batch, np.zeros(0)
    while len(ratios) < _DRAWS:
        ratios = np.append(ratios, _ratios(approximation, proposal, rng, batch))
        if len(ratios) >= _GLANCE and not importance.efficiency(ratios) > _EFFICIENT:
            return None
    return importance.evidence(ratios) if pareto_k(ratios) < MAX_K else None


def _ratios(
    approximation: Approximation,
    proposal: importance.Proposal | None,
    rng: np.random.Generator,
    count: int,
) -> np.ndarray:
    """Log ratios of independent draws, whose u is a Student-t so that it covers heavier tails."""
    density, points, logs = approximation.density, np.zeros((count, 0)), np.zeros(count)
    if proposal is not None:
        proposal = proposal.guarded(GUARD)
        logs = proposal.log_density(points := proposal.sample(rng, count))
    size, dof = density.size, _TAILS * density.size
    u = rng.standard_normal((size, count)) * np.sqrt(dof / rng.chisquare(dof, count))
    squares = (u**2).sum(0)
    logs += special.gammaln((dof + size) / 2) - special.gammaln(dof / 2)
    logs -= size / 2 * np.log(dof * np.pi) + (dof + size) / 2 * np.log1p(squares / dof)
    held = density.sums.shape[0] / 2 * np.log(2 * np.pi)  # the normaliser of those directions
    return state_at(approximation, points, u).place.excess - squares / 2 - held - logs
