"""Sample a density in a few dimensions from an adapted mixture of Student-t distributions.

The proposals go through an independence Metropolis step, so the result is a set of ordinary Markov
chains, whose ESS and MCSE need no correction. Their importance ratios give the evidence.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp

from .modes import Density
from .search import Landscape, shares

IMPORTANCE_LIMIT = 16  # sampled parameters; with more, NUTS is the better sampler
STRAIGHT = 1e-30  # a bend that does nothing
PILOT = 500  # draws in a round of adaptation
_GUARD = 0.04  # the share of draws from a wide, heavy-tailed copy of each component
_PILOT_GUARD = 0.2  # likewise in a pilot, which has yet to find the tails
_FLOOR = 0.1  # the first share of the components that cover what lies between the modes
_LIGHT = 0.2  # of a typical weight
_MANY = 8  # components, beyond which a pilot grows with them and older pilots are let go
_ROUNDS = 7  # of adaptation; the efficiency seldom rises after that
# The efficiency that ends adaptation. It is asked less of a proposal with many components, and less
# in each round, since a further pilot costs more than a slightly better proposal saves.
_GOOD, _GOOD_FOR_MANY, _EASING = 0.86, 0.6, 0.06
_SPLIT_BELOW = 0.7  # an efficiency at which one component evidently does not fit the shape
_TAILS = (5.0, 12.0, 40.0)  # the degrees of freedom that are tried, from heavy to nearly normal
_FIRST_TAIL = 8.0  # those of the first proposal, and of one with many components


class Mixture(NamedTuple):
    weights: np.ndarray  # (components,)
    centres: np.ndarray  # (components, k)
    roots: np.ndarray  # (components, k, k), the lower factors of the scale matrices
    dof: np.ndarray  # (components,)

    def guarded(self, share: float) -> Mixture:
        heavy = Mixture(
            self.weights * share, self.centres, self.roots * 1.5, np.full_like(self.dof, 2)
        )
        body = self._replace(weights=self.weights * (1 - share))
        return Mixture(*map(np.concatenate, zip(body, heavy, strict=True)))

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        which = rng.choice(len(self.weights), n, p=self.weights)
        unit = rng.standard_normal((n, self.centres.shape[1]))
        unit *= np.sqrt(self.dof[which] / rng.chisquare(self.dof[which]))[:, None]
        return self.centres[which] + np.einsum("nij,nj->ni", self.roots[which], unit)

    def near(self, rng: np.random.Generator, points: np.ndarray, fresh: float) -> np.ndarray:
        """A random step from each point that is reversible under this mixture.

        It draws the component and the scale that the point may have come from, and then renews the
        share `fresh` of that normal's sd.
        """
        logs, squares = self.by_component(points)
        which = np.argmax(logs + rng.gumbel(size=logs.shape), 0)
        dof, centres = self.dof[which], self.centres[which]
        scales = (dof + squares[which, np.arange(len(which))]) / rng.chisquare(
            dof + points.shape[1]
        )
        unit = rng.standard_normal(points.shape) * fresh * np.sqrt(scales)[:, None]
        kept = np.sqrt(1 - fresh**2) * (points - centres)
        return centres + kept + np.einsum("nij,nj->ni", self.roots[which], unit)

    def by_component(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's weighted log density at each point, and the squared distances."""
        k, dof = self.centres.shape[1], self.dof[:, None]
        inverses = np.linalg.inv(self.roots)
        white = (inverses.reshape(-1, k) @ points.T).reshape(len(inverses), k, len(points))
        white -= inverses @ self.centres[..., None]  # a proposal counts both from a mode
        squares = np.einsum("ckn,ckn->cn", white, white)
        size = np.log(np.diagonal(self.roots, 0, 1, 2)).sum(1) - np.log(self.weights)
        return student_t_logs(squares, dof, k) - size[:, None], squares

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.by_component(points)[0], 0)

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> Mixture:
        """A few EM steps on weighted points. The old shape counts as some points more."""
        fitted, k = self, points.shape[1]
        weights = weights * weights.sum() / (weights**2).sum()  # they sum to the effective size
        # Each of many components gets few points, and would shrink onto them.
        old = 1 if len(self.weights) <= _MANY // 2 else _MANY
        for _ in range(6):
            logs, squares = fitted.by_component(points)
            share = np.exp(logs - np.logaddexp.reduce(logs, 0)) * weights
            pull = share * (fitted.dof[:, None] + k) / (fitted.dof[:, None] + squares)
            centres = (pull @ points + old * self.centres) / (pull.sum(1, keepdims=True) + old)
            gaps = points - centres[:, None]
            scatter = (pull[..., None] * gaps).mT @ gaps + old * k * self.roots @ self.roots.mT
            roots = np.linalg.cholesky(scatter / (pull.sum(1) + old * k)[:, None, None])
            mass = share.sum(1) + weights.sum() / max(100, 20 * len(share))
            mass += (old - 1) * len(share) * self.weights
            fitted = Mixture(mass / mass.sum(), centres, roots, fitted.dof)
        return fitted

    def split(self) -> Mixture:
        """Two components for each, pushed apart along a diagonal."""
        step = self.roots.sum(2) * 0.5 / np.sqrt(self.centres.shape[1])
        halves = [
            Mixture(self.weights / 2, self.centres + s, self.roots, self.dof) for s in (step, -step)
        ]
        return Mixture(*map(np.concatenate, zip(*halves, strict=True)))


