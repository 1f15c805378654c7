"""Two Metropolis moves for a batch of chains, in the coordinates (sampled sites, u).

There the exact log density is excess − ½‖u‖², and the excess would be the marginal density of the
sampled sites if the approximation were exact.
"""

from typing import NamedTuple

import jax
import numpy as np

from ..importance import Proposal
from .gaussian import Approximation, Conditional, free_part


class Place(NamedTuple):
    """Where the block is. The last axis of each array is the chain."""

    u: np.ndarray
    z: np.ndarray
    excess: np.ndarray
    force: np.ndarray  # its gradient in u


class State(NamedTuple):
    given: Conditional
    place: Place


def place_at(approximation: Approximation, given: Conditional, u: np.ndarray) -> Place:
    free = free_part(given.held, u)
    z = approximation.coordinates(given, free)
    logs, gradient = approximation.density(given.setting, z)
    excess = logs + given.log_jacobian + np.einsum("ij,ij->j", free, free) / 2
    excess = np.where(np.isfinite(excess), excess, -np.inf)
    return Place(u, z, excess, approximation.whitened(given, gradient) + free)


def state_at(approximation: Approximation, points: np.ndarray, u: np.ndarray) -> State:
    given = approximation.given(approximation.density.setting(points))
    return State(given, place_at(approximation, given, u))


def carried_over(approximation: Approximation, state: State, rng: np.random.Generator) -> State:
    """The same points and block, in the coordinates of another approximation."""
    given, noise = (
        approximation.given(state.given.setting),
        rng.standard_normal(state.place.u.shape),
    )
    u = approximation.noise_of(given, state.place.z) + noise - free_part(given.held, noise)
    return State(given, place_at(approximation, given, u))


def move_sampled_sites(
    approximation: Approximation,
    state: State,
    proposal: Proposal,
    fresh: float,
    rng: np.random.Generator,
) -> tuple[State, float]:
    """Propose other points with u held, so that the block follows. Also the share accepted."""
    old = state.given.setting.points.T
    points = proposal.near(rng, old, fresh)
    new = state_at(approximation, points, state.place.u)
    before, after = np.split(proposal.log_density(np.vstack([old, points])), 2)
    return _chosen(state, new, new.place.excess - after - (state.place.excess - before), rng)


def move_block(
    approximation: Approximation, state: State, steps: int, rng: np.random.Generator
) -> tuple[State, float]:
    """A Hamiltonian quarter turn in so many steps. Also the share accepted.

    The Gaussian part is a rotation, which is exact, and only the excess acts as a force.
    """
    given, place = state
    momentum = rng.standard_normal(place.u.shape)
    # A chain on a steep wall needs a short step now and then.
    angles = np.pi / 2 / steps * (1.1 - rng.random(len(place.excess)) ** 8)
    cos, sin, kick = np.cos(angles), np.sin(angles), angles / 2
    before = _energy(place, momentum)
    for _ in range(steps):
        momentum = momentum + kick * place.force
        u, momentum = cos * place.u + sin * momentum, cos * momentum - sin * place.u
        place = place_at(approximation, given, u)
        momentum += kick * place.force
    place, share = _chosen(state.place, place, before - _energy(place, momentum), rng)
    return State(given, place), share


def _energy(place: Place, momentum: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->j", place.u, place.u) + np.einsum("ij,ij->j", momentum, momentum)
    return squares / 2 - place.excess


def _chosen[T](old: T, new: T, log_ratios: np.ndarray, rng: np.random.Generator) -> tuple[T, float]:
    accepted = log_ratios + rng.exponential(size=len(log_ratios)) > 0
    return where(accepted, new, old), float(accepted.mean())


def where[T](chosen: np.ndarray, first: T, second: T) -> T:
    """The first for the chosen chains, and the second for the others."""
    return jax.tree.map(lambda a, b: np.where(chosen, a, b), first, second)
