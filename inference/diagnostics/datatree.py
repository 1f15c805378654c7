"""A posterior as a labelled DataTree in ArviZ's schema.

The tree is built with xarray directly: ArviZ's `from_dict` drops a site named like a dimension.
"""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from ..errors import warn
from ..model import replay
from ..model.call import Call
from ..model.labels import axis_labels
from ..model.left_out import given_the_rest
from ..posteriors.fitted import Fitted
from ..samplers.nuts import require_run
from . import priors
from .summary import chosen_sites

LARGE_GROUP = 25_000_000  # values, above which a group is made only on request: 200 MB
PRIOR_DRAWS = 500
SAMPLE_DIMS = ["chain", "draw"]


def to_arviz(
    post: Fitted,
    *,
    sites: str | Sequence[str] | None = None,
    draws: int = 1000,
    chains: int = 4,
    seed: int = 0,
    prior: bool = True,
    predictive: bool | None = None,
    log_likelihood: bool | None = None,
    log_prior: bool = True,
) -> xr.DataTree:
    """The groups of a posterior. `draws` and `chains` apply to closed forms only.

    `predictive` and `log_likelihood` are included by default unless they would exceed 200 MB.
    `log_prior` covers every latent site, whatever `sites` is. An unnormalised prior has no draws.
    """
    solution, rows, sites = post.solution, post.has_rows, chosen_sites(post, sites)
    call = post.call if rows else post.layout
    if solution.chains is None:
        require_run(draws, chains, replay.size_of(call, solution.latent))
    by_chain = solution.draws(chains, draws, seed)
    shape = by_chain[solution.latent[0]].shape[:2]
    latent = {site: np.concatenate(x) for site, x in by_chain.items()}
    count = shape[0] * shape[1]
    observed = [k for k in call.named("observed") if replay.present(call, k).any()] if rows else []
    if not rows and (predictive or log_likelihood):
        raise ValueError("this posterior no longer holds its rows, which the pointwise groups need")
    fits = count * replay.size_of(call, observed) <= LARGE_GROUP
    if not fits and None in (predictive, log_likelihood):
        warn(
            "the predictive and log-likelihood groups would exceed 200 MB each, and are left out. "
            "Pass predictive= and log_likelihood= to choose; .loo() does not need them."
        )
    predictive = bool(observed) and (fits if predictive is None else predictive)
    log_likelihood = bool(observed) and (fits if log_likelihood is None else log_likelihood)
    if predictive or log_likelihood:
        replay.require_room(
            count, replay.size_of(call, observed), "Leave the pointwise groups out."
        )

    values = latent | replay.replay(call, latent, [site for site in sites if site not in latent])
    groups = {"posterior": _group(call, {site: values[site] for site in sites}, shape)}
    if solution.chains is not None and solution.chains.stats:
        stats = {name: (SAMPLE_DIMS, x.copy()) for name, x in solution.chains.stats.items()}
        groups["sample_stats"] = xr.Dataset(stats, _sample_coords(shape))
    if observed:
        groups["observed_data"] = _group(
            call, {k: np.array(call.observed[k]) for k in observed}, ()
        )
    if predictive:
        groups["posterior_predictive"] = _group(
            call, replay.simulate(call, latent, seed, observed), shape
        )
    log_prior = log_prior and (rows or not call.empirical_rules)  # such a prior needs all the rows
    densities = _log_densities(call, latent, observed if log_likelihood else [], log_prior)
    groups |= {name: _group(call, x, shape, counts=False) for name, x in densities.items()}
    normalised = not priors.unnormalised_sites(post)
    if prior and normalised:
        wanted = [*sites, *observed] if predictive else sites
        drawn = replay.simulate(call, {}, seed + 1, wanted, PRIOR_DRAWS)
        groups["prior"] = _group(call, {k: drawn[k] for k in sites}, (1, PRIOR_DRAWS))
        if predictive:
            groups["prior_predictive"] = _group(
                call, {k: drawn[k] for k in observed}, (1, PRIOR_DRAWS)
            )
    groups["posterior"].attrs = {
        "inference_library": "numpyro-exact",
        "inference_library_version": version("numpyro-exact"),
        "method": post.method,
    }
    if solution.log_evidence is not None and normalised:
        groups["posterior"].attrs["log_evidence"] = float(solution.log_evidence)
    if solution.chains is not None and solution.chains.pareto_k is not None:
        groups["posterior"].attrs["pareto_k"] = float(solution.chains.pareto_k)
    return xr.DataTree.from_dict(groups)


def tree_name(name: str) -> str:
    """A site's name in a tree, which reserves the slash and the names of the sample dimensions."""
    return f"{name}_" if name in SAMPLE_DIMS else name.replace("/", "∕")


def _log_densities(
    call: Call, latent: replay.Draws, observed: Sequence[str], with_prior: bool
) -> dict[str, dict[str, np.ndarray]]:
    """The arrays of the groups `log_likelihood` and `log_prior`, from one compiled program."""

    def densities(trace: replay.Trace, _: Any) -> dict[str, Any]:
        found = {
            "log_likelihood": {site: given_the_rest(call, trace, site)[0] for site in observed},
            "log_prior": priors.log_prior(trace, latent) if with_prior else {},
        }
        return {group: terms for group, terms in found.items() if terms}

    return replay.Replayer(call, latent, densities).gather(0) if observed or with_prior else {}


def _sample_coords(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {dim: np.arange(size) for dim, size in zip(SAMPLE_DIMS, shape, strict=False)}


def _group(
    call: Call, values: Mapping[str, np.ndarray], shape: tuple[int, ...], counts: bool = True
) -> xr.Dataset:
    """Label arrays whose first axis, if `shape` is not empty, holds that many draws."""
    taken = {*map(tree_name, call.sites), *SAMPLE_DIMS}
    variables, coords = {}, _sample_coords(shape)
    for site, x in values.items():
        x = x.reshape(*shape, *x.shape[bool(shape) :])
        axes = list(zip(call.dims[site], axis_labels(call, site), strict=True))
        kept = replay.present(call, site) if call.sites[site].kind == "observed" else np.True_
        if not kept.all():  # ArviZ takes no missing observation, so the others are strung out
            x = x[(slice(None),) * len(shape) + (kept,)]
            labels = axes[0][1][kept] if kept.ndim == 1 else np.flatnonzero(kept)
            axes[: kept.ndim] = [(f"{site}_present", labels)]
        if counts and call.sites[site].discrete:
            x = x.astype(int)
        dims = SAMPLE_DIMS[: len(shape)]
        for dim, labels in axes[: x.ndim - len(shape)]:
            dim = dim.replace("/", "∕")
            while dim in taken or dim in dims or len(coords.get(dim, labels)) != len(labels):
                dim += "_dim"
            dims.append(dim)
            coords[dim] = labels
        variables[tree_name(site)] = dims, x
    return xr.Dataset(variables, coords)
