"""The points at which a sampled fit is checked, with the log density that was read at each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.infer.util import log_density

from ..linalg.arrays import NUMPY
from ..model.call import float64
from ..model.self_check import Probe
from ..rows.collapsed import Collapsed
from ..rows.joint import Joint
from ..tracing.distinct import without_repeats
from ..tracing.program import Program, trace
from .target import Target

_SCATTER = 64  # points in the prior's range, among which any without a density are looked for


def marginal_probes(
    collapsed: Collapsed, target: Target, draws: Mapping[str, np.ndarray], seed: int
) -> list[Probe]:
    """One of the `draws`, and points over the prior's range, for the rows of `collapsed`."""
    rng, names = np.random.default_rng([seed, 3]), collapsed.sampled
    logs, values = zip(*target.batches(target.prior(rng, _SCATTER), None), strict=True)
    scattered = {name: np.concatenate([part[name] for part in values]) for name in names}
    has_density = np.isfinite(np.concatenate(logs))
    chosen = [*np.flatnonzero(has_density)[:2], *np.flatnonzero(~has_density)[:4]]
    points = [{name: draws[name][0, -1] for name in names}]
    points += [{name: scattered[name][i] for name in names} for i in chosen]
    program = rest_of(collapsed, points[0])
    probes, z = [], np.zeros((collapsed.size, 1))
    with np.errstate(all="ignore"):
        for point in points:
            prior, phi = program(*point.values())
            drawn = collapsed.log_density(NUMPY, phi[:, None], rng)[1]
            z = drawn if np.isfinite(drawn).all() else z
            block = {name: x[0] for name, x in collapsed.block(phi[:, None], z).items()}
            probes.append(Probe(point | block, float(prior + collapsed.log_joint(phi, z))))
    return probes


def rest_of(joint: Joint, like: Mapping[str, np.ndarray]) -> Program:
    """From the sampled sites' values to the log density that is theirs alone, and to φ."""

    def prior_and_coefficients(*point: Any) -> tuple[Any, Any]:
        given = dict(zip(like, point, strict=True))
        with handlers.block():
            return log_density(joint.rest, (), {}, given)[0], joint.coefficients(given)

    with float64(joint.analysis.call):
        example = [np.array(x) for x in like.values()]
        # The samplers work without the repeats, so that is what the self-check must see.
        return without_repeats(trace(prior_and_coefficients, *example)[0], *example)
