"""The backend that picks the best method that is right for a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..errors import ImproperPosteriorError, MisreadError, NotConjugateError, warn
from ..model.batches import Batches
from ..model.call import Call
from ..model.discrete import discrete_sites
from ..model.partitions import Partitions
from ..model.prepare import prepare
from ..model.replay import size_of
from ..model.self_check import SelfCheck
from ..model.structure import Analysis, read
from ..posteriors.partitioned import first_rows, varying_rows_of_all
from ..posteriors.sampled import Sampled
from ..rows.collapsed import Collapsed
from ..rows.joint import Joint
from ..rows.varying import VaryingReader
from ..samplers.approximate.density import Unsuited
from ..samplers.approximate.probes import approximate_probes
from ..samplers.approximate.rivals import SeveralModes
from ..samplers.approximate.run import sample_approximately
from ..samplers.approximate.scope import predicted
from ..samplers.importance import IMPORTANCE_LIMIT
from ..samplers.marginal_sampling import UNWEIGHED, flag, sample_marginal
from ..samplers.nuts import require_run
from ..samplers.probes import marginal_probes
from ..samplers.target import Target
from ..samplers.untouched import sample_untouched
from ..tracing.monomials import RecursionTooWide
from .discrete import around_discrete_sites
from .exact import closed_form
from .graph_posterior import fit_graph
from .nuts import posterior_of
from .posterior import Posterior

_UNBOUNDED = 1e100  # draws get this far only where nothing holds them back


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

    A Gaussian block is integrated out, or proposed by a Gaussian approximation where other
    likelihoods read it. Few parameters go to importance sampling, and NUTS takes what those do not
    suit. `.method` says what was chosen, and why.
    """
    run: dict[str, Any] = {"seed": seed, "draws": draws, "chains": chains, "progress": progress}
    parts = Partitions.among(args, kwargs)
    if parts:
        return _by_the_best_method(first_rows(model, parts), run, parts)
    if graph := fit_graph(model, args, kwargs, **run):
        return graph
    backend = partial(_by_the_best_method, run=run, parts=None)
    return around_discrete_sites(backend, prepare(model, args, kwargs), run)


def _by_the_best_method(call: Call, run: dict[str, Any], parts: Partitions | None) -> Posterior:
    analysis = read(call)
    check = cache(partial(SelfCheck, call))  # each method would have the same
    declined: Exception | None = None
    try:
        if not parts and (approximate := predicted(analysis)):
            try:
                return _by_approximation(approximate, check(), run)
            except (Unsuited, RecursionTooWide) as error:
                declined = error.with_traceback(None)
        found = _with_the_block_solved(analysis, parts, check, run)
    except MisreadError as error:
        found = str(error)
        if not parts:
            warn(f"{found}. The untouched model is sampled instead.")
    weighed = isinstance(found, Posterior) and found.log_evidence is not None
    if isinstance(declined, SeveralModes) and not weighed:
        flag(UNWEIGHED)
    if isinstance(found, Posterior):
        return replace(found, method=f"{found.method}, since {declined}") if declined else found
    if parts:
        raise ValueError(f"{found}, and plain NUTS needs the rows in memory. Use .compute().")
    sampled = posterior_of(call, *sample_untouched(call, **run)[:2])
    structure = analysis.structure.sampling(analysis.structure.exact_sites, found)
    why = f"{found}, and {declined}" if declined else found
    return replace(sampled, method=f"{sampled.method} ({why})", structure=structure)


def _by_approximation(analysis: Analysis, check: SelfCheck, run: dict[str, Any]) -> Posterior:
    call = analysis.call
    require_run(run["draws"], run["chains"], size_of(call, call.named("latent")))
    found, approximation = sample_approximately(Joint(VaryingReader(analysis)), **run)
    check.require_read_right(approximate_probes(approximation, run["seed"]))
    solution = Sampled(call, found.chains, found.log_evidence, found.log_evidence_error)
    return Posterior(solution, Batches(call), found.method, analysis.structure)


def _with_the_block_solved(
    analysis: Analysis,
    parts: Partitions | None,
    check: Callable[[], SelfCheck],
    run: dict[str, Any],
) -> Posterior | str:
    """The posterior, or the reason why it takes plain NUTS."""
    call, structure = analysis.call, analysis.structure
    if not structure.sampled_sites:
        try:
            return closed_form(analysis, parts)
        except MisreadError:
            raise
        except NotConjugateError:  # Gaussian sites shared between several unknown noise variances
            scales = [name for name in structure.exact_sites if name not in analysis.block]
            structure = structure.sampling(scales, "its entries share coefficients")
            analysis = replace(analysis, structure=structure)
    require_run(run["draws"], run["chains"], size_of(call, call.named("latent")))
    if not analysis.block and (parts or analysis.sampled_size > IMPORTANCE_LIMIT):
        return "the model has no Gaussian block"
    if discrete_sites(call):
        return "the model has a discrete latent site"
    try:
        sites = VaryingReader(analysis)
    except RecursionTooWide as error:
        whole = _with_the_block_solved(analysis.without_block(str(error)), parts, check, run)
        return whole if isinstance(whole, Posterior) else str(error)
    checking = check()
    target = Target(Collapsed(sites, varying_rows_of_all(parts, sites) if parts else None))
    found = sample_marginal(target, not parts, **run)
    if isinstance(found, str):
        return found
    solution = Sampled(call, found.chains, found.log_evidence, found.log_evidence_error)
    for name in set(structure.flat_sites) - set(analysis.block):
        if not np.abs(solution.chains.draws[name]).max() < _UNBOUNDED:
            raise ImproperPosteriorError(
                f"the posterior is improper: {name!r} has a flat prior, and the data let it grow "
                "without bound. Give it a proper prior."
            )
    checked = Collapsed(sites) if parts else target.collapsed
    probes = marginal_probes(checked, target, solution.chains.draws, run["seed"])
    checking.require_read_right(probes)
    solved = f", with the Gaussian block integrated out ({target.collapsed.plan.name})"
    method = found.method + solved * bool(analysis.block)
    return Posterior(solution, Batches(call), method, structure, not parts)
