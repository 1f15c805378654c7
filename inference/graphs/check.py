"""Check a learned graph against its NumPyro model, with none of the learner's mathematics.

A mode is not a posterior mean, so the check has three parts:

1. The model's own gradient vanishes at the fit.
2. NUTS on the signals, with the graph fixed, agrees with the learner's Gaussian.
3. NUTS on the whole model closes in on the fit as it cools, and leads to no better mode.

In a large graph the first part still covers everything. The other two become one, in which a few
neighbourhoods move and the rest is held at the fit.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.graph import laplacian_of
from ppl_models.signals import MAX_PAIRS, ends_of, permitted_keys

from ..diagnostics.check import Check
from ..diagnostics.cross_check import read_samples
from ..diagnostics.verdict import judge
from ..model.replay import Draws, simulate
from ..samplers.chains import Chains
from .density import Density, Free
from .fit import LearnedGraph
from .learners import LEARNERS
from .learners.base import SignalSite

# The relative error that a site's gradient may stand for. The learners converge well below it.
STATIONARY = 1e-4
COLD = 0.01  # the lower temperature, at which a Gaussian's draws lie ten times closer to its mode
CLOSER = 0.35  # the most that cold distance over warm may be; a skewed density gives over 0.1
BETTER = 0.1  # the gain in log density by which a restart has found another mode, not the same
ROUNDING = 1e-9  # a relative difference between weights that is no more than rounding
SUM_ROUNDING = 1e-8  # likewise, in a sum over all the pairs

# These limits and sizes bound the time that a check takes.
MAX_NODES, MAX_READINGS = 50, 200_000  # for sampling the whole model
MAX_GRADIENT_READINGS = 20_000_000
COMPARED_ENTRIES, MOVING_ENTRIES = 40, 2000  # of the signals, in the second and the third part
# The runs are short, as they start near their target and have one mean distance to find.
COOLING = {"warmup": 200, "draws": 50, "chains": 2}
LOCAL_COOLING = {"warmup": 19, "draws": 31, "chains": 1}  # NumPyro then adapts only the step size
LOCAL_PAIRS, LOCAL_SIGNALS = 30, 6  # that move in a large graph
LOCAL_NON_EDGES = 2  # in each neighbourhood: the pairs that come nearest to being edges
ROUGH_DRAWS = 400  # from which the sampler takes its scales
PRIOR_DRAWS = 20  # among which the warm run starts
RESTARTS = 2  # for each chain
REFERENCE_SHAPE = 4, 4000  # chains and draws of the learner's Gaussian, which cost next to nothing


def check_graph(
    fit: LearnedGraph, samples: Any, *, seed: int, draws: int, chains: int, progress: bool | None
) -> Check:
    """The verdict on a `LearnedGraph`. `samples` stands in for the warm run of the whole model."""
    size, readings = len(fit.nodes), fit.rows_in_memory("cross_check").size
    table = pd.DataFrame({"value": [], "limit": []})
    if size * (size - 1) // 2 > MAX_PAIRS or readings > MAX_GRADIENT_READINGS:
        limits = f"{MAX_PAIRS:,} pairs of nodes and {MAX_GRADIENT_READINGS:,} readings"
        reason = f"The model is too large to evaluate. Check a part, of {limits} at most."
        return Check("inconclusive", reason, table, fit)
    settings = fit.origin.settings
    permitted = permitted_keys(fit.nodes, settings["allowed"], settings["forbidden"])
    sites = LEARNERS[fit.origin.model].site_values(fit, permitted)
    if isinstance(sites, str):
        return Check("inconclusive", sites, table, fit)
    density = Density(fit, sites)
    if not _is_allowed(density, permitted):
        return Check("disagree", "The Laplacian is not one that the model allows.", table, fit)

    errors = density.gradient_errors(seed)
    for site, error in errors.items():
        table.loc[f"gradient of {site}"] = error, STATIONARY
    worst = max(errors, key=errors.__getitem__)
    gradient = f"gradient stands for a relative error of {errors[worst]:.1g} in {worst!r}"
    if errors[worst] > STATIONARY:
        return Check("disagree", f"The fit is not a mode: the model's {gradient}.", table, fit)

    run = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}
    signals = None
    if size > MAX_NODES or readings > MAX_READINGS:
        free, covered = _neighbourhoods(density, seed)
        run |= LOCAL_COOLING
    else:
        free, covered = dict.fromkeys(density.point), "the whole model"
        if moving := sites.signal_site:
            signals = _check_signals(density, moving, run | {"warmup": COOLING["warmup"]})
            if signals.verdict != "agree":
                reason = f"With the graph fixed: {signals.reason}"
                return replace(signals, reason=reason, result=fit)
            free[moving.name] = np.arange(min(MOVING_ENTRIES, len(moving.entries)))
        run |= COOLING | {"chains": min(chains, COOLING["chains"])}

    closer, gain = _cool_and_restart(density, free, _warm_draws(density, free, samples, run), run)
    table.loc["distance of cold draws over warm"] = closer, CLOSER
    table.loc["log density gained by restarts"] = gain, BETTER
    if gain > BETTER:
        reason = f"A restart from NUTS draws found a mode whose log density is {gain:.3g} higher."
        return Check("disagree", reason, table, fit)
    cooling = f"Cooled to {COLD}, NUTS on {covered} lies {1 / closer:.2g} times closer"
    if not closer <= CLOSER:
        return Check("inconclusive", f"{cooling} to the fit, where 10 is expected.", table, fit)
    reason = (
        f"The whole model's {gradient}. {cooling} to the fit, and restarts find no better mode."
    )
    if signals is not None:
        reason += f" With the graph fixed: {signals.reason}"
    return Check("agree", reason, table, fit)


def _is_allowed(density: Density, permitted: np.ndarray) -> bool:
    """Whether the fit is a Laplacian on the permitted pairs, with any sum that the model fixes."""
    fit = density.fit
    source, target, weight = fit.pairs()
    remade = laplacian_of(len(fit.nodes), source, target, weight)
    sums = [x.sum() for site, x in density.point.items() if density.is_simplex(site)]
    return bool(
        np.isin(fit.edge_keys(), permitted).all()
        and (weight > 0).all()
        and abs(remade - fit.laplacian).max() <= ROUNDING * weight.max(initial=0)
        and all(abs(total - 1) < SUM_ROUNDING for total in sums)
    )


def _check_signals(density: Density, site: SignalSite, run: dict[str, Any]) -> Check:
    """Compare NUTS with the learner's Gaussian on some entries of the signals, given all else.

    The entries come from the rows with the most gaps, which are the hardest to get right.
    """
    fit, missing = density.fit, np.isnan(density.fit.readings)
    rows, columns = np.divmod(site.entries, len(fit.nodes))
    chosen = np.sort(np.argsort(-missing.sum(axis=1)[rows], kind="stable")[:COMPARED_ENTRIES])
    rows, columns = rows[chosen], columns[chosen]
    coupling = fit.laplacian.toarray()[columns][:, columns] * (rows[:, None] == rows)
    pull = np.diag(site.pull(missing[rows, columns]))
    covariance = np.linalg.inv(coupling + pull) * np.outer(site.units[columns], site.units[columns])
    mean, rng = fit.signals[rows, columns], np.random.default_rng([run["seed"], 1])
    reference = rng.multivariate_normal(mean, covariance, REFERENCE_SHAPE, method="cholesky")
    found = density.sample({site.name: chosen}, 1.0, {site.name: reference[0]}, **run)
    labels = [f"signals[{r}, {fit.nodes[c]}]" for r, c in zip(rows, columns, strict=True)]
    sd = np.sqrt(covariance.diagonal())
    return Check(*judge(found.draws[site.name], reference, labels, mean=mean, sd=sd))


def _neighbourhoods(density: Density, seed: int) -> tuple[dict[str, Any], str]:
    """The pairs around a few random nodes and some signals on them, and a phrase for all that."""
    fit, sites, rng = density.fit, density.sites, np.random.default_rng(seed)
    weights, ends = density.point[sites.weight_site], np.array(ends_of(sites.keys, len(fit.nodes)))
    slopes = density.value_and_gradient(density.point)[1][sites.weight_site]
    pairs, centres = np.zeros(0, int), []
    for node in rng.permutation(np.unique(ends[:, weights > 0])):
        around = np.flatnonzero((ends == node).any(axis=0))
        edges, others = around[weights[around] > 0], around[weights[around] == 0]
        nearest = others[np.argsort(-slopes[others])[:LOCAL_NON_EDGES]]
        pairs = np.union1d(pairs, np.r_[edges[:LOCAL_PAIRS], nearest])
        centres.append(node)
        if len(pairs) >= LOCAL_PAIRS:
            break
    free = {sites.weight_site: pairs}
    covered = f"{np.count_nonzero(weights[pairs])} of the {np.count_nonzero(weights):,} edges"
    if signals := sites.signal_site:
        # Those on the centres come first, and among them the gaps, which are hardest to get right.
        elsewhere = ~np.isin(signals.entries % len(fit.nodes), centres)
        read = ~np.isnan(fit.readings).ravel()[signals.entries]
        free[signals.name] = np.sort(np.lexsort([read, elsewhere])[:LOCAL_SIGNALS])
        covered += f" and {len(free[signals.name])} signals"
    return free, f"{covered}, around {len(centres)} random nodes and with the rest held fixed,"


def _warm_draws(density: Density, free: Free, samples: Any, run: dict[str, Any]) -> Draws:
    """Draws of the free entries from the model as it is: the user's, or else those of a new run."""
    if samples is not None:
        if density.sites.edges_are_given:
            raise ValueError(
                f"samples cannot check the mode of {density.fit.origin.model.__name__}, which is "
                "conditional on the edges that were kept. Leave it out."
            )
        shapes = {site: x.shape for site, x in density.point.items()}
        return density.entries_of(free, _joined(read_samples(samples, shapes)))
    if free[density.sites.weight_site] is None and not density.sites.edges_are_given:
        prior = simulate(density.call, {}, run["seed"], list(free), n=PRIOR_DRAWS)
        near = density.entries_of(free, prior)
    else:
        near = {k: density.nearby(k, x, ROUGH_DRAWS, run["seed"]) for k, x in free.items()}
    return _joined(density.sample(free, 1.0, near, **run))


