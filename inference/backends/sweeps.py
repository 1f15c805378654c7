"""A density along one coordinate, with the others held, on a grid that resolves its ripples.

A narrow mode, such as a period's, fills too little of the prior for scattered points to hit it. On
a line its neighbours are ripples, whose spacing shows how fine a grid has to be.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .modes import Density

_RIPPLE = 0.1  # the least rise and fall of the log density that counts as a peak
_ROUNDING = 1e-6  # of the depth below the highest point, where rounding makes ripples of its own
_RESOLVED = 8  # intervals from valley to valley, which put a point within a sixth of the top
_STEEP = 2.0  # a fall from a peak to the next place, at which they are two sds apart
_HALVINGS = (
    12  # of an interval, so that a grid of 256 places can become as fine as one of a million
)
_UNRESOLVED = 0.01  # of the first grid may stay too coarse: ripples crowd without end at period 0
_BEYOND = 6.0  # sds by which a grid passes its ends, so that a mode at one shows as a peak
_OUTWARDS = np.linspace(-8, 8, 13)  # whose sinh reaches 1,500 sds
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
        level = (-np.log1p(depth * (_ROUNDING / _RIPPLE)) / _ROUNDING).tolist()  # in ripples
        turns, extreme, sign = [0], 0, 1
        for n, value in enumerate(level):
            if sign * (value - level[extreme]) > 0:
                extreme = n
            elif sign * (level[extreme] - value) > 1:
                turns.append(extreme)
                extreme, sign = n, -sign
        turns += [extreme, len(level) - 1] if sign > 0 else [extreme]
        return np.column_stack([turns[:-2:2], turns[1::2], turns[2::2]])


def grid(
    prior: np.ndarray, centre: float, sd: float, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Places over the prior's range, and at growing distances from a centre that may lie outside.

    Args:
        prior: values of one coordinate, spread as its prior is.
    """
    near, ordered = max(count // 4, 8), np.sort(prior)
    levels = (np.arange(count - near) + rng.random(count - near)) / (count - near)
    gaps = ordered[[0, -1]] - centre
    if (
        gaps[0] * gaps[1] > 0
    ):  # the data have overruled the prior, and may do so further, on either side
        gaps = np.abs(gaps).max() * np.array([-3, 3])
    reach = np.arcsinh(gaps / sd + [-_BEYOND, _BEYOND])
    around = centre + sd * np.sinh(np.linspace(reach[0], reach[1], near))
    spread = np.interp(levels, np.linspace(0, 1, len(ordered)), ordered)
    return np.unique(np.concatenate([spread, around, [centre]]))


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


def resolve(
    density: Density, line: Line, allowance: int, rng: np.random.Generator
) -> tuple[Line, bool]:
    """The line with more places wherever its ripples are too fine, and whether that sufficed."""
    first = line.places
    for halvings in range(_HALVINGS + 1):
        coarse, peaks = np.zeros(len(line.places) - 1, bool), line.peaks()
        for before, peak, after in peaks if len(peaks) > 1 else ():
            if after - before < _RESOLVED and before < peak < after:
                # Its neighbours may look smooth by chance.
                coarse[max(before - _RESOLVED // 2, 0) : after + _RESOLVED // 2] = True
        for side in (-1, 1) if len(peaks) > 1 else ():  # and a sharp peak's top may lie unseen
            tops = peaks[(peaks[:, 1] > 0) & (peaks[:, 1] < len(coarse)), 1]
            steep = line.heights[tops + side] < line.heights[tops] - _STEEP
            coarse[tops[steep] + min(side, 0)] = True
        allowance -= int(coarse.sum())
        if not coarse.any() or allowance < 0 or halvings == _HALVINGS:
            break
        # Uneven halves, since an even grid could keep step with a periodic density.
        shares = rng.uniform(0.35, 0.65, coarse.sum())
        new = line.places[:-1][coarse] + shares * np.diff(line.places)[coarse]
        places, order = np.unique(np.append(line.places, new), return_index=True)
        heights = np.append(line.heights, density(line.points(new)))[order]
        line = line._replace(places=places, heights=heights)
    covered = np.diff(np.interp(line.places, first, np.linspace(0, 1, len(first))))
    return line, bool(covered @ coarse < _UNRESOLVED)
