"""Whether NUTS's chains have covered a density's modes. R-hat cannot tell if all sit in one.

Chains are unconstrained points of shape (chain, draw, k).
"""

from collections.abc import Sequence

import numpy as np

from .modes import Density, Mode, distances
from .search import Effort, Prior, shares
from .sweeps import grid, resolve, sweep, widen

_UNSEEN = 0.01  # the share of the mass that the chains together may have left out
_UNSEEN_BY_ONE = 0.2  # likewise for one chain, which may pass small modes by chance
_FEWEST = 8  # places on a line, however many lines there are


def crosses_between(chains: np.ndarray, modes: Sequence[Mode]) -> bool:
    """Whether each chain has been to the modes that hold most of the mass."""
    if len(modes) < 2:
        return True
    radius = np.sqrt(chains.shape[-1]) + 2  # within which a normal has nearly all its draws
    unseen = np.array([distances(chain, modes).min(1) > radius for chain in chains])
    mass = shares(modes)
    return bool(unseen.all(0) @ mass < _UNSEEN and (unseen @ mass).max() < _UNSEEN_BY_ONE)


def passes_a_peak(
    density: Density, prior: Prior, chains: np.ndarray, effort: Effort, rng: np.random.Generator
) -> bool:
    """Whether a line through a draw has a peak of real mass that no chain has been near."""
    points = np.concatenate(chains)
    points = points[np.isfinite(points).all(1)]
    if not len(points):
        return False
    through, k, sd = points[-1], points.shape[1], points.std(0) + 1e-9
    count = int(np.clip(effort.limit // (4 * k), _FEWEST, effort.glance))
    spread = prior(rng, count)
    grids = {j: grid(spread[:, j], through[j], sd[j], count, rng) for j in range(k)}
    lines = sweep(density, through, grids)
    if effort.intricate and effort.extra(k) >= _FEWEST:
        lines = [widen(density, x, spread[:, x.axis], effort.extra(k), rng) for x in lines]
    lines = [line for line in lines if len(line.peaks()) > 1]
    for coarse in lines:
        line, _ = resolve(density, coarse, effort.limit // len(lines), rng, spread[:, coarse.axis])
        masses, seen = line.masses(), np.sort(points[:, line.axis])
        before, _, after = line.peaks().T
        unseen = np.diff(np.searchsorted(seen, line.places[[before, after]]), axis=0)[0] == 0
        totals = np.cumsum(masses)
        # The other coordinates are held at one draw, so a share on this line is a rough one.
        if (totals[after] - totals[before]) @ unseen > 10 * _UNSEEN:
            return True
    return False
