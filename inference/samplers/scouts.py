"""Chains that start independently of a result, to look for a mode that it lacks.

A scout does not have to converge, and its draws never enter the verdict's tests. It stops as soon
as it arrives among the result's draws. One that settles elsewhere counts only if the mass there,
estimated from its log densities and its spread, is real.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from ..model.call import Call, float64
from ..tracing.compiled import compile_with_data
from .modes import Density
from .nuts import STRIDE, Frame, Sampler
from .points import site_sizes, smallest_sites
from .priors import PriorPoints
from .sweeps import UNMOVED, bulk, grid, resolve, sweep, widen

_SCOUTS = 4  # of each kind; eight that fall either way miss one of two equal modes once in 256
_REAL = 0.01  # the least mass of a mode, beside the result's, that the result must not lack
_TRAVEL = 6  # strides in which a scout finds its mode
_TRAVEL_STEPS = 1500  # leapfrog steps for them, which a badly scaled model would take in two draws
_SETTLED = 12  # strides after the warm-up, from which a mode's mass is estimated
_SETTLING_STEPS = 30_000  # for the warm-up and those, about what the main chains take in all
_PLACES = 256  # on each line at first
_FINER = 40_000  # places that may be added on all lines together, which resolve 3,000 ripples
_RIPPLED = 4  # peaks on a line, which are more than a symmetry would make
_BATCH = 64  # points in one compiled call


class Missed(NamedTuple):
    """A mode that a scout settled in and the result lacks."""

    point: np.ndarray  # the scout's mean
    log_ratio: float  # of its mass to that of the main chains' mode
    certain: bool  # whether the mass is real even if the estimate is as far off as it may be


class Cloud:
    """The region that some points fill, whatever its shape."""

    def __init__(self, points: np.ndarray) -> None:
        points = points[np.isfinite(points).all(1)]
        self._frame = Frame.whitening(points)
        self._white, self._sorted = self._frame.positions(points), np.sort(points, axis=0)
        # The typical span of a quarter of the points is 0.7 sd of one mode, even among several.
        quarter = max(len(points) // 4, 1)
        spans = self._sorted[quarter:] - self._sorted[:-quarter]
        self._span = np.maximum(np.quantile(spans, 0.25, axis=0), 1e-300)
        some = self._squares(self._white[:: -(-len(points) // 200)])
        self._reach = max(np.where(some > 1e-9, some, np.inf).min(1).max(), 1e-9)

    def remoteness(self, points: np.ndarray) -> np.ndarray:
        """Up to 1 for points that are near one of the cloud's, and in no gap of any coordinate."""
        nearest = [
            self._squares(self._frame.positions(points[start : start + 500])).min(1)
            for start in range(0, len(points), 500)
        ]
        found = np.sqrt(np.maximum(np.concatenate(nearest), 0) / self._reach)
        for values, own, span in zip(points.T, self._sorted.T, self._span, strict=True):
            after = np.clip(np.searchsorted(own, values), 1, len(own) - 1)
            gap = np.minimum(np.abs(own[after] - values), np.abs(own[after - 1] - values))
            found = np.maximum(found, gap / span)
        return found

    def _squares(self, white: np.ndarray) -> np.ndarray:
        return (white**2).sum(1)[:, None] + (self._white**2).sum(1) - 2 * white @ self._white.T


