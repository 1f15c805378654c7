"""Climb to the modes of a density that is cheap to evaluate at many points at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

DOMINANT = np.log(1000)  # a mode with so many times the mass leaves the other none that shows

Density = Callable[[np.ndarray], np.ndarray]

_STEPS = np.array([1 / 256, 1 / 16, 1 / 3, 1.0, 3.0, 12.0])  # tried along each Newton direction
_GAIN = 0.01  # in log density: a smaller rise is within a seventh of an sd of the top
_PATIENCE = 6  # steps without such a rise, in which the differences' widths can grow 700-fold
_SAME = 1.5  # sds within which a point belongs to a mode; nearer modes would have merged
_ABOVE = 1.0  # in log density over a mode's top, which marks a narrower peak that stands on it
_CLIFF = 4.0  # a fall within one sd, where a normal density falls by 0.5, that rules it out
_REACHES = 2.0 ** np.arange(-12, 14, 0.5)  # in widths, at which the end of a plateau is looked for


class Mode(NamedTuple):
    point: np.ndarray
    root: np.ndarray  # the lower factor of the covariance of a normal approximation
    log_mass: float  # of that approximation, up to a constant that all modes share

    @property
    def height(self) -> float:
        return self.log_mass - float(np.log(np.diag(self.root)).sum())

    @property
    def spread(self) -> np.ndarray:
        """The sd along each axis, with the other coordinates held."""
        return 1 / np.linalg.norm(np.linalg.inv(self.root), axis=0)


def distances(points: np.ndarray, modes: Sequence[Mode]) -> np.ndarray:
    """From each mode (rows) to each point (columns), in the mode's sds."""
    found = np.empty((len(modes), len(points)))
    for row, mode in zip(found, modes, strict=True):
        row[:] = np.linalg.norm((points - mode.point) @ np.linalg.inv(mode.root).T, axis=1)
    return found


def is_new(
    points: np.ndarray, modes: Sequence[Mode], heights: np.ndarray | float = -np.inf
) -> np.ndarray:
    """Which points belong to none of the modes, by lying far from each or well above it."""
    tops = np.array([mode.height for mode in modes])[:, None]
    return np.asarray(((distances(points, modes) >= _SAME) | (heights > tops + _ABOVE)).all(0))


def climb(
    density: Density, points: np.ndarray, widths: np.ndarray, known: Sequence[Mode]
) -> list[Mode]:
    """The new modes above the points, by Newton's method on finite differences of these widths."""
    found: list[Mode] = []
    idle = np.zeros(len(points), int)
    going = is_new(points, known)
    if not going.all():
        going[~going] = is_new(points[~going], known, density(points[~going]))
    for _ in range(100):
        points, widths, idle = points[going], widths[going], idle[going]
        if not len(points):
            break
        here, usable, slope, hessian = _differences(density, points, widths)
        values, axes = np.linalg.eigh(hessian)
        bend = np.diagonal(hessian, 0, 1, 2)
        along = _newton((slope[:, None] @ axes)[:, 0], values)
        direction = (axes @ along[..., None])[..., 0] * widths
        points, height = _step(density, points, here, direction, _newton(slope, bend) * widths)

        idle = np.where(height < here + _GAIN, idle + 1, 0)
        wanted = 0.1 / np.sqrt(np.maximum(np.abs(bend), 1e-12))  # a tenth of an sd
        fitting = usable & ((wanted > 0.3) & (wanted < 30)).all(1) & (values[:, 0] > 0)
        ended = np.isfinite(here) & (idle >= np.where(fitting, 1, _PATIENCE))
        going = np.isfinite(here) & is_new(points, [*known, *found], height)
        tops = np.flatnonzero(ended & going)
        roots = [
            widths[n, :, None] * np.linalg.cholesky(axes[n] / values[n] @ axes[n].T)
            if fitting[n] and values[n, 0] > 1e-14 * values[n, -1]
            else None
            for n in tops
        ]
        for mode in _described(density, points[tops], height[tops], widths[tops], roots):
            if is_new(mode.point[None], found, mode.height)[0]:
                found.append(mode)
                going &= is_new(points, [mode], height)
        going &= ~ended
        # Far from a mode the curvature is huge, and a width that followed it would crawl.
        far = (height > here + 10)[:, None]
        widths = widths * np.where(usable[:, None], np.clip(wanted, np.where(far, 1, 0.1), 3), 0.1)
    return found


