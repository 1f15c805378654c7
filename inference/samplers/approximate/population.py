"""A batch of Markov chains that share a proposer and their tuning, and the judging of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ..importance import Proposal
from .density import Setting, Unsuited
from .moves import State, carried_over, move_block, move_sampled_sites, state_at
from .proposer import Proposer

# Shares of accepted moves.
_TOO_FEW, _PLENTY = 0.72, 0.93  # of the block's: a further Hamiltonian step pays, or one fewer does
_SITES_ACCEPTED = 0.3  # below which the sampled sites take shorter steps
_JUDGED = 100  # moves, from which a share is known well enough
_MOST_STEPS = 32
_RETREATS = 10  # towards the mode, for a chain that has no density where it starts

_STAGE, _SHORTEST = 384, 8  # transitions of all chains, and of each, in a stage of the warm-up
_STAGES = 14
_WATCHED = 16  # coordinates of the block, besides the sampled sites, that the warm-up follows
_ARRIVED = 3.3  # standard errors between the chains' means at the two ends of a stage
_MEASURABLE = 2.5  # autocorrelation times in a stage, from which its estimate of that time holds
_FEWEST_DRAWS = 32  # of each chain, to judge the chains by
_AIM, _SLOWEST = 2.0, 6.0  # draws for an effective draw: what is thinned to, and what is too many
_HOPELESS = 500  # gradients for an effective draw, which is about what NUTS takes on a hard model


class Trace(NamedTuple):
    """What the chains went through. Arrays have the shape (draw, ..., chain)."""

    setting: Setting
    z: np.ndarray
    pivots: np.ndarray  # see `Triangle.least`


class Population:
    def __init__(
        self, proposer: Proposer, rng: np.random.Generator, tick: Callable[[], object]
    ) -> None:
        self.proposer, self._rng, self._tick = proposer, rng, tick
        self._state, self._fresh, self._steps = _first_state(proposer, rng), 1.0, 1
        self._accepted: list[float] = []  # of the block's moves, since the steps last changed

    def sample(self, count: int) -> Trace:
        """At least so many draws after a warm-up, thinned until every entry mixes well."""
        length = max(-(-count // self.proposer.density.batch), _FEWEST_DRAWS)
        thinning = max(round(self._warm_up() / _AIM), 1)
        while True:
            trace = self._run(length, thinning, tuning=False)
            slowest = np.append(_lags(trace.z), _lags(trace.setting.points)).max()
            if slowest < _SLOWEST:
                return trace
            self._require_hope(slowest * thinning)
            self._refit(np.hstack(trace.setting.points).T)  # a tail may be what holds chains up
            thinning *= 2

    def _warm_up(self) -> float:
        """Run and refit in stages until the chains arrive. Returns their autocorrelation time."""
        density = self.proposer.density
        length = max(_STAGE // density.batch, _SHORTEST)
        for stage in range(_STAGES):
            setting, z, _ = self._run(length, 1, tuning=True)
            watched = np.hstack([setting.points, z[:, :: max(density.size // _WATCHED, 1)]])
            lag, (early, late) = _lags(watched).max(), watched[[0, -1]]
            error = np.sqrt((early.var(1, ddof=1) + late.var(1, ddof=1)) / density.batch)
            measured = length > _MEASURABLE * lag
            if stage and measured and (np.abs((late - early).mean(1)) <= _ARRIVED * error).all():
                return lag
            self._require_hope(lag)
            self._refit(np.hstack(setting.points[length // 3 :]).T)
            length *= 1 if measured or not stage else 2
        raise Unsuited("the chains from a Gaussian approximation did not settle")

    def _require_hope(self, lag: float) -> None:
        if not lag * (self._steps + 1) < _HOPELESS:
            raise Unsuited("the chains from a Gaussian approximation mixed too slowly")

    def _run(self, draws: int, thinning: int, *, tuning: bool) -> Trace:
        proposal, kept = self.proposer.guarded, []
        for _ in range(draws):
            for _ in range(thinning):
                self._step(proposal, tuning)
                self._tick()
            given, place = self._state
            kept.append(Trace(given.setting, place.z, given.triangle.least))
        return jax.tree.map(lambda *x: np.array(x), *kept)

    def _step(self, proposal: Proposal | None, tuning: bool) -> None:
        approximation, chains = self.proposer.approximation, self.proposer.density.batch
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

    def _refit(self, points: np.ndarray) -> None:
        self.proposer = self.proposer.refitted(points, np.ones(len(points)))
        self._state = carried_over(self.proposer.approximation, self._state, self._rng)
        if self._accepted and np.mean(self._accepted) > _PLENTY:
            self._steps = max(self._steps - 1, 1)
        self._accepted = []


def _first_state(proposer: Proposer, rng: np.random.Generator) -> State:
    density, mode = proposer.density, proposer.mode
    offsets = rng.standard_normal((density.batch, len(mode.point))) @ mode.root.T
    u = rng.standard_normal((density.size, density.batch))
    for _ in range(_RETREATS):
        state = state_at(proposer.approximation, mode.point + offsets, u)
        if (valid := np.isfinite(state.place.force.sum(0) + state.place.excess)).all():
            return state
        offsets[~valid], u[:, ~valid] = offsets[~valid] / 4, u[:, ~valid] / 4
    raise Unsuited("the approximation found no point of finite density")


def _lags(x: np.ndarray) -> np.ndarray:
    """The autocorrelation time of each entry, from the spread of the chains' means.

    `x` has the shape (draw, entry, chain). The estimate cannot exceed the number of draws.
    """
    between = x.mean(0).var(-1, ddof=1)
    total = between + x.var(0).mean(-1)
    return np.divide(len(x) * between, total, out=np.zeros(len(total)), where=total > 0)
