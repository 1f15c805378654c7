"""Sample the sites outside the Gaussian block, with the block integrated out."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..errors import warn
from ..model.call import float64
from . import importance
from .chains import Chains, Run
from .costs import whole_is_quicker
from .coverage import crosses_between, passes_a_peak
from .far_peaks import FarPeaks
from .marginal_model import marginal_model
from .nuts import Sampler, warn_if_unmixed
from .progress import progress_bar
from .psis import MAX_K, pareto_k
from .search import Effort, Landscape, search, shares
from .tails import cuts_a_tail, require_falling
from .target import Target

_FEWEST_PROPOSALS = 2000  # to judge a proposal by
_EFFICIENT = 0.25  # effective proposals for each draw, which leaves 1,000 of the default 4,000
_HOPELESS = 0.03  # an efficiency at which the draws say too little to adapt to, or to start from
_LIGHT = 1 / 200  # if no draw holds this share of the weight, the tail that k̂ describes is harmless
_SPARE = 1.0  # effective proposals for each draw, where a density is smooth
_FEW = 8  # values, in which larger pilots can still find the mass beside a single mode
_MOST_THINNING = 16  # proposals for each draw
# A marginal has few coordinates, most of them logs of scales, and each step of it is costly.
_WARMUP, _WARMUP_DEPTH = 400, 5

_UNFINISHED = "the search for modes did not finish"
_FAR_PEAK = "a peak lies far from the draws of a quicker method"
UNWEIGHED = "the chains do not cover the modes in proportion"
_WARNINGS = {
    _UNFINISHED: "The search for modes was still finding new ones, or ripples too fine to resolve, "
    "when it ended, so the posterior may lack some, and no evidence is given.",
    UNWEIGHED: "The posterior has several modes, and NUTS does not move between them, so the "
    "draws may lack some or give them the wrong weights.",
}
_ADVICE = "Narrow the priors, or remove a symmetry with a positive or ordered prior."


class _Trial(NamedTuple):
    """Draws from one proposal, and how well it did."""

    draws: dict[str, np.ndarray]  # every latent site, as chains
    points: np.ndarray  # the same in unconstrained coordinates, joined
    proposed: importance.Proposed
    ratios: np.ndarray  # their log importance ratios
    k_hat: float
    thinning: int

    @property
    def efficiency(self) -> float:
        return importance.efficiency(self.ratios)

    @property
    def heaviest(self) -> float:
        """The largest share of the weight that one proposal holds."""
        return float(1 / np.exp(self.ratios - self.ratios.max()).sum())

    @property
    def passes(self) -> bool:
        tail_is_safe = self.k_hat < MAX_K or self.heaviest * self.thinning < _LIGHT
        return tail_is_safe and self.efficiency * self.thinning > _EFFICIENT

    def describe(self, modes: int) -> str:
        excuse = f", but no draw has over {self.heaviest:.2%} of the weight"
        return (
            "importance sampling"
            + f" over {modes} modes" * (modes > 1)
            + f" (k̂ = {self.k_hat:.2f}{excuse * (self.k_hat >= MAX_K)})"
        )


def sample_marginal(
    target: Target, in_memory: bool, seed: int, draws: int, chains: int, progress: bool | None
) -> Run | str:
    """Draws of every latent site, or the reason why only plain NUTS can sample them."""
    again = partial(sample_marginal, target, in_memory, seed, draws, chains, progress)
    whole = not target.collapsed.size  # then NUTS on the untouched model loses nothing
    if whole and target.has_solver:
        return "a solver in the model could crawl at the far points that a search for modes tries"
    rng, trial = np.random.default_rng(seed), None
    effort = Effort.at_cost(target.width, target.intricate)._replace(far=not target.has_solver)
    landscape = Landscape([], [], True)
    why = f"{target.k} sampled parameters are too many for importance sampling"
    if target.k <= importance.IMPORTANCE_LIMIT:
        why = "importance sampling found no mode"
        allowed = effort.beside_nuts() if whole else effort
        landscape = search(target.density, target.prior.far, allowed, rng)
    if whole and not landscape.complete:
        return _UNFINISHED
    if landscape.modes:
        target.check_plan(top := landscape.modes[0].point)
        flat = target.collapsed.analysis.structure.flat_sites
        require_falling(target.density, landscape.modes[0], target.prior.shapes, flat)
        if not landscape.complete and target.move_origin(top):  # the ripples may be rounding error
            return again()
        trial = _best_trial(target, landscape, draws, chains, rng, progress)
    if trial is not None and target.check_plan_in_tails(trial.points):
        return again()
    doubt = "" if landscape.complete else _UNFINISHED
    if trial is not None:
        cut = cuts_a_tail(target.density, trial.proposed, trial.points)
        if trial.passes and not cut:
            found = Chains(trial.draws, pareto_k=trial.k_hat)
            if in_memory and _lacks_a_far_peak(target, found):
                return _FAR_PEAK
            evidence = (None, None) if doubt else importance.evidence(trial.ratios)
            method = trial.describe(len(landscape.modes)) + flag(doubt)
            return Run(found, method, *evidence)
        why = f"importance sampling had k̂ = {trial.k_hat:.2f} and efficiency {trial.efficiency:.0%}"
        why = "importance sampling cut off a heavy tail" if cut else why
    if not target.collapsed.plan.differentiable:
        flag(doubt or UNWEIGHED * (len(landscape.modes) > 1))
        return "importance sampling failed, and the block is too large for NUTS on the marginal"
    if in_memory and len(landscape.modes) < 2 and whole_is_quicker(target.collapsed, seed):
        return f"{why}, and the whole model is quicker than its marginal"

    found = _marginal_sampler(target, trial).run(
        seed, draws, chains, accept=0.9, progress=progress, starts=_shared_out(landscape, chains)
    )
    points = found.as_points(target.unconstrained)
    if target.check_plan_among(np.concatenate(points)):
        return again()
    block = {
        name: x.reshape(chains, draws, *x.shape[1:])
        for name, x in target.block_given(found.joined, rng).items()
    }
    whole_draws = replace(found, draws={**found.draws, **block})
    if in_memory and _lacks_a_far_peak(target, whole_draws):
        return _FAR_PEAK
    warn_if_unmixed(found)
    if not crosses_between(points, landscape.modes) or passes_a_peak(
        target.density, target.prior.far, points, effort, rng
    ):
        doubt = doubt or UNWEIGHED
    return Run(whole_draws, f"NUTS ({why}){flag(doubt)}")


def flag(doubt: str) -> str:
    """Warn of a doubt, if there is one, and return the words that the method's name gets."""
    if not doubt:
        return ""
    warn(f"{_WARNINGS[doubt]} {_ADVICE}")
    return f", though {doubt}"


