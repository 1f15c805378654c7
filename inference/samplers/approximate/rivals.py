"""Look for modes other than the one that the approximation has settled in."""

from functools import partial

import numpy as np

from ..coverage import passes_a_peak
from ..modes import Mode
from ..search import Effort, search
from .density import Unsuited
from .gaussian import Approximation, Conditional, free_part
from .moves import Place, place_at, where
from .start import rough_marginal

_REACH = 300.0  # sds of the approximation, out to which the block is looked at
_ROUNDING = 1e-6  # of a term's slope at the mode, plus its change over one sd
_CLIMBS = 40  # steps, in which a scout can double its stride out to that reach and come back
_LOWER = 10.0  # in log density, below which another mode holds no mass that shows
_VALLEY = 3.0  # a depth in log density that chains seldom cross
_CLOUD = 200  # points that outline the mode of the sampled sites


class SeveralModes(Unsuited):
    """The posterior has a second mode of real mass."""


def require_one_mode_of_sites(
    approximation: Approximation, mode: Mode, rng: np.random.Generator
) -> None:
    """Sweep each scale over its prior's range. A site on the reals may also have a mirror image."""
    density, k = approximation.density, len(mode.point)
    marginal = partial(rough_marginal, approximation, np.zeros((density.size, 1)))
    prior, effort = density.space.prior, Effort.at_cost(density.likelihood.work, False)
    if prior.unbounded.any():
        modes = search(marginal, prior.far, k, effort, rng).modes
        several = len(modes) > 1 and modes[1].log_mass > modes[0].log_mass - _LOWER
    else:
        cloud = mode.point + 2 * rng.standard_normal((_CLOUD, k)) @ mode.root.T
        several = passes_a_peak(
            marginal, prior.far, np.vstack([cloud, mode.point])[None], effort, rng
        )
    if several:
        raise Unsuited("the sampled sites may have several modes")


def is_concave(approximation: Approximation, mode: Mode, rng: np.random.Generator) -> bool:
    """Whether every term's slope falls along a long line through the mode.

    The block then has one mode at each point of the sampled sites.
    """
    density, given = approximation.density, _at_the_mode(approximation, mode)
    reaches = np.geomspace(1, _REACH, density.batch // 2)
    u = rng.standard_normal((density.size, 1)) * np.append(-reaches[::-1], reaches)
    z = approximation.coordinates(given, free_part(given.held, u))
    rows = density.predictors(given.setting.phi, z)
    slopes = density.likelihood(given.setting.values, rows)[1]
    # Where a probability is clipped at its bound, the slope drops to zero without another mode.
    slopes = np.where(slopes == 0, np.nan, slopes)
    rises = np.diff(slopes) * np.sign(np.diff(rows))
    sizes = np.abs(slopes[:, 1:]) + np.nanmax(
        np.abs(slopes[:, len(reaches) - 1 :][:, :2]), initial=0
    )
    return not (rises > _ROUNDING * sizes).any()


def require_one_mode_of_block(
    approximation: Approximation, mode: Mode, rng: np.random.Generator
) -> None:
    """Climb from far and wide, and raise if some end is high and lies beyond a valley."""
    density, given = approximation.density, _at_the_mode(approximation, mode)
    reaches = np.append(0, np.geomspace(1, _REACH, density.batch - 1))
    u = free_part(given.held, rng.standard_normal((density.size, density.batch)) * reaches)
    place, strides = place_at(approximation, given, u), np.ones(density.batch)
    for _ in range(_CLIMBS):
        trial = place_at(approximation, given, place.u + strides * (place.force - place.u))
        higher = _heights(trial) > _heights(place)
        place, strides = where(higher, trial, place), strides * np.where(higher, 2.0, 0.25)
    heights = _heights(place)
    lower_end, lowest = np.minimum(heights, heights[0]), heights
    for share in 0.25, 0.5, 0.75:
        between = share * place.u + (1 - share) * place.u[:, :1]
        lowest = np.minimum(lowest, _heights(place_at(approximation, given, between)))
    if ((heights > heights[0] - _LOWER) & (lowest < lower_end - _VALLEY)).any():
        raise SeveralModes("the likelihood has several modes")


def _at_the_mode(approximation: Approximation, mode: Mode) -> Conditional:
    density = approximation.density
    return approximation.given(density.setting(np.tile(mode.point, (density.batch, 1))))


def _heights(place: Place) -> np.ndarray:
    return np.nan_to_num(place.excess - (place.u**2).sum(0) / 2, nan=-np.inf, neginf=-np.inf)
