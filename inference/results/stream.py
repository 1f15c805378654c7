"""The rows of the first batch with the prior, and those of each later batch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..errors import NotConjugateError
from ..reading.arguments import Key
from ..reading.batches import Batches
from ..reading.call import Call
from ..reading.linear import LinearSites, Stack, finite
from ..reading.structure import Reading, read, zero_sum_groups
from .conjugate import Conjugate, NoisePrior
from .recurring import recurring


def start(reading: Reading, batches: Batches) -> Conjugate:
    """The prior and the first batch."""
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

    data_sites = (*call.named("observed"), *call.named("factor"))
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
    return Conjugate(call, shapes, zero_sum_groups(reading), noise, prior, data, data_sites)


def rows_of(solution: Conjugate, batches: Batches, call: Call) -> Stack:
    """What `call` adds to the data of `solution`."""

    def afresh() -> Stack:
        batches.check(call, predicting=False)
        return checked_rows(solution, call)

    def traced(keys: tuple[Key, ...]) -> Callable[..., Stack | None]:
        sites = LinearSites(read(call, keys), solution.data_sites)
        rows = sites.tabulated(*(np.asarray(call.arguments[key].value) for key in keys)) or sites
        # If they are not finite, an observation is missing or an error is due.
        return lambda *data: stack if (stack := rows(*data)).is_finite() else None

    return recurring(batches, call, afresh, traced, _digest)


def _digest(stack: Stack) -> np.ndarray:
    point = np.cos(np.arange(len(stack.pieces[0].keys)))
    return np.append(stack.squares(point), stack.log_norm)


def checked_rows(solution: Conjugate, call: Call) -> Stack:
    reading = read(call)
    if reading.structure.sampled_sites or reading.block != tuple(solution.shapes):
        raise NotConjugateError(
            f"on these arguments the model has another form:\n{reading.structure}"
        )
    return finite(LinearSites(reading, solution.data_sites)(), call)