def missed_mode(
    sampler: Sampler, call: Call, chains: np.ndarray, heights: np.ndarray, seed: int, sweeps: bool
) -> Missed | None:
    """A mode of real mass outside the draws that the sampler is whitened by, if a scout finds one.

    Args:
        chains: the main chains' points, of shape (chain, draw, size).
        heights: their log densities.
        sweeps: whether to look along single coordinates too, for modes too narrow to fall into.
    """
    assert sampler.near is not None
    rng, home, doubtful = np.random.default_rng(seed), Cloud(sampler.near), None
    # A mode 100 times as wide in every coordinate, and 30 lower still, could not make up for this.
    lowest = heights.mean(1).max() - 5 * sampler.size - 30
    for start, frames in _starts(sampler, call, rng, sweeps):
        away = _follow(sampler, home, start, frames, lowest, rng)
        if away is None or np.mean(Cloud(away[0]).remoteness(sampler.near) <= 1) > _REAL / 10:
            continue
        n = min(len(away[0]), chains.shape[1])
        own = max(_log_mass(x[-n:], logs[-n:]) for x, logs in zip(chains, heights, strict=True))
        ratio = _log_mass(away[0][-n:], away[1][-n:]) - own
        error = 1 + np.sqrt(sampler.size) / 2  # the sds' errors add up over the coordinates
        if ratio - error > np.log(_REAL):
            return Missed(away[0].mean(0), ratio, True)
        if ratio + error > np.log(_REAL):
            doubtful = Missed(away[0].mean(0), ratio, False)
    return doubtful


def _starts(
    sampler: Sampler, call: Call, rng: np.random.Generator, sweeps: bool
) -> Iterator[tuple[np.ndarray, list[Frame]]]:
    """Each scout's start, and the coordinates that it moves in, one after the other.

    It sets out as stock NUTS would. Whitened coordinates then hurry a badly scaled model along.
    """
    prior, both = PriorPoints(call, list(sampler.shapes)), [sampler.frame.plain(), sampler.frame]
    for start in [*rng.uniform(-2, 2, (_SCOUTS, sampler.size)), *prior(rng, _SCOUTS)]:
        yield start, both
    for start in _other_peaks(sampler, call, prior, rng) if sweeps else ():
        yield start, [sampler.frame]


