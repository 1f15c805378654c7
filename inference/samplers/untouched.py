"""`fit` where nothing is integrated out: NUTS on the whole model, and a look for missed modes."""

from copy import copy

import numpy as np

from ..errors import warn
from ..model.call import Call
from .chains import Chains, Run
from .nuts import MAX_DENSE, Frame, Sampler, run_untouched
from .scouts import Missed, missed_mode

_DOMINANT = np.log(1000)  # a mode with so many times the mass leaves the other none that shows
_RESTARTS = 2  # each may reach a mode from which a still higher one can be seen
_FEWEST_DRAWS = 100  # in each chain, to tell the region that it fills


def sample_untouched(call: Call, seed: int, draws: int, chains: int, progress: bool | None) -> Run:
    """The chains start again in any mode that dwarfs theirs. Another of real mass is a warning."""
    sampler, found = run_untouched(call, seed, draws, chains, progress)
    if sampler.size > MAX_DENSE or draws < _FEWEST_DRAWS:
        return Run(found, "nuts")
    missed = _missed(sampler, call, found, seed)
    for _ in range(_RESTARTS):
        if missed is None or missed.log_ratio < _DOMINANT:
            break
        starts = np.tile(missed.point, (chains, 1))
        found = sampler.run(seed, draws, chains, progress=progress, starts=starts)
        missed = _missed(sampler, call, found, seed)
    if missed is None:
        return Run(found, "nuts")
    warn(
        "The posterior has a further mode, and NUTS does not move between them, so the draws lack "
        "it. Narrow the priors, or remove a symmetry with a positive or ordered prior."
    )
    return Run(found, "nuts, though the chains lack a mode")


def _missed(sampler: Sampler, call: Call, found: Chains, seed: int) -> Missed | None:
    heights = found.stats["lp"]
    points = sampler.unconstrain({site: np.concatenate(x) for site, x in found.draws.items()})
    if not np.isfinite(points).all() or not points.std(0).all():  # the chains are jammed
        return None
    scouting = copy(sampler)  # a diagonal frame needs no new compiling
    scouting.near, scouting.frame = points, Frame(points.mean(0), points.std(0))
    return missed_mode(scouting, call, points.reshape(*heights.shape, -1), heights, seed, True)
