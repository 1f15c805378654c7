"""The closed-form backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import NotConjugateError
from ..reading.batches import Batches
from ..reading.call import prepare
from ..reading.linear import LinearSites, Stack, finite
from ..reading.structure import Reading, read
from ..results.conjugate import Conjugate, NoisePrior
from ..results.posterior import Posterior
from . import partitions

COORDINATE_LIMIT = 5_000_000


def exact(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Posterior:
    """The posterior of `model(*args, **kwargs)` in closed form.

    Raises:
        NotConjugateError: if there is none; it names the site and the operation.
        ImproperPosteriorError: if neither the prior nor the data determine some direction.
    """
    if parts := partitions.of(model, args, kwargs):
        return parts.exact(closed_form(read(parts.head), check=False))
    return closed_form(read(prepare(model, args, kwargs)))


def closed_form(reading: Reading, *, check: bool = True) -> Posterior:
    """Without `check`, more rows are to come, so nothing is factored yet."""
    call, structure = reading.call, reading.structure
    if structure.sampled_sites:
        reasons = [structure.reasons[site] for site in structure.sampled_sites]
        said = [
            f"{s!r} has no closed form: {r}."
            for s, r in zip(structure.sampled_sites, reasons, strict=True)
        ]
        raise NotConjugateError("\n".join([*said[:5], "Use fit(), which samples such sites."]))
    if not structure.exact_sites:
        raise ValueError("the model has no latent site, so there is nothing to infer.")
    shapes = {name: reading.shapes[name] for name in reading.block}
    require_size(reading)

    batches, data_sites = Batches(call), (*call.named("observed"), *call.named("factor"))
    if len(call.named("observed")) > 1 and not batches.fixed_sites >= set(call.named("observed")):
        # An observation that no argument touches, such as a soft constraint, is part of the prior.
        data_sites = tuple(name for name in data_sites if name not in batches.fixed_sites)
    prior_sites = [name for name in call.sites if name not in data_sites]
    prior, data = (
        finite(LinearSites(reading, names)(), call) for names in (prior_sites, data_sites)
    )

    noise = None
    if reading.noise:
        name, sign, variables = reading.noise
        values = reading.program.only(variables)(*[np.zeros(())] * len(reading.shapes))
        noise = NoisePrior(name, reading.shapes[name], sign, *(v.ravel() for v in values))
    solution = Conjugate(call, shapes, zero_sum_groups(reading), noise, prior, data, data_sites)
    return (
        finished(solution, batches, structure)
        if check and not batches.is_empty(call)
        else Posterior(solution, batches, "exact", structure)
    )


def finished(
    solution: Conjugate, batches: Batches, structure: Any, *, has_rows: bool = True
) -> Posterior:
    """Factor now, so that an improper posterior or an overwhelming prior is reported now."""
    method = f"exact ({'normal-inverse-gamma, ' * bool(solution.noise)}{solution.gaussian.name})"
    if solution.data.counts.max() > 2 or not solution.noise:  # else it is the start of a stream
        _warn_if_overwhelmed(solution)
    return Posterior(solution, batches, method, structure, has_rows)


def require_size(reading: Reading) -> None:
    size = sum(prod(reading.shapes[name]) for name in reading.block)
    if size > COORDINATE_LIMIT:
        raise ValueError(
            f"the Gaussian sites have {size:,} entries, past the limit of {COORDINATE_LIMIT:,}."
        )


def zero_sum_groups(reading: Reading) -> np.ndarray | None:
    """For each coordinate, the group in which it must sum to zero, or -1."""
    if not reading.zero_sum:
        return None
    parts, used = [], 0
    for name in reading.block:
        own = reading.zero_sum.get(name)
        parts.append(np.full(prod(reading.shapes[name]), -1) if own is None else own + used)
        used = max(used, parts[-1].max(initial=-1) + 1)
    return np.concatenate(parts)


def _warn_if_overwhelmed(solution: Conjugate) -> None:
    """Warn where the data clearly pull a coordinate, and by a hundred prior sds or more."""
    solved = solution.solved

    def column_norms(stack: Stack) -> np.ndarray:
        squares = (
            (m * m).sum(0) if sparse.issparse(m) else np.einsum("ij,ij->j", m, m)
            for m in stack.matrices
        )
        return np.sqrt(sum(squares, np.zeros(len(solved.point))))[:-1]

    # At the mean, the prior holds each coordinate back exactly as hard as the data pull it.
    force = sum(
        (m.T @ (m @ solved.point) for m in solution.prior.matrices), np.zeros(len(solved.point))
    )
    force = np.abs(force[:-1]) / np.sqrt(solved.scale2[solution.group])
    data, prior = column_norms(solution.data), column_norms(solution.prior)
    with np.errstate(all="ignore"):
        pull, distance = force / data, force * prior / data**2
    clear = (data > 0) & (pull > 2 + np.sqrt(2 * np.log(solution.size + 1))) & (distance > 100)
    if clear.any() and solution.zero_sum is None:
        worst = int(np.argmax(np.where(clear, distance, 0)))
        warnings.warn(
            f"the prior overwhelms the data on {solution.name_of(worst)}: the data alone would move it "
            f"by about {distance[worst]:.2g} prior sds. The answer is exact for this prior; if that "
            "is not meant, widen it or change the data's units.",
            stacklevel=5,
        )