def _differences(
    density: Density, points: np.ndarray, widths: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The height, whether it is finite all around, and the slope and negative Hessian in widths."""
    k = points.shape[1]
    i, j = np.triu_indices(k, 1)
    unit = np.eye(k)
    stencil = np.vstack([np.zeros(k), unit, -unit, unit[i] + unit[j], -unit[i] - unit[j]])
    around = _heights(density, points[:, None] + stencil * widths[:, None])
    here, usable = around[:, 0], np.isfinite(around).all(1)
    around = np.where(usable[:, None], around - np.where(usable, here, 0)[:, None], 0)
    around = np.clip(around, -1e100, 1e100)  # so that squares of them stay finite
    up, down, both_up, both_down = np.split(around[:, 1:], [k, 2 * k, 2 * k + len(i)], axis=1)
    bend = -(up + down)
    hessian = bend[:, :, None] * unit
    hessian[:, i, j] = hessian[:, j, i] = -(both_up + both_down + bend[:, i] + bend[:, j]) / 2
    return here, usable, (up - down) / 2, hessian


def _newton(slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """A step that always leads uphill, of at most 100 widths."""
    return slope / np.maximum(np.abs(curvature), np.abs(slope) / 100 + 1e-12)


def _step(
    density: Density, points: np.ndarray, here: np.ndarray, direction: np.ndarray, alone: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best of some moves along the direction, or along one axis, and the height there.

    The moves along an axis carry on when a jump in another coordinate has spoilt the direction.
    """
    moves = [_STEPS[:, None] * direction[:, None], alone[:, None] * np.eye(points.shape[1])]
    trials = points[:, None] + np.concatenate([np.zeros_like(points)[:, None], *moves], 1)
    heights = np.column_stack([here, _heights(density, trials[:, 1:])])
    # A move across a valley would leave this mode for another, and this one would go unseen.
    ray = heights[:, : len(_STEPS) + 1]
    fallen = np.logical_or.accumulate(ray[:, 1:] < ray[:, :-1] - _GAIN, axis=1)
    ray[:, 1:][fallen] = -np.inf
    return trials[np.arange(len(points)), heights.argmax(1)], heights.max(1)


def _described(
    density: Density,
    points: np.ndarray,
    heights: np.ndarray,
    widths: np.ndarray,
    roots: list[np.ndarray | None],
) -> list[Mode]:
    """Each top with Laplace's approximation where that holds, and else with its measured extent."""
    k = points.shape[1]
    both_ways = np.vstack([np.eye(k), -np.eye(k)])
    modes = {
        n: Mode(points[n], root, heights[n] + np.log(np.diag(root)).sum())
        for n, root in enumerate(roots)
        if root is not None
    }
    if modes:
        beside = _heights(
            density, np.array([m.point + both_ways * m.spread for m in modes.values()])
        )
        smooth = beside.min(1) > heights[list(modes)] - _CLIFF
        modes = {n: mode for (n, mode), good in zip(modes.items(), smooth, strict=True) if good}
    others = [n for n in range(len(points)) if n not in modes]
    if others:
        moves = _REACHES[:, None, None] * both_ways * widths[others, None, None]
        for n, around in zip(
            others, _heights(density, points[others, None, None] + moves), strict=True
        ):
            outside = around < heights[n] - 2  # as a normal density is at two sds
            if outside.any(0).all():  # else the density does not fall on some side
                up, down = _REACHES[outside.argmax(0)].reshape(2, k) * widths[n]
                sd = (up + down) / 4
                centre = points[n] + (up - down) / 2.5  # the reaches overshoot by about a fifth
                modes[n] = Mode(centre, np.diag(sd), heights[n] + np.log(sd).sum())
    return sorted(modes.values(), key=lambda mode: -mode.log_mass)


def _heights(density: Density, points: np.ndarray) -> np.ndarray:
    return density(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])
