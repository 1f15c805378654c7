"""Look for modes other than the one that the approximation has settled in."""

from functools import partial

import numpy as np

from ..coverage import passes_a_peak
from ..modes import Mode, distances
from ..search import Effort, search
from ..sweeps import VALLEY
from ..tails import require_falling
from .density import Unsuited
from .gaussian import Approximation, Conditional, free_part
from .moves import Place, place_at, where
from .stand_ins import Fitter
from .start import rough_marginal

_REACH = 300.0  # sds of the approximation, out to which the block is looked at
_ROUNDING = 1e-6  # of a term's slope, or in nats for each sd
_CLIMBS = 40  # steps, in which a scout can double its stride out to that reach and come back
_LOWER = 10.0  # in log density, below which another mode holds no mass that shows
_COARSE, _FINE = 128, 1024  # places on a line
_MOST_COLOURS = 64  # sets of coordinates that get a line each
_FAR, _HEAVY = 10.0, 0.005  # sds that the chains seldom pass, and a mass there that would be missed
_SAME = 3.0  # sds between two tops of one hill, besides one for each coordinate
_CLOUD = 200  # points that outline the mode of the sampled sites


class SeveralModes(Unsuited):
    """The posterior has a second mode of real mass."""


def require_one_mode_of_sites(
    approximation: Approximation, mode: Mode, rng: np.random.Generator
) -> None:
    """Sweep each scale over its prior's range. A site on the reals may also have a mirror image."""
    density, k = approximation.density, len(mode.point)
    marginal = partial(rough_marginal, approximation, np.zeros((density.size, 1)))
    prior, intricate = density.space.prior, density.space.intricate
    effort = Effort.at_cost(density.likelihood.work + density.space.own_width, intricate)
    require_falling(marginal, mode, prior.shapes, density.joint.analysis.structure.flat_sites)
    if intricate or prior.unbounded.any():
        modes, _, complete = search(marginal, prior.far, effort, rng)
        several = not complete or len(modes) != 1 or distances(mode.point[None], modes) > _SAME + k
    else:
        cloud = mode.point + 2 * rng.standard_normal((_CLOUD, k)) @ mode.root.T
        several = passes_a_peak(
            marginal, prior.far, np.vstack([cloud, mode.point])[None], effort, rng
        )
    if several:
        raise Unsuited("the sampled sites may have several modes")


def is_concave(
    approximation: Approximation, mode: Mode, fitter: Fitter, rng: np.random.Generator
) -> bool:
    """Whether every term's slope falls along a long line through the mode.

    The block then has one mode at each point of the sampled sites.
    """
    density = approximation.density
    means, sds, *_ = fitter.averages(approximation, mode.point[None], 1.0, np.zeros(1))
    sds = sds * rng.choice([-1, 1], sds.shape)  # lest the predictors of one term move as one
    values = [np.repeat(x, density.batch, -1) for x in density.setting(mode.point[None]).values]
    places = _places(_FINE if density.has_few_terms else density.batch)
    for start in range(0, len(places) - 1, density.batch - 1):
        part = places[start : start + density.batch]
        given = [x[..., : len(part)] for x in values], means + sds * part
        slopes, terms = density.likelihood.slopes_by_terms(*given)
        rises = np.diff(slopes * sds) > _ROUNDING * (1 + np.abs(slopes * sds)[:, 1:])
        # Where a probability is clipped at its bound, its slope drops to zero without another mode.
        if (rises & (np.diff(terms) == 0)).any():
            return False
    return True


def require_light_lines(approximation: Approximation, mode: Mode, rng: np.random.Generator) -> None:
    """Raise if some coordinate, with the others held, has a second peak or a heavy tail.

    Coordinates that share no row move together, and each one's slope gives its own profile.
    """
    import networkx as nx
    from scipy.integrate import cumulative_trapezoid

    density, given = approximation.density, _at_the_mode(approximation, mode)
    centre = approximation.coordinates(given, np.zeros(1))
    noise = free_part(given.held, rng.standard_normal(centre.shape))
    spread = approximation.coordinates(given, noise) - centre
    sds = np.sqrt(np.mean(spread**2, 1, keepdims=True))
    colouring = nx.greedy_color(nx.from_scipy_sparse_array(density.couplings))
    colours = np.array([colouring[j] for j in range(density.size)])
    if colours.max() >= _MOST_COLOURS:
        raise Unsuited("the likelihood is not log-concave, and too many coordinates share its rows")
    batches = -(-(_FINE if density.has_few_terms else _COARSE) // density.batch)
    places, heavy = _places(batches * density.batch), False
    for colour in range(colours.max() + 1):
        moving = colours[:, None] == colour
        parts = (centre + moving * sds * x for x in np.split(places, batches))
        pulls = np.hstack([(density(given.setting, z)[1] * sds)[moving[:, 0]] for z in parts])
        for side in slice(len(places) // 2, None), slice(len(places) // 2 - 1, None, -1):
            at = places[side]
            heights = cumulative_trapezoid(pulls[:, side], at, initial=0)
            rises = heights - np.fmin.accumulate(heights, 1)
            if ((heights > -_LOWER) & (rises > VALLEY)).any():
                raise SeveralModes("the likelihood has several modes")
            masses = np.nan_to_num(np.exp(heights) * np.abs(np.gradient(at)))
            heavy |= (masses[:, np.abs(at) > _FAR].sum(1) > _HEAVY * masses.sum(1)).any()
    if heavy:
        raise Unsuited("the posterior has a tail that no Gaussian approximation reaches")


def _places(count: int) -> np.ndarray:
    """In sds: evenly spaced near zero, and by equal factors further out."""
    return np.sinh(np.linspace(-1, 1, count) * np.arcsinh(_REACH))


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
    if ((heights > heights[0] - _LOWER) & (lowest < lower_end - VALLEY)).any():
        raise SeveralModes("the likelihood has several modes")


def _at_the_mode(approximation: Approximation, mode: Mode) -> Conditional:
    density = approximation.density
    return approximation.given(density.setting(np.tile(mode.point, (density.batch, 1))))


def _heights(place: Place) -> np.ndarray:
    return np.nan_to_num(place.excess - (place.u**2).sum(0) / 2, nan=-np.inf, neginf=-np.inf)
