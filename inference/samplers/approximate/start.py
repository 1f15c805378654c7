"""The first approximation: Newton steps in the block, and then fits in turn with climbs."""

from functools import partial

import numpy as np

from ..modes import Mode, climb, distances
from .density import JointDensity, Unsuited
from .gaussian import Approximation, StandIns, free_part
from .stand_ins import Fitter

_ROUNDS = 40  # of Newton steps; a Poisson rate that starts e³⁰ too high takes about thirty
_WIDE_ROUNDS = 10
_CLIMB_EVERY = 5  # Newton steps, in case a noise far from the data's is what holds them up
_SETTLED = 0.5  # sds that each sampled value may still move by, since the warm-up goes on from here
_GAIN = 0.02  # of log density for each coordinate, likewise
_LENGTHS = np.array([0, 1 / 4096, 1 / 256, 1 / 32, 1 / 8, 0.4, 1, 2.5])  # of a Newton step
_FIRST_SD = 0.3  # of the sampled sites, before anything is known of them


def first_approximation(
    density: JointDensity, fitter: Fitter, rng: np.random.Generator
) -> tuple[Approximation, Mode]:
    """Stand-ins that hold over the posterior, and about the marginal mode of the sampled sites."""
    k, noise = density.space.k, rng.standard_normal((density.size, 1))
    approximation, mode = _at_a_mode(density, fitter, noise)
    for number in range(_WIDE_ROUNDS):
        stand_ins = fitter.wide(approximation, mode, approximation.stand_ins.bend)
        approximation = Approximation(density, stand_ins)
        before, mode = mode, _climbed(approximation, mode, noise)
        if number and distances(before.point[None], [mode]) <= _SETTLED * np.sqrt(k):
            break
    return approximation, mode


def at_the_origin(density: JointDensity) -> tuple[Approximation, Mode]:
    """What is assumed before any step: each predictor is within about one of where it starts."""
    k, z = density.space.k, np.zeros((density.size, 1))
    mode = Mode(np.zeros(k), _FIRST_SD * np.eye(k), 0.0)
    rows = density.predictors(density.setting(mode.point[None]).phi, z)
    return Approximation(density, StandIns.fixed(np.ones(len(rows)), rows, mode.point)), mode


def rough_marginal(
    approximation: Approximation, noise: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """The log density of the sampled sites with u held at `noise`: about their marginal one."""
    density, parts = approximation.density, [np.zeros(0)]
    for start in range(0, len(points), density.batch):
        given = approximation.given(density.setting(points[start : start + density.batch]))
        u = free_part(given.held, np.broadcast_to(noise, given.half.shape))
        found = density.logs(given.setting, approximation.coordinates(given, u))
        parts.append(found + given.log_jacobian + (u**2).sum(0) / 2)
    logs = np.concatenate(parts)
    return np.where(np.isfinite(logs), logs, -np.inf)


def _at_a_mode(
    density: JointDensity, fitter: Fitter, noise: np.ndarray
) -> tuple[Approximation, Mode]:
    """Laplace's approximation of the block, and the mode of the sampled sites under it."""
    (approximation, mode), z = at_the_origin(density), np.zeros((density.size, 1))
    for number in range(1, _ROUNDS):
        shift = z - _mean(approximation, mode.point)
        approximation = Approximation(density, fitter.local(approximation, mode.point, shift))
        z, gain = _newton_step(approximation, mode.point, z)
        if (settled := gain < 1 + _GAIN * density.size) or not number % _CLIMB_EVERY:
            before, mode = mode, _climbed(approximation, mode, noise)
            if settled and np.abs(mode.point - before.point).max(initial=0) < 1:
                break
            z = z + _mean(approximation, mode.point) - _mean(approximation, before.point)
    return approximation, mode


def _climbed(approximation: Approximation, mode: Mode, noise: np.ndarray) -> Mode:
    if not len(mode.point):
        return mode
    marginal = partial(rough_marginal, approximation, noise)
    if not (found := climb(marginal, mode.point[None], mode.spread[None] / 10, [])):
        raise Unsuited("the sampled sites have no mode under the approximation")
    return found[0]


def _mean(approximation: Approximation, point: np.ndarray) -> np.ndarray:
    given = approximation.given(approximation.density.setting(point[None]))
    return approximation.coordinates(given, np.zeros(1))


def _newton_step(
    approximation: Approximation, point: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, float]:
    """The best point on the line from z through the Gaussian's mean, and what it gains."""
    density = approximation.density
    trials = z + _LENGTHS * (_mean(approximation, point) - z)
    logs = density.logs(density.setting(np.tile(point, (len(_LENGTHS), 1))), trials)
    if not np.isfinite(logs[best := logs.argmax()]) or not np.isfinite(trials).all():
        raise Unsuited("the approximation found no point of finite density")
    return trials[:, [best]], logs[best] - logs[0]