def _other_peaks(
    sampler: Sampler, call: Call, prior: PriorPoints, rng: np.random.Generator
) -> list[np.ndarray]:
    """The highest other peaks of the model's own density, on lines through a draw of the result."""
    assert sampler.near is not None
    spread, batch = prior.far(rng, _PLACES), _batched(sampler.log_density, call, sampler.size)

    def density(points: np.ndarray) -> np.ndarray:
        logs = batch(points)
        return np.where(np.isfinite(logs), logs, -np.inf)

    near = sampler.near[np.isfinite(sampler.near).all(1)]
    through, sd = rng.choice(near), near.std(0) + 1e-9
    sizes = site_sizes(sampler.shapes)
    axes = smallest_sites(sampler.shapes)
    grids = {j: grid(spread[:, j], through[j], sd[j], _PLACES, rng) for j in axes}
    # Only on a sign of trouble, since extreme values can make a solver in the model crawl.
    unmoved = prior.unbounded & (np.repeat(sizes, sizes) == 1) & (sd > UNMOVED * bulk(spread)[1])
    lines = [
        widen(density, line, spread[:, line.axis], _PLACES, rng)
        if unmoved[line.axis] or len(line.peaks()) > 1
        else line
        for line in sweep(density, through, grids)
    ]
    lines = sorted((x for x in lines if len(x.peaks()) > 1), key=lambda x: len(x.peaks()))
    rippled, free = [x.axis for x in lines if len(x.peaks()) >= _RIPPLED], prior.unbounded
    free[rippled] = False
    refit = None
    if rippled and free.any():
        gradient = _batched(jax.grad(sampler.log_density), call, sampler.size)
        refit = _Refit(density, gradient, free, Frame.whitening(near[:, free]).factor)

    found: list[tuple[float, np.ndarray]] = []
    left = _FINER
    for done, coarse in enumerate(lines):
        own = refit if coarse.axis in rippled else None
        along = density if own is None else own.density
        (start,) = sweep(along, through, {coarse.axis: coarse.places})
        line, _ = resolve(along, start, left // (len(lines) - done), rng, spread[:, coarse.axis])
        left -= len(line.places) - len(coarse.places)
        before, peaks, after = line.peaks().T
        here = through[line.axis]
        peaks = peaks[(here < line.places[before]) | (here > line.places[after])]
        peaks = peaks[np.argsort(-line.heights[peaks])[:_SCOUTS]]
        points = line.points(line.places[peaks])
        if own is not None and len(peaks):
            points = own.moved(points)[0]
        found += zip(line.heights[peaks], points, strict=True)
    return [point for _, point in sorted(found, key=lambda pair: -pair[0])[:_SCOUTS]]


class _Refit(NamedTuple):
    """A density in which some coordinates follow the others, by one step of Newton's method.

    The amplitudes that suit one period do not suit another, whose peak would not show with them.
    """

    held: Density
    gradient: Callable[[np.ndarray], np.ndarray]
    free: np.ndarray  # which coordinates follow
    factor: np.ndarray  # a root of their covariance, or the diagonal of one

    def density(self, points: np.ndarray) -> np.ndarray:
        return self.moved(points)[1]

    def moved(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points after the step, wherever that leads uphill, and their log densities."""
        slope, step, root = self.gradient(points)[:, self.free], np.zeros_like(points), self.factor
        with np.errstate(all="ignore"):
            step[:, self.free] = slope * root**2 if root.ndim == 1 else slope @ root @ root.T
            here, rise = self.held(points), (slope * step[:, self.free]).sum(1)
            length = rise / (2 * (here + rise - self.held(points + step)))  # to a parabola's top
            moved = points + np.where(length > 0, length, 0)[:, None] * step
        heights = self.held(moved)
        return np.where((heights > here)[:, None], moved, points), np.maximum(heights, here)


def _batched(
    function: Callable[[Any], Any], call: Call, size: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A JAX function of one point, compiled once for any number of them."""
    with float64(call):
        batch = compile_with_data(lambda x: jax.lax.map(function, x), np.zeros((_BATCH, size)))

    def many(points: np.ndarray) -> np.ndarray:
        index = np.resize(np.arange(len(points)), (-(-len(points) // _BATCH), _BATCH))
        return np.concatenate([batch(points[part]) for part in index])[: len(points)]

    return many


def _follow(
    sampler: Sampler,
    home: Cloud,
    point: np.ndarray,
    frames: list[Frame],
    lowest: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray] | None:
    """A scout's last points and log densities, unless it came home or stayed below `lowest`."""
    legs = [(frame, _TRAVEL, _TRAVEL_STEPS) for frame in frames]
    legs.append((sampler.frame, sampler.warmup // STRIDE + _SETTLED, _SETTLING_STEPS))
    for number, (frame, strides, steps) in enumerate(legs, 1):
        walked = []
        for stride in islice(sampler.walk(frame, point, int(rng.integers(2**31)), steps), strides):
            walked.append(stride)
            point = stride[0][-1]
            if home.remoteness(stride[0][-STRIDE // 2 :]).min() <= 1:
                return None
        if not walked or (number == len(frames) and walked[-1][1].max() < lowest):
            return None
    points, heights, _ = map(np.concatenate, zip(*walked, strict=True))
    kept = min(_SETTLED * STRIDE, len(points) // 2)
    if kept < 2 or not np.ptp(points[-kept:], axis=0).all():  # it is jammed, and in no mode
        return None
    return points[-kept:], heights[-kept:]


def _log_mass(points: np.ndarray, heights: np.ndarray) -> float:
    """The mean log density plus a normal's entropy, up to a constant that depends on the shape."""
    with np.errstate(divide="ignore", invalid="ignore"):
        entropy = np.log(points.std(0)).sum()
        if len(points) > 5 * points.shape[1] > 5 and np.isfinite(entropy):
            entropy += np.linalg.slogdet(np.corrcoef(points.T))[1] / 2
    return float(heights.mean() + entropy) if np.isfinite(entropy) else -np.inf
