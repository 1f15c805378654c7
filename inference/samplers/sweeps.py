"""A density along one coordinate, with the others held, on a grid that resolves its ripples.

A narrow mode, such as a period's, fills too little of the prior for scattered points to hit it. On
a line its neighbours are ripples, whose spacing shows how fine a grid has to be.
"""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

import numpy as np

from ..tracing.rounding import FAR
from .modes import Density

UNMOVED = 0.7  # of the prior's sd: so wide a mode may be the prior's own, on a flat likelihood
_RIPPLE = 0.1  # the least rise and fall of the log density that counts as a peak
_ROUNDING = 1e-6  # of the depth below the highest point, where rounding makes ripples of its own
_RESOLVED = 8  # intervals from valley to valley, which put a point within a sixth of the top
_STEEP = 2.0  # a fall from a peak to the next place, at which they are two sds apart
_FINEST = 2.0**-16  # of a first interval: a jump is never resolved, and has to be left at last
_FINEST_EDGE = 2.0**-6  # likewise for a lone rise or fall, by when what it hides has shown
_FEWEST_SPLITS = 512  # in a pass, which otherwise adds a third, so that passes are few
_REMOTE = 1e-6  # of the prior may stay too coarse: ripples crowd without end at period 0
_UNLIKELY = 1e-3  # of the prior may, once the allowance is spent, if a peak explains the data
_OVERTONES = 10  # times further into the prior's tail than that peak, since it may be a multiple
_CHANCE = 5.0  # mean heights, by which the highest of N ripples passes log N once in 150 times
_COURTESY = 8  # the allowance over this goes to remote ripples, if a peak explains the data
_TAIL = 16  # the outermost one in so many of the prior's values show how its tail decays
_REACH = 10.0  # prior sds, which cost a normal 50 nats and leave 1e-7 of a uniform at either end
_RUNGS = 1e-6  # of the prior's sd, down to which places close in on zero and the prior's centre
_NUDGE = 1e-11  # a relative move that changes every rounding error, and nothing else
_DEEP = 50.0  # in log density below a line's top, where no mass is
_PROBED = 4  # one in so many places in a tail is nudged
_BULK = (0.16, 0.5, 0.84)  # the quantiles of a normal's mean and of one sd either way
_BEYOND = 6.0  # sds by which a grid passes its ends, so that a mode at one shows as a peak
_OUTWARDS = np.linspace(-8, 8, 13)  # whose sinh reaches 1,500 sds
VALLEY = 3.0  # a depth in log density that chains seldom cross
# Along an axis, for thirteen decades of a scale whose log it is, and then of its own value.
_STRIDES = np.append(np.arange(30.0), np.exp(np.arange(4.0, 31)))
_SHALLOW = 10.0  # below a point; a far peak may rise as much once the other coordinates follow
_HELD = 2**22  # values of points at a time
_ZOOMS = 3  # each six times as fine, so that the last is within a twentieth of the distance


class Line(NamedTuple):
    through: np.ndarray
    axis: int
    places: np.ndarray  # ascending values of that coordinate
    heights: np.ndarray

    def points(self, places: np.ndarray) -> np.ndarray:
        points = np.tile(self.through, (len(places), 1))
        points[:, self.axis] = places
        return points

    def joined(self, places: np.ndarray, heights: np.ndarray) -> Line:
        places, order = np.unique(np.append(self.places, places), return_index=True)
        return self._replace(places=places, heights=np.append(self.heights, heights)[order])

    def masses(self) -> np.ndarray:
        """The share of the line's mass around each place."""
        if not np.isfinite(self.heights).any():
            return np.zeros(len(self.places))
        masses = np.exp(self.heights - self.heights.max()) * np.gradient(self.places)
        return masses / masses.sum()

    def peaks(self) -> np.ndarray:
        """Rows of three indices: the valley before a peak, the peak, and the valley after it."""
        finite = np.isfinite(self.heights)
        if not finite.any():
            return np.zeros((0, 3), int)
        depth = np.where(finite, self.heights[finite].max() - self.heights, 1e300)
        ripples = -np.log1p(depth * (_ROUNDING / _RIPPLE)) / _ROUNDING
        slopes = np.sign(np.diff(ripples))
        bends = np.flatnonzero(np.r_[True, slopes[1:] != slopes[:-1], True][: len(ripples)])
        level = ripples[bends].tolist()
        turns, extreme, sign = [0], 0, 1
        for n, value in enumerate(level):
            if sign * (value - level[extreme]) > 0:
                extreme = n
            elif sign * (level[extreme] - value) > 1:
                turns.append(extreme)
                extreme, sign = n, -sign
        turns += [extreme, len(level) - 1] if sign > 0 else [extreme]
        return bends[np.column_stack([turns[:-2:2], turns[1::2], turns[2::2]]).astype(int)]


