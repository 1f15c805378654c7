"""Search a density for all its modes of real mass, until new ones stop appearing.

A first look climbs from a few starts, and sweeps each coordinate over the prior's range. If it
shows one smooth hill, that is all. Otherwise rounds follow, of finer sweeps, mirror images and
fresh starts. Work is counted in evaluations and never timed, so a seed gives one result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from .modes import Density, Mode, climb, distances, is_new
from .sweeps import UNMOVED, Line, ascend, bulk, far_peak, grid, quantiles, resolve, sweep, widen

MAX_MODES = 256  # that a proposal covers; its cost grows with their number
_NEGLIGIBLE = 10.0  # in log mass below the largest mode: under one draw in 20,000
_TRIFLE = 1e-3  # a share of the mass that 4,000 draws would hardly show
_QUIET_ROUNDS = 2  # in a row, that add only a trifle, before the search ends
_FINE = 256  # places on a line, and scattered points in a round, once several modes are suspected
_STARTS = 8  # climbs from scattered points in a round
_ALWAYS = 6  # peaks of a line that are climbed however low, since the other coordinates may be off
_SHOULDER = 20.0  # sds from a mode, beyond which its own component proposes next to nothing
_RIDGES = 4  # lines that get a cover of their own, where several axes are broad
_WIDTH = 0.05  # of the first finite differences at a point of which nothing is known
_EXTRAS = 16  # the limit over this may go to one kind of extra places, on all axes together
_DENSE = 8192  # places where the likelihood looks flat, 3,000 to an sd at the prior's centre
_PART_OF_NUTS = 100_000  # evaluations, where a run of NUTS makes about as many gradients or more

Prior = Callable[[np.random.Generator, int], np.ndarray]


class Effort(NamedTuple):
    glance: int  # places on each line of the first look
    limit: int  # evaluations in all
    intricate: bool  # whether a narrow mode may hide anywhere, with no sign of it elsewhere
    far: bool = True  # whether extreme values may be tried, at which a solver could crawl
    strict: bool = False  # whether the limit also stops a climb, as into a funnel's neck

    def beside_nuts(self) -> Effort:
        """Where NUTS could take over at no loss: a part of what that would cost, and no more."""
        return self._replace(limit=max(self.limit, _PART_OF_NUTS), strict=True)

    def extra(self, k: int, most: int = _FINE) -> int:
        """The further places of one kind that each of k lines can afford."""
        return min(self.limit // (_EXTRAS * k), most)

    @staticmethod
    def at_cost(width: int, intricate: bool) -> Effort:
        """For a density whose working arrays have `width` entries a point.

        A glance may cost about what 500 points of a small model do, and the whole search some ten
        seconds. Scales alone seldom make narrow modes, so a glance at them can be coarse.
        """
        glance = _FINE if intricate else int(np.clip(50_000 // width, 16, 64))
        return Effort(glance, int(np.clip(500_000_000 // width, 20_000, 500_000)), intricate)


class Landscape(NamedTuple):
    modes: list[Mode]  # the largest first
    floors: list[Mode]  # wide covers for the mass between and beside them, if there may be any
    complete: bool  # whether new modes had stopped appearing


def search(density: Density, prior: Prior, effort: Effort, rng: np.random.Generator) -> Landscape:
    """The modes of a density whose prior spreads as `prior(rng, n)` does."""
    state = _Search(density, prior(rng, _FINE), effort, rng)
    try:
        return state.landscape(state.explore(prior))
    except _Spent:
        return Landscape([], [], False)


def shares(modes: Sequence[Mode]) -> np.ndarray:
    """Each mode's part of their mass."""
    return softmax([mode.log_mass for mode in modes]) if modes else np.zeros(0)


class _Spent(Exception):
    """A strict limit has been reached."""


