"""Try independent proposals, go on to Hamiltonian chains if those are too rough, or decline."""

from collections.abc import Callable

import jax
import numpy as np

from ...model.structure import Analysis
from ...rows.joint import Joint
from .. import importance
from ..chains import Chains, Run
from ..far_peaks import FarPeaks
from ..progress import progress_bar
from ..psis import MAX_K, pareto_k
from .density import JointDensity, Setting, Unsuited
from .gaussian import Approximation
from .independent import Proposals, proposed
from .population import Population, Trace
from .proposer import Proposer
from .rivals import (
    is_concave,
    require_light_lines,
    require_one_mode_of_block,
    require_one_mode_of_sites,
)
from .stand_ins import Fitter
from .start import at_the_origin, first_approximation

_GLANCE, _PILOT = 128, 512  # proposals: the first tell whether the rest are worth making
_FEWEST = 2048  # proposals, to judge the tail of their weights by
_HOPELESS = 0.08  # an efficiency at which a pilot says too little to refit to
_MOST_THINNING = 4  # proposals for a draw; with more, Hamiltonian chains cost less
_MOST_VALUES = 3 * 10**7  # of all the proposals together, which are held twice: 480 MB
_GRADIENTS = 4  # for each draw of the Hamiltonian chains, at the least
_MOST_BENT = 12  # values of a funnel or a ridge that plain importance sampling can still follow
_COSTLY = 50_000  # entries of work, from which a start that is made in vain takes seconds
_NOT_CONCAVE = "the likelihood is not log-concave"
_LEAST_PIVOT = 1e-12  # of its diagonal entry; near it, rounding may have cut off a tail


def sample_approximately(
    joint: Joint, seed: int, draws: int, chains: int, progress: bool | None
) -> tuple[Run, Approximation]:
    """Draws from the exact posterior, and the approximation that proposed them.

    Raises:
        Unsuited: if another sampler would do better.
    """
    rng, density = np.random.default_rng(seed), JointDensity(joint)
    # Plain importance sampling searches a small model for all its modes, and gives its evidence.
    k, size = density.space.k, density.space.k + density.size
    small = size <= (_MOST_BENT if k else importance.IMPORTANCE_LIMIT)
    if density.space.has_solver:
        raise Unsuited("a solver sets the predictors")
    if 2 * k > size and size <= importance.IMPORTANCE_LIMIT and density.space.intricate:
        raise Unsuited("few of the parameters enter linearly")
    with np.errstate(all="ignore"), progress_bar(desc="fit", progress=progress) as bar:
        proposer, pilot = _piloted(_first_proposer(density, small, rng), rng, bar.update)
        found = _independently(proposer, pilot, chains, draws, rng, bar.update)
        if found is None:
            if small:
                raise Unsuited("a Gaussian approximation was too rough")
            density.likelihood.expect(_GRADIENTS * chains * draws, slopes=True)
            population = Population(proposer, rng, bar.update)
            trace = _end_to_end(population.sample(chains * draws), chains * draws)
            method = "Hamiltonian chains in the coordinates of a Gaussian approximation"
            found = Run(Chains(_sites(joint, *trace, chains)), method)
            proposer = population.proposer
    _require_no_far_peak(joint.analysis, found.chains)
    return found, proposer.approximation


def _require_no_far_peak(analysis: Analysis, found: Chains) -> None:
    linear = set(analysis.block) - set(analysis.likelihood.sites)
    if linear != set(analysis.shapes) and FarPeaks(analysis.call, linear).are_missed_by(found):
        raise Unsuited("a Gaussian approximation missed a far peak")


def _independently(
    proposer: Proposer,
    made: Proposals,
    chains: int,
    draws: int,
    rng: np.random.Generator,
    tick: Callable[[], object],
) -> Run | None:
    """Metropolis chains over independent proposals, thinned until none is held for long."""
    density, length, thinning = proposer.density, max(draws, -(-_FEWEST // chains)), 0
    if made.thinning(chains * length) >= _MOST_THINNING:  # further proposals only show it worse
        return None
    while True:
        thinning = max(thinning, made.thinning(chains * length))
        count = chains * length * thinning
        if thinning > _MOST_THINNING or count * density.size > _MOST_VALUES:
            return None
        if len(made.ratios) >= count:
            break
        density.likelihood.expect(count, slopes=False)
        made = proposed(proposer, min(count, 2 * len(made.ratios)), rng, tick, made)
    if not (k_hat := pareto_k(made.ratios)) < MAX_K:
        return None
    held = importance.metropolis(made.ratios[:count], chains, rng)
    kept = made.picked(held[:, thinning - 1 :: thinning][:, :draws].ravel())
    found = Chains(_sites(density.joint, kept.setting, kept.z, kept.pivots, chains), {}, k_hat)
    method = f"importance sampling from a Gaussian approximation (k̂ = {k_hat:.2f})"
    return Run(found, method, *importance.evidence(made.ratios))


def _first_proposer(density: JointDensity, small: bool, rng: np.random.Generator) -> Proposer:
    fitter = Fitter(density.size, density.joint.predictors.height, rng)
    costly = small and density.likelihood.work > _COSTLY
    if costly and not is_concave(*at_the_origin(density), fitter, rng):
        raise Unsuited(_NOT_CONCAVE)
    approximation, mode = first_approximation(density, fitter, rng)
    if not is_concave(approximation, mode, fitter, rng):
        analysis = density.joint.analysis
        if small or set(analysis.block) & set(analysis.structure.flat_sites):
            raise Unsuited(_NOT_CONCAVE)
        require_one_mode_of_block(approximation, mode, rng)
        require_light_lines(approximation, mode, rng)
    if density.space.k:
        require_one_mode_of_sites(approximation, mode, rng)
    return Proposer.at(approximation, mode, fitter)


def _piloted(
    proposer: Proposer, rng: np.random.Generator, tick: Callable[[], object]
) -> tuple[Proposer, Proposals]:
    """The proposer, refitted to a pilot unless that is hopeless, and some proposals from it."""
    pilot = proposed(proposer, _GLANCE, rng, tick)
    if pilot.efficiency < _HOPELESS:
        return proposer, pilot
    pilot = proposed(proposer, _PILOT * (1 + proposer.density.space.k // 5), rng, tick, pilot)
    weights = np.exp(np.minimum(pilot.ratios - np.sort(pilot.ratios)[-3], 0))
    proposer = proposer.refitted(pilot.setting.points.T, weights)
    return proposer, proposed(proposer, _PILOT, rng, tick)


def _end_to_end(trace: Trace, count: int) -> Trace:
    """The first draws of the chains laid in a row, along the last axis."""

    def in_a_row(x: np.ndarray) -> np.ndarray:
        return np.moveaxis(x, 0, -1).reshape(*x.shape[1:-1], len(x) * x.shape[-1])[..., :count]

    return jax.tree.map(in_a_row, trace)


def _sites(
    joint: Joint, setting: Setting, z: np.ndarray, pivots: np.ndarray, chains: int
) -> dict[str, np.ndarray]:
    """Each latent site's draws as chains, from draws along the last axis."""
    if pivots.min() < _LEAST_PIVOT:
        raise Unsuited("the precision of a Gaussian approximation was too nearly singular")
    found = joint.block(setting.phi, z)
    for name, values in zip(joint.sampled, setting.values, strict=True):
        found[name] = np.moveaxis(values, -1, 0)
    leading = chains, len(pivots) // chains
    return {
        name: found[name].reshape(leading + found[name].shape[1:]) for name in joint.analysis.shapes
    }
