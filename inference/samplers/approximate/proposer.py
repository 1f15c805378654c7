"""A proposal for the sampled sites together with the block's approximation, and their refitting."""

from typing import NamedTuple

import numpy as np

from ..importance import Proposal, first_proposal
from ..modes import Mode
from ..search import Landscape
from .density import JointDensity, Unsuited
from .gaussian import Approximation
from .stand_ins import Fitter

_GUARD = 0.06  # the share of wide proposals, which cover a far tail


class Proposer(NamedTuple):
    approximation: Approximation
    mode: Mode  # the centre and the spread of the sampled sites
    proposal: Proposal | None  # None if there are no sampled sites
    fitter: Fitter

    @staticmethod
    def at(approximation: Approximation, mode: Mode, fitter: Fitter) -> Proposer:
        proposal = first_proposal(Landscape([mode], [], True)) if len(mode.point) else None
        return Proposer(approximation, mode, proposal, fitter)

    @property
    def density(self) -> JointDensity:
        return self.approximation.density

    @property
    def guarded(self) -> Proposal | None:
        return None if self.proposal is None else self.proposal.guarded(_GUARD)

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> Proposer:
        """To weighted draws of the sampled sites, of shape (n, k)."""
        mode, proposal, bend = self.mode, self.proposal, np.zeros(0)
        if proposal is not None:
            points, weights = points[weights > 0], weights[weights > 0]
            proposal = proposal.rebent(points, weights)
            mixture, bend = proposal.mixture.refitted(proposal.bent(points), weights), proposal.bend
            proposal, spread = (
                proposal._replace(mixture=mixture),
                np.cov(points.T, aweights=weights),
            )
            try:
                mode = Mode(proposal.origin, np.linalg.cholesky(np.atleast_2d(spread)), 0.0)
            except np.linalg.LinAlgError:
                raise Unsuited("the sampled sites did not move under the approximation") from None
        approximation = Approximation(
            self.density, self.fitter.wide(self.approximation, mode, bend)
        )
        return Proposer(approximation, mode, proposal, self.fitter)
