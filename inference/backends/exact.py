"""The closed-form backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from ..reading.batches import Batches
from ..reading.linear import Stack
from ..reading.partitions import Partitions
from ..reading.prepare import prepare
from ..reading.structure import Reading, coordinate_name, read
from ..results.conjugate import Conjugate
from ..results.posterior import Posterior
from ..results.stream import start
from .partitioned import all_rows, first_rows


def exact(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Posterior:
    """The posterior of `model(*args, **kwargs)` in closed form.

    Raises:
        NotConjugateError: if there is none; it names the site and the operation.
        ImproperPosteriorError: if neither the prior nor the data determine some direction.
    """
    parts = Partitions.among(args, kwargs)
    return closed_form(
        read(first_rows(model, parts) if parts else prepare(model, args, kwargs)), parts
    )


def closed_form(reading: Reading, parts: Partitions | None) -> Posterior:
    """With `parts`, the reading is of their leading rows."""
    call, structure, batches = reading.call, reading.structure, Batches(reading.call)
    solution = start(reading, batches)
    if parts:
        batches = batches.reduced
        solution = all_rows(parts, solution, batches)
    elif batches.is_empty(call):  # the start of a stream, which may be improper as yet
        return Posterior(solution, batches, "exact", structure)
    method = f"exact ({'normal-inverse-gamma, ' * bool(solution.noise)}{solution.gaussian.name})"
    if not solution.noise or solution.data.counts.max() > 2:  # likewise
        _warn_if_overwhelmed(solution)
    return Posterior(solution, batches, method, structure, not parts)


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
            "the prior overwhelms the data on "
            f"{coordinate_name(solution.call, solution.shapes, worst)}: the data alone would move "
            f"it by about {distance[worst]:.2g} prior sds. The answer is exact for this prior; if "
            "that is not meant, widen it or change the data's units.",
            stacklevel=4,
        )