def bulk(prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and the sd of each coordinate, whatever its tails."""
    low, centre, high = np.quantile(prior, _BULK, axis=0)
    return centre, (high - low) / 2


def grid(
    prior: np.ndarray, centre: float, sd: float, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Places over the prior's range, and at growing distances from a centre that may lie outside.

    Args:
        prior: values of one coordinate, spread as its prior is.
    """
    near, ordered = max(count // 4, 8), np.sort(prior)
    spread = quantiles(ordered, count - near, rng)
    gaps = ordered[[0, -1]] - centre
    if (
        gaps[0] * gaps[1] > 0
    ):  # the data have overruled the prior, and may do so further, on either side
        gaps = np.abs(gaps).max() * np.array([-3, 3])
    reach = np.arcsinh(gaps / sd + [-_BEYOND, _BEYOND])
    around = centre + sd * np.sinh(np.linspace(reach[0], reach[1], near))
    return np.unique(np.concatenate([spread, around, [centre]]))


def quantiles(prior: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Places that are even in prior probability."""
    return np.interp(_strata(count, rng), np.linspace(0, 1, len(prior)), np.sort(prior))


def widen(
    density: Density, line: Line, prior: np.ndarray, count: int, rng: np.random.Generator
) -> Line:
    """The line with about twice `count` more places, where the prior has little mass.

    The likelihood can outweigh the prior there. Half are even in the coordinate and reach far into
    the tails, which is a log scale towards the end of a bounded support. The others close in on
    zero and on the prior's centre, since a vague prior may be far wider than the data's range.
    """
    centre, sd = bulk(prior)
    even = centre + sd * _REACH * (2 * _strata(count, rng) - 1)
    rungs = sd * _RUNGS ** _strata(count // 4, rng)
    places = np.concatenate([even, rungs, -rungs, centre + rungs[::2], centre - rungs[::2]])
    places = np.unique(places[np.abs(places - centre) <= _REACH * sd])
    heights = density(line.points(places))
    # At an extreme scale rounding makes peaks of its own, so a tail ends where rounding shows.
    whole = line.joined(places, heights)
    beyond = (whole.places < prior.min()) | (whole.places > prior.max())
    beyond &= ~np.isin(whole.places, line.places)
    # A vague prior on a scale's log reaches such values itself.
    beyond |= (np.abs(whole.places) > FAR) & (whole.heights < whole.heights.max() - _DEEP)
    if not len(outer := np.flatnonzero(beyond)[::_PROBED]):
        return whole
    probed = whole.places[outer]
    nudged = density(line.points(probed + _NUDGE * (sd + np.abs(probed))))
    ends = probed[~np.isclose(nudged, whole.heights[outer], rtol=0, atol=_RIPPLE / 10)]
    low, high = ends[ends < centre].max(initial=-np.inf), ends[ends > centre].min(initial=np.inf)
    kept = ~beyond | ((whole.places > low) & (whole.places < high))
    return whole._replace(places=whole.places[kept], heights=whole.heights[kept])


def sweep(density: Density, through: np.ndarray, grids: dict[int, np.ndarray]) -> list[Line]:
    """The lines through a point along some axes, each at its own places."""
    if not grids:
        return []
    lines = [Line(through, axis, places, places) for axis, places in grids.items()]
    heights = density(np.vstack([line.points(line.places) for line in lines]))
    parts = np.split(heights, np.cumsum([len(line.places) for line in lines])[:-1])
    return [line._replace(heights=part) for line, part in zip(lines, parts, strict=True)]


def ascend(density: Density, through: np.ndarray, sds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each axis, the top that is reached from a point along that axis alone, and its height."""
    grids = {j: through[j] + sd * np.sinh(_OUTWARDS) for j, sd in enumerate(sds)}
    for _ in range(_ZOOMS):
        points, heights = [], []
        for line in sweep(density, through, grids):
            at, padded = len(line.places) // 2, np.pad(line.heights, 1, constant_values=-np.inf)
            while step := [0, -1, 1][int(padded[[at + 1, at, at + 2]].argmax())]:
                at += step
            low, high = line.places[np.clip([at - 1, at + 1], 0, len(line.places) - 1)]
            grids[line.axis] = np.linspace(low, high, len(_OUTWARDS))
            points.append(line.points(line.places[[at]])[0])
            heights.append(line.heights[at])
    return np.array(points), np.array(heights)


def far_peak(
    density: Density, through: np.ndarray, seen: np.ndarray, axes: Iterable[int]
) -> np.ndarray | None:
    """The highest point beyond a valley on long lines through a point, if it may have mass.

    Args:
        seen: points that outline a known mode. Places within their range do not count.
    """
    best, rise, middle = None, -_SHALLOW, len(_STRIDES) - 1
    steps, units = np.append(-_STRIDES[:0:-1], _STRIDES), np.minimum(bulk(seen)[1], 1)
    groups = batched(axes, max(_HELD // (len(steps) * len(through)), 1), strict=False)
    grids = ({j: through[j] + units[j] * steps for j in group} for group in groups)
    for line in (line for group in grids for line in sweep(density, through, group)):
        known = seen[:, line.axis]
        for side in slice(middle, None), slice(middle, None, -1):
            places, heights = line.places[side], line.heights[side]
            lowest = np.minimum.accumulate(np.where(np.isfinite(heights), heights, np.inf))
            beyond = (heights > lowest + VALLEY) & ((places < known.min()) | (places > known.max()))
            rises = np.where(beyond, heights - heights[0], -np.inf)
            if rise < rises.max() < np.inf:
                best, rise = line.points(places[[rises.argmax()]])[0], rises.max()
    return best


def resolve(
    density: Density,
    line: Line,
    allowance: int,
    rng: np.random.Generator,
    prior: np.ndarray | None = None,
) -> tuple[Line, bool]:
    """The line with more places wherever its ripples are too fine, and whether that sufficed.

    Intervals of more prior mass go first, so that endless ripples do not use up the allowance.

    Args:
        prior: values of the coordinate, spread as its prior is; by default, the line's places.
    """
    first, ordered = line.places, np.sort(line.places if prior is None else prior)
    while True:
        peaks, spent = line.peaks(), len(line.places) - len(first)
        coarse = np.flatnonzero(_coarse(line, peaks, first))
        if not len(coarse):
            return line, True
        below = _prior_below(ordered, line.places)
        masses = np.diff(below)[coarse]
        remote = masses.sum() < _REMOTE
        explained = masses.sum() < _excusable(line, peaks, below)
        if spent >= (allowance // _COURTESY if remote and explained else allowance):
            return line, bool(remote or explained)
        count = min(max(_FEWEST_SPLITS, len(line.places) // 3), allowance - spent)
        split = coarse[np.argsort(-masses, kind="stable")[:count]]
        # Uneven halves, since an even grid could keep step with a periodic density.
        new = line.places[split] + rng.uniform(0.35, 0.65, len(split)) * np.diff(line.places)[split]
        line = line.joined(new, density(line.points(new)))


def _coarse(line: Line, peaks: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Which intervals may hide a peak, and can still be split."""
    count, widths = len(line.places) - 1, np.diff(line.places)
    if len(peaks) < 2:
        return np.zeros(count, bool)
    before, top, after = peaks[(peaks[:, 0] < peaks[:, 1]) & (peaks[:, 1] < peaks[:, 2])].T
    narrow = after - before < _RESOLVED
    # Their neighbours may look smooth by chance.
    coarse = _spans(before[narrow] - _RESOLVED // 2, after[narrow] + _RESOLVED // 2, count)
    for side in (-1, 1):  # a sharp peak's top may lie unseen
        steep = line.heights[top + side] < line.heights[top] - _STEEP
        coarse[top[steep] + min(side, 0)] = True
    # One place that departs from a plateau may be all that shows of the data's range.
    edges = np.append(before[top - before == 1], top[after - top == 1])
    fineness = widths / np.diff(first)[np.searchsorted(first, line.places[:-1], "right") - 1]
    coarse |= _spans(edges - 1, edges + 2, count) & (fineness > _FINEST_EDGE)
    return coarse & (fineness > _FINEST) & (widths > 4 * np.spacing(np.abs(line.places[1:])))


def _spans(starts: np.ndarray, stops: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` indices lie in any of the ranges."""
    opened, closed = (np.bincount(x.clip(0, count), minlength=count + 1) for x in (starts, stops))
    return np.cumsum(opened - closed)[:-1] > 0


def _excusable(line: Line, peaks: np.ndarray, below: np.ndarray) -> float:
    """The prior mass that may stay unresolved since the top peak is no chance ripple, or zero."""
    before, top, after = line.heights[peaks[np.isfinite(line.heights[peaks]).all(1)]].T
    rises = top - np.maximum(before, after)
    if not len(rises) or rises[top.argmax()] < rises.mean() * (np.log(len(rises)) + _CHANCE):
        return 0.0
    level = below[line.heights.argmax()]
    return min(_UNLIKELY, min(level, 1 - level) / _OVERTONES)


def _prior_below(ordered: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The prior's distribution function, from its values.

    Its tails are taken as exponential. A logit's and a log's are, and a normal's hold less.
    """
    tail = max(len(ordered) // _TAIL, 1)
    levels = (np.arange(len(ordered)) + 0.5) / len(ordered)
    below = np.interp(places, ordered, levels)
    for sign, values in ((1, ordered), (-1, -ordered[::-1])):
        scale = max(values[tail] - values[:tail].mean(), 1e-100)
        gaps = sign * places - values[tail]
        beyond = levels[tail] * np.exp(gaps[gaps < 0] / scale)
        below[gaps < 0] = beyond if sign > 0 else 1 - beyond
    return below


def _strata(count: int, rng: np.random.Generator) -> np.ndarray:
    """One number in each of `count` equal parts of the unit interval."""
    return (np.arange(count) + rng.random(count)) / count
