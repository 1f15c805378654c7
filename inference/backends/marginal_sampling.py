"""Sample the sites outside the Gaussian block, with the block integrated out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from ..diagnostics.psis import pareto_k
from ..reading.call import float64
from ..reading.structure import Reading
from ..results.sampled import Sampled
from ..results.solution import Chains
from . import importance
from .marginalize import marginal_model
from .nuts import Sampler, warn_if_unmixed
from .target import Target

IMPORTANCE_LIMIT = 16  # sampled parameters; with more, NUTS is the better sampler
_FEWEST_PROPOSALS = 2000  # to judge a proposal by


def sample_marginal(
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
