"""The closed-form backend."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import MisreadError, warn
from ..model.batches import Batches
from ..model.partitions import Partitions
from ..model.prepare import prepare
from ..model.structure import Analysis, coordinate_name, read
from ..posteriors.closed_form import ClosedForm
from ..posteriors.conjugate_probes import check_closed_form
from ..posteriors.partitioned import closed_form_of_all, first_rows
from ..posteriors.solve import closed_form_of
from .posterior import Posterior

_ROWS_FOR_NOISE = 3  # the fewest rows that show how large the noise is
_FAR_PULL = 100  # prior sds: no prior that was meant is so far off, but one in other units is


def exact(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Posterior:
    """The posterior of `model(*args, **kwargs)` in closed form.

    Raises:
        NotConjugateError: if there is none; it names the site and the operation. Also if what
            was read from the model is not NumPyro's own density of it.
        ImproperPosteriorError: if neither the prior nor the data determine some direction.
    """
    parts = Partitions.among(args, kwargs)
    analysis = read(first_rows(model, parts) if parts else prepare(model, args, kwargs))
    try:
        return closed_form(analysis, parts)
    except MisreadError as error:
        raise MisreadError(f"{error}. Use fit(), which then samples the untouched model.") from None


def closed_form(analysis: Analysis, parts: Partitions | None) -> Posterior:
    """With `parts`, `analysis` covers only their leading rows, and the others are read here."""
    call, structure, batches = analysis.call, analysis.structure, Batches(analysis.call)
    first = solution = closed_form_of(analysis, batches)
    if parts:
        solution = closed_form_of_all(parts, first, batches.reduced)
    # The start of a stream may be improper as yet, with no rows or too few for its noise.
    method, has_data = "exact", bool(parts) or not batches.is_empty(call)
    if has_data:
        method += f" ({'normal-inverse-gamma, ' * bool(solution.noise)}{solution.gaussian.name})"
    check_closed_form(first, solution)
    if has_data and (not solution.noise or solution.data.counts.max() >= _ROWS_FOR_NOISE):
        _warn_if_overwhelmed(solution)
    posterior = Posterior(solution, batches, method, structure)
    return posterior.without_rows(solution.data, method) if parts else posterior


def _warn_if_overwhelmed(solution: ClosedForm) -> None:
    """Warn where the data clearly pull a coordinate, and by a hundred prior sds or more."""
    solved, prior_rows = solution.solved, solution.priors[0]
    # At the mean, the prior holds each coordinate back exactly as hard as the data pull it.
    force = sum(
        (m.T @ (m @ solved.point) for m in prior_rows.matrices), np.zeros(len(solved.point))
    )
    force = np.abs(force[:-1]) / np.sqrt(solved.scale2[solution.group])
    data, prior = (rows.column_norms(solution.size) for rows in (solution.data, prior_rows))
    with np.errstate(all="ignore"):
        pull, distance = force / data, force * prior / data**2
    # The largest of n standard normal pulls is about √(2 log n).
    clear = (
        (data > 0) & (pull > 2 + np.sqrt(2 * np.log(solution.size + 1))) & (distance > _FAR_PULL)
    )
    if clear.any() and solution.zero_sum is None:
        worst = int(np.argmax(np.where(clear, distance, 0)))
        warn(
            "the prior overwhelms the data on "
            f"{coordinate_name(solution.call, solution.shapes, worst)}: the data alone would move "
            f"it by about {distance[worst]:.2g} prior sds. The answer is exact for this prior; if "
            "that is not meant, widen it or change the data's units."
        )
