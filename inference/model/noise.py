"""Recognise the normal-inverse-gamma pattern: one conjugate site scales every Gaussian site."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..tracing.affinity import degrees
from ..tracing.program import Program
from .block import Depends
from .families import ScalePrior
from .traced_sites import Shapes, TracedModel

_SAME_RATIO = 1e-12  # above the rounding of a few powers, and far below the gap between two probes


class Noise(NamedTuple):
    """A conjugate site that scales every Gaussian site."""

    name: str
    sign: float  # 1 for a variance, -1 for a precision
    prior: tuple[int, ...]  # the variables of `ScalePrior.parameters`


def conjugate_noise(model: TracedModel, depends: Depends, block: tuple[str, ...]) -> Noise | None:
    """The one latent site outside the block, if every scale is proportional to its sd."""
    latent = list(model.shapes)
    rest = [name for name in latent if name not in block]
    if len(rest) != 1 or not isinstance(prior := model.sites[rest[0]].density, ScalePrior):
        return None
    noise = Noise(rest[0], prior.sign, prior.parameters)
    if any(depends[v].reads for variables in model.not_gaussian.values() for v in variables):
        return None
    power = degrees(model.program, latent.index(noise.name))
    for rows in model.gaussian.values():
        if (power[rows.residual], power[rows.scale], power[rows.extra]) != (0, noise.sign / 2, 0):
            return None
    several = prod(model.shapes[noise.name]) > 1
    return None if several and not _separates(model, depends, noise) else noise


def _separates(model: TracedModel, depends: Depends, noise: Noise) -> bool:
    """Whether each scale follows one entry of a vector of variances, and nothing else reads it."""
    rows = model.gaussian.values()
    if any(noise.name in depends[v].reads for r in rows for v in (r.residual, r.extra)):
        return False
    scales = model.program.only(r.scale for r in rows)
    return noise_groups(scales, model.shapes, noise.name, noise.sign) is not None


def noise_groups(
    scales: Program, shapes: Shapes, name: str, sign: float, *data: Any
) -> list[np.ndarray] | None:
    """For each entry of some scales, the entry of the noise site `name` that it is proportional to.

    None if some scale mixes several entries. The scales are already proved to be algebraic and
    homogeneous, so it is enough to try one point whose entries are unrelated irrational numbers.
    """
    probes = np.log(np.arange(prod(shapes[name])) + np.pi)

    def at(sds: np.ndarray) -> list[np.ndarray]:
        value = (sds ** (2 * sign)).reshape(shapes[name])
        return scales(*(value if n == name else np.zeros(()) for n in shapes), *data)

    found = []
    for probed, unit in zip(at(probes), at(np.ones_like(probes)), strict=True):
        with np.errstate(invalid="ignore"):
            ratio = np.nan_to_num(probed / unit, nan=probes[0])
        group = np.minimum(np.searchsorted(probes, ratio * (1 - _SAME_RATIO)), len(probes) - 1)
        if not np.allclose(probes[group], ratio, rtol=_SAME_RATIO, atol=0):
            return None
        found.append(np.asarray(group))
    return found
