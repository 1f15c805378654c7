"""The backend that picks the best method that is right for a model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ImproperPosteriorError, NotConjugateError
from ..reading.batches import Batches
from ..reading.collapsed import Collapsed, Sites
from ..reading.partitions import Partitions
from ..reading.prepare import prepare
from ..reading.structure import read
from ..results.posterior import Posterior
from ..results.replay import size_of
from .exact import closed_form
from .graph_posterior import fit_graph
from .marginal_sampling import sample_marginal
from .nuts import nuts, require_run
from .partitioned import all_terms, first_rows
from .target import Target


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
    found = sample_marginal(target, reading, **run)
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