class _Search:
    def __init__(
        self, density: Density, prior: np.ndarray, effort: Effort, rng: np.random.Generator
    ) -> None:
        self._density, self._prior, self._effort, self._rng = density, prior, effort, rng
        self._centre, self._sd = bulk(prior)
        self.left = effort.limit
        self.modes: list[Mode] = []  # in the order of their discovery
        self.resolved = True  # whether every line's ripples were
        self._mirrored = 0  # how many of the modes
        self._swept: list[list[np.ndarray]] = [[] for _ in prior.T]  # points, for each axis
        self._seen: list[Line] = []  # the first look's lines, if they are fine and wide
        self._ridges: list[Mode] = []  # covers for the lines that have mass far from their mode
        self._broad = np.zeros(prior.shape[1], bool)  # axes with ripples or a shoulder

    def density(self, points: np.ndarray) -> np.ndarray:
        self.left -= len(points)
        if self.left < 0 and self._effort.strict:
            raise _Spent
        return self._density(points)

    def explore(self, prior: Prior) -> bool:
        """Whether new modes stopped appearing."""
        k, quiet = len(self._centre), 0
        if not self.first_look(np.vstack([np.zeros(k), self._rng.normal(0, 2.5, (24, k))])):
            return True
        while quiet < _QUIET_ROUNDS and self.left > 0 and not self.overflows():
            before = len(self.modes)
            self.sweep_finely()
            self.scatter(prior(self._rng, _FINE))
            self.mirror()
            quiet = quiet + 1 if shares(self.modes)[before:].sum() < _TRIFLE else 0
        return quiet == _QUIET_ROUNDS and self.resolved and not self.overflows()

    def first_look(self, near_zero: np.ndarray) -> bool:
        """Whether there is any sign of more than one mode."""
        points = np.vstack([near_zero, self._prior[: self._effort.glance]])
        heights = self.density(points)
        order = np.argsort(-heights)[: np.isfinite(heights).sum()]
        ranks = np.unique(np.array([0, 2, 5]) * len(order) // 8)[: len(order)]
        # Where prior and data conflict, each parameter that can give way makes a mode of its own.
        alone, reached = ascend(self.density, self._centre, self._sd)
        self._climb(np.vstack([points[order[ranks]], alone[np.argsort(-reached)[: _STARTS // 2]]]))
        if not self.modes:
            return bool(len(order))
        if self._effort.far:
            top = self._real()[0].point
            around = np.array([top - self._sd, top, top + self._sd])
            if (peak := far_peak(self.density, top, around, range(len(top)))) is not None:
                self._climb(peak[None])
        best = self._real()[0]
        lines = self._lines(best, range(len(best.point)), self._effort.glance)
        if self._effort.intricate:
            lines = self._seen = [self._widened(line, best) for line in lines]
        for line in lines:
            self._note(line, best)
        self.mirror()
        return len(self.modes) > 1 or bool(self._broad.any())

    def sweep_finely(self) -> None:
        """Climb the peaks on the lines through the two largest modes that have unswept ones."""
        done = 0
        for mode in self._real():
            axes = [axis for axis in range(len(mode.point)) if not self._was_swept(mode, axis)]
            for wide in self._wide_lines(mode, axes):
                prior = self._prior[:, wide.axis]
                line, resolved = resolve(self.density, wide, self.left // 3, self._rng, prior)
                self.resolved &= resolved
                self._swept[line.axis].append(mode.point)
                if (share := self._note(line, mode)) > _TRIFLE:
                    cover = self._cover(mode, np.arange(len(mode.point)) == line.axis)
                    self._ridges.append(cover._replace(log_mass=mode.log_mass + np.log(share)))
                self._climb_peaks(line, mode)
            done += bool(axes)
            if done == 2 or self.left <= 0:
                return

    def scatter(self, points: np.ndarray) -> None:
        """Climb from the highest of some points, and from others picked at random."""
        heights = self.density(points)
        order = np.argsort(-heights)[: np.isfinite(heights).sum()]
        others = self._rng.permutation(order[_STARTS // 2 :])
        self._climb(points[np.append(order[: _STARTS // 2], others[: _STARTS // 2])])

    def mirror(self) -> None:
        """Follow each mode's images under a change of sign or a swap, and then theirs."""
        while self._mirrored < len(self.modes) and self.left > 0 and not self.overflows():
            top = max(mode.log_mass for mode in self.modes)
            fresh, self._mirrored = self.modes[self._mirrored :], len(self.modes)
            images = [_images(mode) for mode in fresh if mode.log_mass > top - _NEGLIGIBLE]
            if not images:
                return
            sources, points, spreads = map(np.concatenate, zip(*images, strict=True))
            new = is_new(points, self.modes)
            sources, points, spreads = sources[new], points[new], spreads[new]
            heights = self.density(np.vstack([sources, (sources + points) / 2, points]))
            source, between, image = heights.reshape(3, -1)
            # Without a valley on the way, an image lies on the same hill.
            apart = (image > source - 3 * _NEGLIGIBLE) & (between < image)
            chosen = _distinct(points[apart], spreads[apart])
            self._climb(points[apart][chosen], spreads[apart][chosen] / 10)

    def overflows(self) -> bool:
        return np.sort(shares(self.modes))[:-MAX_MODES].sum() > _TRIFLE

    def landscape(self, complete: bool) -> Landscape:
        modes = self._real()[:MAX_MODES]
        floors = [self._cover(modes[0], self._broad)] if modes and self._broad.any() else []
        if self._broad.sum() > 1:
            floors += sorted(self._ridges, key=lambda ridge: -ridge.log_mass)[:_RIDGES]
        return Landscape(modes, floors, complete)

    def _cover(self, mode: Mode, axes: np.ndarray) -> Mode:
        """As wide as the prior along some axes, and twice as wide as the mode along the others."""
        sd = np.where(axes, self._sd, 0) + 2 * np.linalg.norm(mode.root, axis=1)
        return Mode(np.where(axes, self._centre, mode.point), np.diag(sd), -np.inf)

    def _real(self) -> list[Mode]:
        """The modes of real mass, the largest first."""
        ordered = sorted(self.modes, key=lambda mode: -mode.log_mass)
        return [mode for mode in ordered if mode.log_mass > ordered[0].log_mass - _NEGLIGIBLE]

    def _climb(self, points: np.ndarray, widths: np.ndarray | None = None) -> None:
        widths = np.full(points.shape, _WIDTH) if widths is None else widths
        self.modes += climb(self.density, points, widths, self.modes)

    def _lines(self, mode: Mode, axes: Sequence[int], count: int) -> list[Line]:
        spread = mode.spread
        grids = {
            j: grid(self._prior[:, j], mode.point[j], spread[j], count, self._rng) for j in axes
        }
        return sweep(self.density, mode.point, grids)

    def _wide_lines(self, mode: Mode, axes: Sequence[int]) -> list[Line]:
        """The first look's own if it took such lines, since new places could miss what it saw."""
        if self._seen and np.array_equal(self._seen[0].through, mode.point):
            return [self._seen[axis] for axis in axes]
        return [self._widened(line, mode) for line in self._lines(mode, axes, _FINE)]

    def _widened(self, line: Line, mode: Mode) -> Line:
        """With the prior's tails, and with a dense grid if the data have not yet shown on it."""
        prior, k = self._prior[:, line.axis], len(mode.point)
        line = widen(self.density, line, prior, self._effort.extra(k), self._rng)
        if self._effort.intricate and mode.spread[line.axis] > UNMOVED * self._sd[line.axis]:
            places = quantiles(prior, self._effort.extra(k, _DENSE), self._rng)
            line = line.joined(places, self.density(line.points(places)))
        return line

    def _was_swept(self, mode: Mode, axis: int) -> bool:
        """Whether an earlier line along this axis passes through the mode's bulk."""
        points = np.array(self._swept[axis]).reshape(-1, len(mode.point))
        points[:, axis] = mode.point[axis]
        return bool((distances(points, [mode]) < 3).any())

    def _note(self, line: Line, mode: Mode) -> float:
        """Mark the axis if it is broad, and return the line's share of mass far from the mode."""
        far = np.abs(line.places - mode.point[line.axis]) > _SHOULDER * mode.spread[line.axis]
        share = float(line.masses()[far].sum())
        self._broad[line.axis] |= len(line.peaks()) > 1 or share > _TRIFLE
        return share

    def _climb_peaks(self, line: Line, mode: Mode) -> None:
        before, peaks, after = line.peaks().T
        if not len(peaks):
            return
        scores = line.heights[peaks] + np.log(line.places[after] - line.places[before])
        # The grid can pass a sharp peak at a sixth of its height below the top.
        slack = _NEGLIGIBLE + (scores.max() - np.median(scores)) / 6
        wanted = np.clip((scores > scores.max() - slack).sum(), _ALWAYS, 2 * MAX_MODES)
        chosen = peaks[np.argsort(-scores)[:wanted]]
        widths = np.tile(mode.spread / 10, (len(chosen), 1))
        widths[:, line.axis] = np.gradient(line.places)[chosen] / 4
        self._climb(line.points(line.places[chosen]), widths)


def _images(mode: Mode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mode's point, an image of it and the image's spread, in rows for each symmetry."""
    k = len(mode.point)
    i, j = np.triu_indices(k, 1)
    swaps = np.tile(np.arange(k), (len(i), 1))
    swaps[np.arange(len(i)), i], swaps[np.arange(len(i)), j] = j, i
    signs = np.vstack([1 - 2 * np.eye(k), -np.ones(k)])
    points = np.vstack([mode.point * signs, mode.point[swaps]])
    spreads = np.vstack([mode.spread * np.abs(signs), mode.spread[swaps]])
    return np.broadcast_to(mode.point, points.shape), points, spreads


def _distinct(points: np.ndarray, spreads: np.ndarray) -> list[int]:
    """The indices of points that are over three sds from every earlier one that was kept."""
    kept: list[int] = []
    for n, (point, spread) in enumerate(zip(points, spreads, strict=True)):
        if (np.abs(points[kept] - point) > 3 * spread).any(1).all():
            kept.append(n)
    return kept