def _lacks_a_far_peak(target: Target, found: Chains) -> bool:
    """The search's own lines suffice where it ran, and every effect is integrated out."""
    analysis = target.collapsed.analysis
    doubtful = target.k > importance.IMPORTANCE_LIMIT or target.prior.unbounded.any()
    return bool(doubtful) and FarPeaks(analysis.call, analysis.block).are_missed_by(found)


def _best_trial(
    target: Target,
    landscape: Landscape,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> _Trial | None:
    """Adapt a proposal and draw from it; while that fails its checks, again with larger pilots."""
    proposal = importance.first_proposal(landscape)
    trial: _Trial | None = None
    # NUTS cannot weigh several modes, so there it is worth making many proposals for each draw.
    rough = len(landscape.modes) > 1 or bool(landscape.floors)
    persists = len(landscape.modes) > 1 or (rough and target.k <= _FEW)
    for boost in (1, 2, 4):
        failed = None if trial is None else trial.proposed
        try:
            adapted = importance.adapt(target.density, proposal, rng, boost, failed)
        except np.linalg.LinAlgError:  # the draws lie along a ridge without end
            adapted = None
        if adapted is None:
            break
        proposal, quality = adapted
        wanted = (1.5 * boost if rough else _SPARE) / quality
        thinning = int(np.clip(wanted, 1, _MOST_THINNING))
        trial = _try(target, proposal.guarded(), draws, chains, thinning, rng, progress)
        # On a rough density, one heavy draw marks a place that the proposal has yet to cover.
        if trial.passes and (trial.heaviest < _LIGHT or not rough):
            break
        if trial.efficiency < _HOPELESS and not persists:
            break
    return trial


def _try(
    target: Target,
    proposal: importance.Proposal,
    draws: int,
    chains: int,
    thinning: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> _Trial:
    """Metropolis chains with `thinning` proposals for each draw."""
    n = max(draws, -(-_FEWEST_PROPOSALS // chains)) * chains * thinning
    points = proposal.sample(rng, n)
    logs, values = _evaluate(target, points, rng if thinning == 1 else None, progress)
    proposed = importance.Proposed(proposal, points, logs)
    ratios = proposed.ratios()
    held = importance.metropolis(ratios, chains, rng)[:, thinning - 1 :: thinning][:, :draws]
    kept = points[held.ravel()]
    if thinning > 1:  # the block is drawn only at the points that are kept
        values = _evaluate(target, kept, rng, progress)[1]
    else:
        values = {name: values.pop(name)[held.ravel()] for name in list(values)}
        stays = np.flatnonzero(np.diff(held.ravel(), prepend=-1) == 0)
        if target.collapsed.size:  # it is drawn afresh where a chain stays put
            for name, x in _evaluate(target, kept[stays], rng, progress)[1].items():
                values[name][stays] = x
    shapes = target.collapsed.analysis.shapes
    found = {name: values[name].reshape(held.shape + values[name].shape[1:]) for name in shapes}
    return _Trial(found, kept, proposed, ratios, pareto_k(ratios), thinning)


def _evaluate(
    target: Target, points: np.ndarray, rng: np.random.Generator | None, progress: bool | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The log density and the sampled sites at each point; with `rng` the block too."""
    n, done, call = len(points), 0, target.collapsed.analysis.call
    names = target.collapsed.sampled if rng is None else call.named("latent")
    logs, values = np.empty(n), {name: np.empty((n, *call.sites[name].shape)) for name in names}
    with progress_bar(total=n, desc="fit", progress=progress) as bar:
        for heights, found in target.batches(points, rng):
            part = slice(done, done := done + len(heights))
            logs[part] = heights
            for name, x in found.items():
                values[name][part] = x
            bar.update(len(heights))
    return logs, values


def _marginal_sampler(target: Target, trial: _Trial | None) -> Sampler:
    near = None
    if trial is not None and trial.efficiency > _HOPELESS:
        near = {name: np.concatenate(trial.draws[name]) for name in target.collapsed.sampled}
    model = partial(marginal_model, target.collapsed)
    with float64(target.collapsed.analysis.call):
        return Sampler(model, near=near, warmup=_WARMUP, warmup_depth=_WARMUP_DEPTH)


def _shared_out(landscape: Landscape, chains: int) -> np.ndarray | None:
    """Starts for the chains in the modes, by their mass."""
    if len(modes := landscape.modes) < 2 and not landscape.floors:
        return None
    chosen = np.searchsorted(np.cumsum(shares(modes)), (np.arange(chains) + 0.5) / chains)
    return np.array([modes[n].point for n in chosen])