def box_cox(offsets: np.ndarray, bend: np.ndarray) -> np.ndarray:
    return np.expm1(np.minimum(bend * offsets, 100)) / bend


class Proposal(NamedTuple):
    """A mixture on v = (exp(λ(u − origin)) − 1) / λ, with a λ for each coordinate.

    This is Box and Cox's power of a scale whose log is u. It takes out the skew, and folds up the
    long left tail of a scale that is piled up at zero.
    """

    mixture: Mixture
    origin: np.ndarray
    bend: np.ndarray  # λ, never exactly zero

    def bent(self, points: np.ndarray) -> np.ndarray:
        return box_cox(points - self.origin, self.bend)

    def straight(self, bent: np.ndarray) -> np.ndarray:
        """NaN for what lies beyond the fold."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.origin + np.log1p(self.bend * bent) / self.bend

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        return self.straight(self.mixture.sample(rng, n))

    def near(self, rng: np.random.Generator, points: np.ndarray, fresh: float) -> np.ndarray:
        """See `Mixture.near`. From `fresh` = 1 on, the new points are independent of the old."""
        if fresh >= 1:
            return self.sample(rng, len(points))
        return self.straight(self.mixture.near(rng, self.bent(points), fresh))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At a NaN, where the target's density counts as zero, any finite value will do."""
        points = np.where(np.isfinite(points), points, self.origin)
        return self.mixture.log_density(self.bent(points)) + (points - self.origin) @ self.bend

    def guarded(self, share: float = _GUARD) -> Proposal:
        return self._replace(mixture=self.mixture.guarded(share))

    def rebent(self, points: np.ndarray, weights: np.ndarray) -> Proposal:
        """With the λ that make each coordinate of the weighted points most nearly normal."""
        weights = weights / weights.sum()
        origin = weights @ points
        sd = np.sqrt(weights @ (points - origin) ** 2)
        # Beyond λ = 1, a scale that is piled up at zero would have an unbounded density.
        bends = np.linspace(-1, 1, 24)[:, None] * np.minimum(0.6 / sd, 0.9)
        options = [Proposal(self.mixture, origin, bend) for bend in bends]
        spreads = [weights @ (v - weights @ v) ** 2 for v in (q.bent(points) for q in options)]
        bend = bends[np.argmin(spreads, 0), np.arange(len(sd))]
        new = Proposal(self.mixture, origin, bend)
        centres = self.straight(self.mixture.centres)
        centres = np.where(np.isfinite(centres), centres, origin)
        stretch = np.exp(bend * (centres - origin) - self.bend * (centres - self.origin))
        roots = stretch[..., None] * self.mixture.roots
        return new._replace(mixture=self.mixture._replace(centres=new.bent(centres), roots=roots))


class Proposed(NamedTuple):
    """Points from a proposal, and the target's log density at them."""

    proposal: Proposal
    points: np.ndarray
    logs: np.ndarray

    def ratios(self) -> np.ndarray:
        return self.logs - self.proposal.log_density(self.points)


def efficiency(log_ratios: np.ndarray) -> float:
    """Kish's effective size, as a share of the draws."""
    weights = np.exp(log_ratios - log_ratios.max())
    return float(weights.sum() ** 2 / (weights**2).sum() / len(weights))


def first_proposal(landscape: Landscape) -> Proposal:
    """A component for each mode, and for each floor. Small modes get more than their share."""
    parts = landscape.modes
    weights = shares(parts) + min(0.02, 0.1 / len(parts))
    if floors := landscape.floors:
        parts, weights = parts + floors, np.append(weights, [_FLOOR / len(floors)] * len(floors))
    centres, roots, _ = map(np.array, zip(*parts, strict=True))
    mixture = Mixture(
        weights / weights.sum(), centres - centres[0], roots, np.full(len(parts), _FIRST_TAIL)
    )
    return Proposal(mixture, centres[0], np.full(centres.shape[1], STRAIGHT))


