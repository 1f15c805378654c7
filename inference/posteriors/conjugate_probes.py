"""The points at which a closed form is checked, with the log density that was read at each."""

import numpy as np

from ..errors import ImproperPosteriorError
from ..model.self_check import Probe, SelfCheck
from .conjugate import Conjugate


def check_closed_form(solution: Conjugate, whole: Conjugate) -> None:
    """Check the rows of `solution` at a draw from `whole`, and at a point on the prior's scale.

    The density is proved to be quadratic in the block, so any difference shows at such points.
    """
    rng, (prior, noise) = np.random.default_rng(0), solution.priors
    try:
        variance = whole.solved.scale2
        sd = np.sqrt(variance)[whole.group]
        near = whole.solved.point[:-1] + sd * whole.gaussian.noise(rng, 1)[0]
    except ImproperPosteriorError:  # the start of a stream
        variance, sd = np.ones(len(prior.counts)), np.ones(solution.size)
        near = _on_the_support(solution, rng.standard_normal(solution.size))
    precision = prior.column_norms(solution.size)
    reach = np.divide(sd, precision, out=np.zeros(solution.size), where=precision > 0)
    far = _on_the_support(solution, (reach + np.abs(near)) * rng.standard_normal(solution.size))
    other = variance * rng.uniform(2, 4, len(variance)) if noise else variance
    probes = []
    for z, v in [(near, variance), (far, other)]:
        values = solution.values_at(z[None], v[None])
        probes.append(Probe({k: x[0] for k, x in values.items()}, solution.log_joint(z, v)))
    SelfCheck(solution.call, solution.empirical_priors).require_read_right(probes)


def _on_the_support(solution: Conjugate, z: np.ndarray) -> np.ndarray:
    """With each group of coordinates that must sum to zero centred."""
    if solution.zero_sum is None:
        return z
    group = solution.zero_sum + 1
    return z - (group > 0) * (np.bincount(group, z) / np.maximum(np.bincount(group), 1))[group]
