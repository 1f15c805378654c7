"""Find the modes of a density that is cheap to evaluate at many points at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_STEPS = np.array([1 / 256, 1 / 16, 1 / 3, 1.0, 3.0, 12.0])  # tried along each Newton direction
_NEGLIGIBLE = 10.0  # in log mass, below the largest mode


class Mode(NamedTuple):
    point: np.ndarray
    root: np.ndarray  # the lower factor of the inverse Hessian
    log_mass: float


def find_modes(
    density: Callable[[np.ndarray], np.ndarray], k: int, rng: np.random.Generator
) -> list[Mode]:
    """Climb from scattered starts, and then from the mirror images of the highest point."""
    scattered = np.vstack([np.zeros(k), rng.normal(0, 2.5, (24, k))])
    heights = density(scattered)
    order = [i for i in np.argsort(-heights) if np.isfinite(heights[i])]
    if not order:
        return []
    modes = _climb(
        density, scattered[np.unique([order[i * len(order) // 8] for i in (0, 1, 3, 5)])], []
    )
    if modes:
        best = max(modes, key=lambda mode: mode.log_mass).point
        images = best * np.vstack([np.ones(k), 1 - 2 * np.eye(k), -np.ones(k)])
        heights = density(images)
        modes = _climb(density, images[1:][heights[1:] > heights[0] - 3 * _NEGLIGIBLE], modes)
    top = max((mode.log_mass for mode in modes), default=0.0)
    return [mode for mode in modes if mode.log_mass > top - _NEGLIGIBLE]


def _climb(
    density: Callable[[np.ndarray], np.ndarray], points: np.ndarray, modes: list[Mode]
) -> list[Mode]:
    """Newton's method on finite differences, for all the points together."""
    k = points.shape[1]
    i, j = np.triu_indices(k, 1)
    unit = np.eye(k)
    stencil = np.vstack([np.zeros(k), unit, -unit, unit[i] + unit[j], -unit[i] - unit[j]])
    widths = np.full(points.shape, 0.05)
    for _ in range(100):
        if not len(points):
            break
        around = density((points[:, None] + stencil * widths[:, None]).reshape(-1, k))
        around = around.reshape(len(points), -1)
        usable = np.isfinite(around).all(1)
        here = around[:, 0]
        around = np.where(usable[:, None], around - np.where(usable, here, 0)[:, None], 0)
        up, down, both_up, both_down = np.split(around[:, 1:], [k, 2 * k, 2 * k + len(i)], axis=1)
        bend, slope = -(up + down), (up - down) / 2  # in units of the widths
        hessian = bend[:, :, None] * unit
        hessian[:, i, j] = hessian[:, j, i] = -(both_up + both_down + bend[:, i] + bend[:, j]) / 2
        values, axes = np.linalg.eigh(hessian)
        along = (slope[:, None] @ axes)[:, 0]
        curvature = np.maximum(np.abs(values), np.abs(along) / 100 + 1e-12)
        direction = (axes @ (along / curvature)[..., None])[..., 0] * widths
        trials = points[:, None] + _STEPS[:, None] * direction[:, None]
        heights = density(trials.reshape(-1, k)).reshape(len(points), -1)
        rises = heights.max(1) > here
        points = np.where(rises[:, None], trials[np.arange(len(points)), heights.argmax(1)], points)

        wanted = 0.1 / np.sqrt(np.maximum(np.abs(bend), 1e-12))  # a tenth of an sd
        settled = usable & (heights.max(1) < here + 0.01) & ((wanted > 0.3) & (wanted < 30)).all(1)
        going = np.isfinite(here) & ~settled
        for n in np.flatnonzero(settled & (values[:, 0] > 0)):
            if not _known(points[n], modes):
                root = widths[n, :, None] * np.linalg.cholesky(axes[n] / values[n] @ axes[n].T)
                modes = [*modes, Mode(points[n], root, here[n] + np.log(np.diag(root)).sum())]
        going &= np.array([not _known(point, modes) for point in points])
        # Far from a mode the curvature is huge, and a width that followed it would crawl.
        far = (heights.max(1) > here + 10)[:, None]
        change = np.where(usable[:, None], np.clip(wanted, np.where(far, 1.0, 0.1), 3.0), 0.1)
        points, widths = points[going], (widths * change)[going]
    return modes


def _known(point: np.ndarray, modes: list[Mode]) -> bool:
    return any(np.linalg.norm(np.linalg.solve(m.root, point - m.point)) < 1.5 for m in modes)
