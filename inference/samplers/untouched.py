"""`fit` where nothing is integrated out: NUTS on the whole model, and a look for missed modes."""

from copy import copy
from typing import Any

import numpy as np

from ..errors import warn
from ..model.call import Call
from .chains import Chains, Run
from .far_peaks import FarPeaks
from .modes import DOMINANT
from .nuts import MAX_DENSE, Frame, Sampler, run_untouched
from .scouts import Missed, missed_mode

_RESTARTS = 2  # each may reach a mode from which a still higher one can be seen
_FEWEST_DRAWS = 100  # in each chain, to tell the region that it fills


def sample_untouched(call: Call, seed: int, draws: int, chains: int, progress: bool | None) -> Run:
    """The chains start again in any mode that dwarfs theirs. Another of real mass is a warning."""
    sampler, found = run_untouched(call, seed, draws, chains, progress)
    if draws < _FEWEST_DRAWS:
        return Run(found, "nuts")
    run: dict[str, Any] = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}
    far, first = FarPeaks(call), found
    found, rivalled = far.reached_from(first, **run)
    sampler = sampler if found is first else far.sampler
    missed = _missed(sampler, call, found, seed) if sampler.size <= MAX_DENSE else None
    for _ in range(_RESTARTS):
        if missed is None or missed.log_ratio < DOMINANT:
            break
        found = sampler.run(**run, starts=np.tile(missed.point, (chains, 1)))
        missed = _missed(sampler, call, found, seed)
    if missed is None and not rivalled:
        return Run(found, "nuts")
    warn(
        "The posterior has a further mode, and NUTS does not move between them, so the draws lack "
        "it. Narrow the priors, or remove a symmetry with a positive or ordered prior."
    )
    return Run(found, "nuts, though the chains lack a mode")


def _missed(sampler: Sampler, call: Call, found: Chains, seed: int) -> Missed | None:
    chains = found.as_points(sampler.unconstrain)
    points = np.concatenate(chains)
    if not np.isfinite(points).all() or not points.std(0).all():  # the chains are jammed
        return None
    scouting = copy(sampler)  # a diagonal frame needs no new compiling
    scouting.near, scouting.frame = points, Frame(points.mean(0), points.std(0))
    return missed_mode(scouting, call, chains, found.stats["lp"], seed, True)
