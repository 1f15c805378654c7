"""The backend that picks the best method that is right for a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..diagnostics.psis import pareto_k
from ..errors import ImproperPosteriorError, NotConjugateError
from ..reading.batches import Batches
from ..reading.call import float64, prepare
from ..reading.collapsed import Collapsed, Sites
from ..reading.partitions import Partitions
from ..reading.structure import Reading, read
from ..results.posterior import Posterior
from ..results.replay import size_of
from ..results.sampled import Sampled
from ..results.solution import Chains
from . import importance
from .exact import closed_form
from .graph_posterior import fit_graph
from .marginalize import marginal_model
from .nuts import Sampler, nuts, require_run, warn_if_unmixed
from .partitioned import all_terms, first_rows
from .target import Target

IMPORTANCE_LIMIT = 16  # sampled parameters; with more, NUTS is the better sampler
_FEWEST_PROPOSALS = 2000  # to judge a proposal by


def fit(
    model: Callable[..., Any],
    /,
    *args: Any,
    seed: int = 0,
    draws: int = 1000,
    chains: int = 4,
    progress: bool | None = None,
    **kwargs: Any,
) -> Posterior:
    """The posterior of `model(*args, **kwargs)`: exact where possible, and sampled for the rest.

    The Gaussian block is integrated out. The remaining sites are sampled by adaptive importance
    sampling if they are few and it passes its checks, and otherwise by NUTS. `.method` says which.
    """
    run: dict[str, Any] = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}
    parts = Partitions.among(args, kwargs)
    if not parts and (graph := fit_graph(model, args, kwargs, **run)):
        return graph
    reading = read(first_rows(model, parts) if parts else prepare(model, args, kwargs))
    if not reading.structure.sampled_sites:
        try:
            return closed_form(reading, parts)
        except NotConjugateError:  # coefficients shared between several unknown noise variances
            structure = reading.structure
            sampled = tuple(name for name in structure.exact_sites if name not in reading.block)
            reasons = {
                **structure.reasons,
                **dict.fromkeys(sampled, "its entries share coefficients"),
            }
            reading = replace(
                reading,
                structure=replace(
                    structure, exact_sites=reading.block, sampled_sites=sampled, reasons=reasons
                ),
            )
    call = reading.call
    require_run(draws, chains, size_of(call, call.named("latent")))
    if not parts and (not reading.block or any(call.sites[n].discrete for n in reading.shapes)):
        return replace(nuts(model, *args, **kwargs, **run), structure=reading.structure)
    sites = Sites(reading)
    target = Target(Collapsed(sites, all_terms(parts, sites) if parts else None))
    found = _sample(target, reading, **run)
    if found is None:
        if parts:
            raise ValueError(
                "importance sampling failed its checks, and this block is too large for NUTS on "
                "the marginal."
            )
        return replace(nuts(model, *args, **kwargs, **run), structure=reading.structure)
    solution, method = found
    for name in set(reading.structure.flat_sites) - set(reading.block):
        if not np.abs(solution.chains.draws[name]).max() < 1e100:
            raise ImproperPosteriorError(
                f"the posterior is improper: {name!r} has a flat prior, and the data let it grow "
                "without bound. Give it a proper prior."
            )
    method = f"{method}, with the Gaussian block integrated out ({target.collapsed.engine.name})"
    return Posterior(solution, Batches(call), method, reading.structure, not parts)


def _sample(
    target: Target, reading: Reading, seed: int, draws: int, chains: int, progress: bool | None
) -> tuple[Sampled, str] | None:
    rng, near = np.random.default_rng(seed), None
    why = f"{target.k} sampled parameters are too many for importance sampling"
    if target.k <= IMPORTANCE_LIMIT:
        why = "importance sampling found no mode"
        if adapted := importance.adapt(target.density, target.k, rng):
            proposal, modes = adapted
            target.settle(modes[0].point)
            length = max(draws, -(-_FEWEST_PROPOSALS // chains))
            ratios, values = _propose(target, proposal, length * chains, rng, progress)
            held = importance.metropolis(ratios, chains, rng)[:, :draws]
            share, k_hat = importance.efficiency(ratios), pareto_k(ratios)
            # Where no draw holds a 200th of the weight, k̂ describes a tail that does not matter.
            bounded = ratios.max() - importance.evidence(ratios)[0] < np.log(len(ratios) / 200)
            if share > 0.25 and (k_hat < 0.7 or bounded):
                found = Chains(
                    {name: values.pop(name)[held] for name in reading.shapes},
                    pareto_k=k_hat if k_hat < 0.7 else None,
                )
                method = "importance sampling" + f" over {len(modes)} modes" * (len(modes) > 1)
                return Sampled(reading.call, found, *importance.evidence(ratios)), method
            why = f"importance sampling had k̂ = {k_hat:.2f} and efficiency {share:.0%}"
            near = (
                {name: values[name][held.ravel()] for name in target.collapsed.sampled}
                if share > 0.03
                else None
            )
    if not target.collapsed.engine.differentiable:
        return None
    with float64(reading.call):
        sampler = Sampler(
            partial(marginal_model, target.collapsed), near=near, warmup=500 if near else 1000
        )
    found = sampler.run(seed, draws, chains, accept=0.9, progress=progress)
    warn_if_unmixed(found)
    flat = {name: x.reshape(-1, *x.shape[2:]) for name, x in found.draws.items()}
    block = {
        name: x.reshape(chains, draws, *x.shape[1:])
        for name, x in target.block_given(flat, rng).items()
    }
    return Sampled(reading.call, replace(found, draws={**found.draws, **block})), f"NUTS ({why})"


def _propose(
    target: Target,
    proposal: importance.Proposal,
    n: int,
    rng: np.random.Generator,
    progress: bool | None,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The log importance ratios of `n` proposals, and every latent site at each."""
    points, call = proposal.sample(rng, n), target.collapsed.reading.call
    ratios, done = -proposal.log_density(points), 0
    values = {name: np.empty((n, *call.sites[name].shape)) for name in call.named("latent")}
    with tqdm(total=n, desc="fit", delay=0 if progress else 5, disable=progress is False) as bar:
        for logs, found in target.batches(points, rng):
            part = slice(done, done := done + len(logs))
            ratios[part] += logs
            for name, x in found.items():
                values[name][part] = x
            bar.update(len(logs))
    return ratios, values
