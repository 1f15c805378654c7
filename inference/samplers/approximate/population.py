"""A batch of chains that share an approximation, a proposal and their tuning."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..importance import Proposal, first_proposal
from ..modes import Mode
from ..search import Landscape
from .density import Setting, Unsuited
from .gaussian import Approximation
from .moves import State, carried_over, move_block, move_sampled_sites, state_at
from .stand_ins import Fitter

GUARD = 0.1  # the share of wide proposals, which is what frees a chain from a far tail
# Shares of accepted moves. A further Hamiltonian step pays below the first, not over the second.
_TOO_FEW, _PLENTY = 0.72, 0.93
_SITES_ACCEPTED = 0.3  # below which the sampled sites take shorter steps
_JUDGED = 100  # moves, from which a share is known well enough
_MOST_STEPS = 32
_RETREATS = 10  # towards the mode, for a chain that has no density where it starts


class Trace(NamedTuple):
    """What the chains went through, a draw at a time."""

    settings: list[Setting]
    blocks: np.ndarray  # (draw, coordinate, chain)
    farthest: float  # the largest entry of u
    least_pivot: float

    @property
    def points(self) -> np.ndarray:
        return np.array([setting.points for setting in self.settings])


class Population:
    def __init__(
        self, approximation: Approximation, mode: Mode, fitter: Fitter, rng: np.random.Generator
    ) -> None:
        self.approximation, self._fitter, self._rng = approximation, fitter, rng
        self.proposal = first_proposal(Landscape([mode], [], True)) if len(mode.point) else None
        self._state, self._fresh, self._steps = _first_state(approximation, mode, rng), 1.0, 1
        self._accepted: list[float] = []  # of the block's moves, since the steps last changed

    @property
    def gradients(self) -> int:
        """That one transition takes."""
        return self._steps + (self.proposal is not None)

    def run(self, draws: int, thinning: int, tuning: bool, tick: Callable[[], object]) -> Trace:
        proposal = None if self.proposal is None else self.proposal.guarded(GUARD)
        settings, blocks = [], np.empty((draws, *self._state.place.z.shape))
        farthest, least = 0.0, 1.0
        for block in blocks:
            for _ in range(thinning):
                self._step(proposal, tuning)
            given, place = self._state
            settings.append(given.setting)
            block[:] = place.z
            farthest = max(farthest, np.abs(place.u).max())
            least = min(least, given.triangle.least.min())
            tick()
        return Trace(settings, blocks, farthest, least)

    def _step(self, proposal: Proposal | None, tuning: bool) -> None:
        approximation, chains = self.approximation, self.approximation.density.batch
        if proposal is not None:
            self._state, share = move_sampled_sites(
                approximation, self._state, proposal, self._fresh, self._rng
            )
            if tuning:
                change = np.exp((share - _SITES_ACCEPTED) * np.sqrt(chains) / 8)
                self._fresh = min(self._fresh * change, 1.2)
        self._state, share = move_block(approximation, self._state, self._steps, self._rng)
        self._accepted.append(share)
        judged = tuning and len(self._accepted) * chains >= _JUDGED
        if judged and np.mean(self._accepted) < _TOO_FEW:
            self._steps = min(self._steps + 1 + self._steps // 3, _MOST_STEPS)
            self._accepted = []

    def refit(self, trace: Trace) -> None:
        """Fit the proposal and the stand-ins to where the chains have lately been."""
        points = np.hstack(trace.points[len(trace.blocks) // 3 :]).T
        mode, bend = Mode(points.mean(0), np.zeros((0, 0)), 0.0), np.zeros(0)
        if self.proposal is not None:
            weights = np.ones(len(points))
            bent = self.proposal.rebent(points, weights)
            self.proposal = bent._replace(mixture=bent.mixture.refitted(bent.bent(points), weights))
            mode = mode._replace(root=np.linalg.cholesky(np.atleast_2d(np.cov(points.T))))
            bend = bent.bend
        stand_ins = self._fitter.wide(self.approximation, mode, bend)
        self.approximation = Approximation(self.approximation.density, stand_ins)
        self._state = carried_over(self.approximation, self._state, self._rng)
        if self._accepted and np.mean(self._accepted) > _PLENTY:
            self._steps = max(self._steps - 1, 1)
        self._accepted = []


def _first_state(approximation: Approximation, mode: Mode, rng: np.random.Generator) -> State:
    density = approximation.density
    offsets = rng.standard_normal((density.batch, len(mode.point))) @ mode.root.T
    u = rng.standard_normal((density.size, density.batch))
    for _ in range(_RETREATS):
        state = state_at(approximation, mode.point + offsets, u)
        if (valid := np.isfinite(state.place.force.sum(0) + state.place.excess)).all():
            return state
        offsets[~valid], u[:, ~valid] = offsets[~valid] / 4, u[:, ~valid] / 4
    raise Unsuited("the approximation found no point of finite density")