def adapt(
    density: Density,
    proposal: Proposal,
    rng: np.random.Generator,
    boost: int,
    failed: Proposed | None,
) -> tuple[Proposal, float] | None:
    """The proposal fitted to pilot draws, and the last pilot's efficiency.

    It is None if the density is zero at all of a pilot's draws. `boost` multiplies their number,
    and `failed` holds the draws of an earlier attempt, which show where it was too thin.
    """
    count, k = proposal.mixture.centres.shape
    size = boost * max(PILOT * (1 + k // 5), min(50 * count, 8 * PILOT))
    earlier = [] if failed is None or count > _MANY else [failed]
    pilots: list[Proposed] = []
    for turn in range(_ROUNDS):
        guarded = proposal.guarded(_PILOT_GUARD)
        new = guarded.sample(rng, size)
        pilots = [*pilots[-1 if count > _MANY else 0 :], Proposed(guarded, new, density(new))]
        if not np.isfinite(pilots[-1].logs).any():
            return None
        quality = efficiency(pilots[-1].ratios())
        points, logs, ratios = _pooled([*earlier, *pilots])
        weights = np.exp(np.minimum(ratios - np.sort(ratios)[-min(3, len(ratios))], 0))
        # Light points are fitted by a sample of them, which stands for the rest.
        light = _LIGHT * (weights**2).sum() / weights.sum()
        kept = weights > light * rng.random(len(weights))
        some, weights = points[kept], np.maximum(weights[kept], light)
        if count == 1 and len(some) > k:
            proposal = proposal.rebent(some, weights)
        mixture, bent = proposal.mixture, proposal.bent(some)
        if quality < _SPLIT_BELOW and turn in (1, 3) and len(mixture.weights) <= _MANY // 2:
            mixture = mixture.split()
        options = (_FIRST_TAIL,) if count > _MANY else _TAILS
        tails = [mixture._replace(dof=np.full_like(mixture.dof, dof)) for dof in options]
        fits = [proposal._replace(mixture=q.refitted(bent, weights)) for q in tails]
        proposal = min(
            fits, key=lambda q: logsumexp(logs + ratios - q.guarded().log_density(points))
        )
        if quality > (_GOOD_FOR_MANY if count > _MANY else _GOOD) - _EASING * turn:
            break
    return proposal, quality


def _pooled(batches: list[Proposed]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points of positive density, its log, and their ratios to the mixture of all proposals."""
    _, drawn, heights = zip(*batches, strict=True)
    points, logs = np.vstack(drawn), np.concatenate(heights)
    points, logs = points[np.isfinite(logs)], logs[np.isfinite(logs)]
    parts = [np.log(len(batch.logs)) + batch.proposal.log_density(points) for batch in batches]
    return points, logs, logs - np.logaddexp.reduce(parts, 0)


def metropolis(log_ratios: np.ndarray, chains: int, rng: np.random.Generator) -> np.ndarray:
    """Which proposal each chain holds at each step. Each starts from one picked by its weight."""
    starts = rng.choice(len(log_ratios), chains, p=np.exp(log_ratios - logsumexp(log_ratios)))
    bars = (log_ratios + rng.exponential(size=len(log_ratios))).tolist()
    ratios, held = log_ratios.tolist(), np.arange(len(log_ratios)).reshape(chains, -1)
    for chain, current in zip(held, starts.tolist(), strict=True):
        for step, proposed in enumerate(chain.tolist()):
            if bars[proposed] > ratios[current]:
                current = proposed
            chain[step] = current
    return held


def evidence(log_ratios: np.ndarray) -> tuple[float, float]:
    """The log of the density's integral, and its standard error."""
    n = len(log_ratios)
    return float(logsumexp(log_ratios) - np.log(n)), float(
        np.sqrt(max(1 / efficiency(log_ratios) - 1, 0) / n)
    )


def student_t_logs(squares: np.ndarray, dof: np.ndarray | float, size: int) -> np.ndarray:
    """The log density of a standard Student-t of `size` dimensions, at these squared distances."""
    constant = gammaln((dof + size) / 2) - gammaln(dof / 2) - size / 2 * np.log(dof * np.pi)
    return constant - (dof + size) / 2 * np.log1p(squares / dof)
