"""Modes that lie decades away along a scale.

A heavy-tailed prior lets a scale grow a millionfold where a column's units call for it. No chain
walks so far, since the likelihood is flat on the way.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..model.call import Call, float64, messages
from ..model.families import is_on_the_reals
from ..model.missing import unwrap
from ..tracing.batching import Batched
from ..tracing.primitives import loops_until_done
from ..tracing.program import Apply
from ..tracing.rounding import trusted
from .chains import Chains
from .funnels import non_centred
from .modes import DOMINANT, Density
from .nuts import Sampler
from .points import site_sizes
from .sweeps import VALLEY, sweep
from .unconstrained import Unconstrained

_STRIDES = np.arange(0, 30, 1.5)  # along an axis, which span thirteen decades of a scale
_SHALLOW = 10.0  # below a point; a far peak may rise as much once the other coordinates follow
_RETURNED = 2.0  # sds from the first chains, within which later ones have come back to them
_COMPARED = 100  # points of a chain, whose mean height stands for its mode's mass


def far_peak(
    density: Density,
    through: np.ndarray,
    visited: np.ndarray | None = None,
    axes: np.ndarray | None = None,
) -> np.ndarray | None:
    """The highest point beyond a valley on the long lines through a point, if it may have mass.

    A line's places within the range of the `visited` points do not count.
    """
    visited = through[None] if visited is None else visited
    axes = np.arange(len(through)) if axes is None else axes
    best, rise, middle = None, -_SHALLOW, len(_STRIDES) - 1
    steps = np.append(-_STRIDES[:0:-1], _STRIDES)
    for line in sweep(density, through, {j: through[j] + steps for j in axes}):
        for side in slice(middle, None), slice(middle, None, -1):
            places, heights, seen = line.places[side], line.heights[side], visited[:, line.axis]
            lowest = np.minimum.accumulate(np.where(np.isfinite(heights), heights, np.inf))
            beyond = (heights > lowest + VALLEY) & ((places < seen.min()) | (places > seen.max()))
            rises = np.where(beyond, heights - heights[0], -np.inf)
            if rise < rises.max() < np.inf:
                best, rise = line.points(places[[rises.argmax()]])[0], rises.max()
    return best


def with_far_peaks(
    found: Chains,
    points: np.ndarray,
    density: Density,
    look: Callable[[np.ndarray], np.ndarray | None],
    run: Callable[[np.ndarray], tuple[Chains, np.ndarray]],
) -> tuple[Chains, np.ndarray, bool]:
    """These chains or higher ones from far peaks, their points, and whether real mass is left out.

    Args:
        points: the chains in the density's coordinates, as (chain, draw, size).
        look: gives a far peak from such points, joined.
        run: gives chains and their points from a start for each.
    """

    def height(points: np.ndarray) -> float:
        return np.median(density(np.concatenate(points[:, -_COMPARED:])))

    while (peak := look(np.concatenate(points))) is not None:
        there, others = run(np.tile(peak, (len(points), 1)))
        gaps = np.median(others, 1) - np.median(points, (0, 1))
        if (np.abs(gaps) <= _RETURNED * points.std((0, 1))).all():
            break
        if (rise := height(others) - height(points)) > 0:
            found, points = there, others
        if not rise > DOMINANT:
            return found, points, bool(rise > -DOMINANT)
    return found, points, False


class FarScales:
    """A whole model in coordinates where normal sites follow their scales, as a far peak needs."""

    def __init__(self, call: Call) -> None:
        self._call, self._model = call, non_centred(call)
        with float64(call):
            self._space = Unconstrained(self._model)
        sites, shapes = messages(call), self._space.shapes
        bounded = [not is_on_the_reals(unwrap(sites[name]["fn"])[0]) for name in shapes]
        self._axes = np.flatnonzero(np.repeat(bounded, site_sizes(shapes)))

    def are_missed_by(self, found: Chains) -> bool:
        return self._may_be_seen and self._look(np.concatenate(self._points(found))) is not None

    def reached_from(self, found: Chains, **run: Any) -> tuple[Chains, bool]:
        """As `with_far_peaks`, without the points. `run` holds the arguments of `Sampler.run`."""
        if not self._may_be_seen:
            return found, False

        def sample(starts: np.ndarray) -> tuple[Chains, np.ndarray]:
            return (there := self.sampler.run(**run, starts=starts)), self._points(there)

        return with_far_peaks(found, self._points(found), self._density, self._look, sample)[::2]

    @property
    def _may_be_seen(self) -> bool:
        """Extreme values can make a solver in the model crawl."""
        return bool(len(self._axes)) and not any(
            loops_until_done(op.eqn) for op in self._logs.single.ops
        )

    @cached_property
    def _logs(self) -> Batched:
        with float64(self._call):
            return Batched(self._space.log_density, np.zeros(self._space.size))

    @cached_property
    def sampler(self) -> Sampler:
        with float64(self._call):
            return Sampler(self._model)

    def _points(self, found: Chains) -> np.ndarray:
        with float64(self._call):
            return found.as_points(self._space.unconstrain)

    def _density(self, points: np.ndarray) -> np.ndarray:
        def logs(apply: Apply | None = None) -> np.ndarray:
            return np.concatenate([x for (x,) in self._logs(points, apply=apply)])

        with np.errstate(all="ignore"):
            found = trusted(logs(), points, logs)
        return np.where(np.isfinite(found), found, -np.inf)

    def _look(self, points: np.ndarray) -> np.ndarray | None:
        points = points[np.isfinite(points).all(1)]
        draws = points[_on_both_sides(np.delete(points, self._axes, 1))]
        found = (far_peak(self._density, draw, points, self._axes) for draw in draws)
        peaks = np.array([peak for peak in found if peak is not None])
        return peaks[self._density(peaks).argmax()] if len(peaks) else None


def _on_both_sides(points: np.ndarray) -> list[int]:
    """A few points with each coordinate high and low, since a peak needs its effect's sign."""
    if not len(points):
        return []
    low, high = np.quantile(points, [0.4, 0.6], axis=0)
    wanted = np.hstack([points <= low, points >= high])
    chosen: list[int] = []
    while wanted.any() or not chosen:
        chosen.append(int(wanted.sum(1).argmax()))
        wanted = wanted[:, ~wanted[chosen[-1]]]
    return chosen