def _cool_and_restart(
    density: Density, free: Free, warm: Draws, run: dict[str, Any]
) -> tuple[float, float]:
    """The distance of cold draws from the fit over that of warm ones, and the gain of restarts.

    Each restart climbs from a warm draw. The gain is the best log density less that of the fit.
    """
    point = density.entries_of(free, {k: x[None] for k, x in density.point.items()})
    shrunk = {k: point[k] + COLD**0.5 * (x - point[k]) for k, x in warm.items()}
    cold = _joined(density.sample(free, COLD, shrunk, **run))
    site = density.sites.weight_site
    far, close = (np.linalg.norm(x[site] - point[site], axis=1).mean() for x in (warm, cold))
    # The weights cannot move at all where there is one pair and their sum is fixed.
    closer = close / far if far > ROUNDING * density.units[site] else COLD**0.5
    starts = np.linspace(0, len(warm[site]) - 1, RESTARTS * run["chains"]).astype(int)
    best = max(density.climb(free, {k: x[index] for k, x in warm.items()}) for index in starts)
    return float(closer), float(best - density.value_and_gradient(density.point)[0])


def _joined(chains: Chains) -> dict[str, np.ndarray]:
    """The draws of all the chains along one axis."""
    return {site: np.concatenate(x).astype(float) for site, x in chains.draws.items()}
