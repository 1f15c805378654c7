"""The points at which a fit from an approximation is checked, with the density that was read."""

import numpy as np

from ...linalg.arrays import NUMPY
from ...model.self_check import Probe
from ..probes import rest_of
from .gaussian import Approximation, free_part

_SCATTERED = 2  # points in the prior's range


def approximate_probes(approximation: Approximation, seed: int) -> list[Probe]:
    """A point near the posterior's centre, and some at other values of the sampled sites."""
    density, rng = approximation.density, np.random.default_rng([seed, 3])
    joint, centre = density.joint, approximation.stand_ins.centre
    scattered = density.space.prior(rng, _SCATTERED) if len(centre) else [centre] * _SCATTERED
    with np.errstate(all="ignore"):
        setting = density.setting(np.array([centre, *scattered]))
        given = approximation.given(setting)
        u = free_part(given.held, rng.standard_normal(given.half.shape))
        z = approximation.coordinates(given, u)
        z = np.where(np.isfinite(z).all(0), z, z[:, :1])
        logs = density.logs(setting._replace(log_density=joint.normaliser(NUMPY, setting.phi)), z)
        block = joint.block(setting.phi, z)
    points = [
        {name: x[..., n] for name, x in zip(joint.sampled, setting.values, strict=True)}
        for n in range(len(logs))
    ]
    rest = rest_of(joint, points[0])
    return [
        Probe(
            point | {name: x[n] for name, x in block.items()},
            float(rest(*point.values())[0] + logs[n]),
        )
        for n, point in enumerate(points)
    ]
