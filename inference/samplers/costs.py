"""Whether NUTS is quicker on a whole model than on its marginal, whose steps are few but costly.

The cost of a step is counted, and the steps that the whole model needs are measured in a trial.
Nothing is timed, so a seed gives one result.
"""

from itertools import islice

import numpy as np

from ..model.call import float64
from ..rows.collapsed import Collapsed
from .nuts import STRIDE, Sampler

# In operations of BLAS: what any step of NUTS costs, and an entry of a working array.
_A_STEP, _AN_ENTRY = 20_000, 50
_MARGINAL_STEPS = 15  # for a draw, and such a draw is worth about two of the whole model's
_WORTH_A_TRIAL = 20  # a ratio of the steps' costs; below it, the marginal loses little at worst
_UNAFFORDABLE = 200  # a ratio at which the marginal is not taken even to avoid divergences
_TRIAL = 300  # transitions, of which the last third show the divergences
_FEW_DIVERGED = 0.02


def whole_is_quicker(collapsed: Collapsed, seed: int) -> bool:
    plan, call = collapsed.plan, collapsed.analysis.call
    marginal = 2 * _A_STEP + _AN_ENTRY * plan.width + plan.dense_work
    ratio = marginal / (_A_STEP + collapsed.whole.matrix.nnz + _AN_ENTRY * collapsed.size)
    if ratio < _WORTH_A_TRIAL or ratio > _UNAFFORDABLE:
        return ratio > _UNAFFORDABLE
    with float64(call):
        sampler = Sampler(call.run)
    start = np.random.default_rng(seed).uniform(-2, 2, sampler.size)
    walk = sampler.walk(sampler.frame, start, seed, int(_TRIAL * _MARGINAL_STEPS * ratio / 2))
    diverged = [flag for *_, flags in islice(walk, _TRIAL // STRIDE) for flag in flags]
    return len(diverged) == _TRIAL and np.mean(diverged[-_TRIAL // 3 :]) <= _FEW_DIVERGED
