"""Independent proposals from the approximation. If it is close, they are all that is needed."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy import special

from .. import importance
from .density import Setting
from .gaussian import free_part
from .proposer import Proposer

_TAILS = 8  # degrees of freedom for each coordinate, at which a Student-t loses next to nothing
_SPARE = 1.3  # effective proposals for each draw
_FAR_OUT = 4.0  # sds


class Proposals(NamedTuple):
    """Independent draws with their log importance ratios. The last axis counts them."""

    setting: Setting
    z: np.ndarray
    ratios: np.ndarray
    pivots: np.ndarray  # see `Triangle.least`

    @property
    def efficiency(self) -> float:
        return float(np.nan_to_num(importance.efficiency(self.ratios)))

    def thinning(self, draws: int) -> int:
        """The proposals for each of so many draws, so that about half of those are effective.

        A chain holds a proposal for about its weight over the mean weight. The heaviest lies far
        out in some entry, and by itself would double that entry's error if it were held too long.
        """
        heaviest = np.exp(self.ratios.max() - special.logsumexp(self.ratios)) * len(self.ratios)
        wanted = max(_SPARE / max(self.efficiency, 1 / draws), heaviest * _FAR_OUT / np.sqrt(draws))
        return int(np.ceil(min(draws, wanted)))

    def picked(self, places: np.ndarray) -> Proposals:
        return jax.tree.map(lambda x: x.take(places, -1), self)


def proposed(
    proposer: Proposer,
    count: int,
    rng: np.random.Generator,
    tick: Callable[[], object],
    earlier: Proposals | None = None,
) -> Proposals:
    """At least `count` proposals, with any `earlier` ones from the same proposer."""
    parts = [] if earlier is None else [earlier]
    for _ in range(sum(len(x.ratios) for x in parts), count, proposer.density.batch):
        parts.append(_batch(proposer, rng))
        tick()
    return jax.tree.map(lambda *x: np.concatenate(x, -1), *parts)


def _batch(proposer: Proposer, rng: np.random.Generator) -> Proposals:
    """Here u is a Student-t, so that it covers tails that are heavier than a normal's."""
    approximation, density = proposer.approximation, proposer.density
    count, size, dof = density.batch, density.size, _TAILS * density.size
    points, logs = np.zeros((count, 0)), np.zeros(count)
    if (proposal := proposer.guarded) is not None:
        logs = proposal.log_density(points := proposal.sample(rng, count))
    u = rng.standard_normal((size, count)) * np.sqrt(dof / rng.chisquare(dof, count))
    squares = np.einsum("ij,ij->j", u, u)
    logs += importance.student_t_logs(squares, dof, size)
    given = approximation.given(density.setting(points))
    z = approximation.coordinates(given, free := free_part(given.held, u))
    # The held directions of u count as standard normal.
    held = squares - np.einsum("ij,ij->j", free, free) + density.sums.shape[0] * np.log(2 * np.pi)
    ratios = density.logs(given.setting, z) + given.log_jacobian - held / 2 - logs
    ratios = np.where(np.isfinite(ratios), ratios, -np.inf)
    return Proposals(given.setting, z, ratios, given.triangle.least)
