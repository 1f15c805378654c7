"""Warm up, run and judge a batch of chains, and join them into the chains that were asked for."""

from collections.abc import Callable

import numpy as np

from ...rows.joint import Joint
from ..chains import Chains, Run
from ..importance import IMPORTANCE_LIMIT
from ..progress import progress_bar
from .density import JointDensity, Unsuited
from .evidence import evidence
from .gaussian import Approximation
from .population import Population, Trace
from .rivals import is_concave, require_one_mode_of_block, require_one_mode_of_sites
from .stand_ins import Fitter
from .start import first_approximation

METHOD = "Metropolis chains, with proposals from a Gaussian approximation"

_STAGE, _SHORTEST = 384, 8  # transitions of all chains, and of each, in a stage of the warm-up
_STAGES = 14
_WATCHED = 16  # coordinates of the block, besides the sampled sites, that the warm-up follows
_ARRIVED = 3.3  # standard errors between the chains' means at the two ends of a stage
_MEASURABLE = 2.5  # autocorrelation times in a stage, from which its estimate of that time holds
_FEWEST_DRAWS = 48  # of each chain, to judge the chains by
_AIM, _SLOWEST = 2.0, 8.0  # draws for an effective draw: what is thinned to, and what is too many
_HOPELESS = 500  # gradients for an effective draw, which is about what NUTS takes on a hard model
_LEAST_PIVOT = 1e-12  # of its diagonal entry; near it, rounding may have cut off a tail


def sample_approximately(
    joint: Joint, seed: int, draws: int, chains: int, progress: bool | None
) -> tuple[Run, Approximation]:
    """Draws from the exact posterior, and the approximation that proposed them.

    Raises:
        Unsuited: if another sampler would do better.
    """
    rng, density = np.random.default_rng(seed), JointDensity(joint)
    if density.space.intricate:
        raise Unsuited("the sampled sites act through the data, and may have many modes")
    # Importance sampling searches a small model for all its modes, and gives their evidence.
    small = density.space.k + density.size <= IMPORTANCE_LIMIT
    with np.errstate(all="ignore"), progress_bar(desc="fit", progress=progress) as bar:
        fitter = Fitter(density.size, joint.predictors.height, rng)
        approximation, mode = first_approximation(density, fitter, rng)
        if not is_concave(approximation, mode, rng):
            if small:
                raise Unsuited("the likelihood is not log-concave")
            require_one_mode_of_block(approximation, mode, rng)
        if density.space.k:
            require_one_mode_of_sites(approximation, mode, rng)
        population = Population(approximation, mode, fitter, rng)
        thinning = max(round(_warmed_up(population, bar.update) / _AIM), 1)
        found = evidence(population.approximation, population.proposal, rng)
        if small and found is None:
            raise Unsuited("the Gaussian approximation is too rough to give the evidence")
        length = max(-(-draws * chains // density.batch), _FEWEST_DRAWS)
        while True:
            bar.total = bar.n + length
            trace = population.run(length, thinning, False, bar.update)
            slowest = np.append(_lags(trace.blocks), _lags(trace.points)).max()
            if slowest < _SLOWEST:
                break
            _require_hope(population, slowest * thinning)
            thinning *= 2
        if trace.least_pivot < _LEAST_PIVOT:
            raise Unsuited("the approximation's precision is too nearly singular")
        values = _joined(joint, trace, chains, draws)
    return Run(Chains(values), METHOD, *(found or ())), population.approximation


def _warmed_up(population: Population, tick: Callable[[], object]) -> float:
    """Run and refit in stages until the chains have arrived. Returns their autocorrelation time."""
    density = population.approximation.density
    length = max(_STAGE // density.batch, _SHORTEST)
    for stage in range(_STAGES):
        trace = population.run(length, 1, True, tick)
        watched = np.hstack([trace.points, trace.blocks[:, :: max(density.size // _WATCHED, 1)]])
        lag, (early, late) = _lags(watched).max(), watched[[0, -1]]
        error = np.sqrt((early.var(1, ddof=1) + late.var(1, ddof=1)) / density.batch)
        measured = length > _MEASURABLE * lag
        if stage and measured and (np.abs((late - early).mean(1)) <= _ARRIVED * error).all():
            return lag
        _require_hope(population, lag)
        population.refit(trace)
        length *= 1 if measured or not stage else 2
    raise Unsuited("the chains from a Gaussian approximation did not settle")


def _require_hope(population: Population, lag: float) -> None:
    if not lag * population.gradients < _HOPELESS:
        raise Unsuited("the chains from a Gaussian approximation mixed too slowly")


def _lags(x: np.ndarray) -> np.ndarray:
    """The autocorrelation time of each entry, from the spread of the chains' means.

    `x` has the shape (draw, entry, chain). The estimate cannot exceed the number of draws.
    """
    between = x.mean(0).var(-1, ddof=1)
    total = between + x.var(0).mean(-1)
    return np.divide(len(x) * between, total, out=np.zeros(len(total)), where=total > 0)


def _joined(joint: Joint, trace: Trace, chains: int, draws: int) -> dict[str, np.ndarray]:
    """Each site's draws, with the batch's chains laid end to end and cut into `chains`."""

    def in_a_row(parts: np.ndarray | list[np.ndarray]) -> np.ndarray:
        x = np.moveaxis(parts, (0, -1), (-1, -2))
        return x.reshape(*x.shape[:-2], -1)[..., : chains * draws]

    found = joint.block(in_a_row([x.phi for x in trace.settings]), in_a_row(trace.blocks))
    for number, name in enumerate(joint.sampled):
        found[name] = np.moveaxis(in_a_row([x.values[number] for x in trace.settings]), -1, 0)
    shapes = {name: joint.analysis.call.sites[name].shape for name in joint.analysis.shapes}
    return {name: found[name].reshape(chains, draws, *shape) for name, shape in shapes.items()}
