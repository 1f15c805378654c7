"""Fit on Dask data: each partition is reduced like a batch of `update`, and the results merge."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..model.arguments import take
from ..model.batches import Batches
from ..model.call import Call
from ..model.partitions import Partitions
from ..model.prepare import prepare
from ..model.probes import generic_values
from ..model.structure import read
from ..rows.collapsed import Sites, Terms
from ..rows.design import RowBlock
from ..rows.linear import Stack
from ..tracing import forms
from ..tracing.program import evaluate
from .closed_form import ClosedForm
from .stream import PRIOR_OF_FIRST_ROWS, rows_of

_HEAD_ROWS = 10_000  # enough to show a prior that is computed from the data, and quick to load
_REFUSAL = "the model cannot be split by rows: "


def first_rows(model: Callable[..., Any], parts: Partitions) -> Call:
    """The model on the leading rows, from which its prior and its structure are read."""
    count = max(_HEAD_ROWS, 2 * parts.width)
    more = parts.head(2 * count)
    fewer = {place: take(x, np.arange(min(count, len(x)))) for place, x in more.items()}
    head, longer = (prepare(model, *parts.arguments(rows)) for rows in (fewer, more))
    batches = Batches(head)
    try:
        batches.check(longer, predicting=False)
    except ValueError as error:
        raise ValueError(f"{_REFUSAL}{error}") from None
    if site := batches.changed_prior(longer):
        raise ValueError(
            f"{_REFUSAL}the prior of {site!r} is computed from the data. Compute what it needs "
            "beforehand and pass that in."
        )
    return head


def all_rows(parts: Partitions, head: ClosedForm, batches: Batches) -> ClosedForm:
    """The closed form of the leading rows, with the data of all the partitions instead."""
    empty = head.with_data(Stack((), 0.0, 0 * head.data.counts), batches.first)
    data = parts.reduce(partial(_stack, empty, batches), Stack.merged)
    return empty if data is None else empty.with_data(data, batches.first)


def _stack(
    solution: ClosedForm, batches: Batches, _: int, args: tuple, kwargs: dict
) -> Stack | None:
    call = batches.bind(args, kwargs)
    return None if batches.is_empty(call) else rows_of(solution, batches, call)


def all_terms(parts: Partitions, head: Sites) -> Terms:
    """The terms of all the partitions, on the coefficients of the leading rows."""
    call, batches = head.analysis.call, Batches(head.analysis.call).reduced
    if call.empirical_rules:
        raise ValueError(PRIOR_OF_FIRST_ROWS)
    observed = [name for name in call.named("observed") if name not in batches.fixed_sites]
    for name in (*observed, *call.named("factor")):
        if name not in head.terms:
            raise ValueError(
                f"{_REFUSAL}site {name!r} is not a Gaussian observation of the Gaussian block, so "
                "its rows do not compress. Load the data with .compute()."
            )
    known = _fingerprints(head, np.arange(head.monomials.count))
    data = parts.reduce(partial(_terms, batches, observed, known), _merged)
    return data.merged(*(terms for name, terms in head.terms.items() if name not in observed))


def _merged(first: Terms, second: Terms) -> Terms:
    both = first.merged(second)
    return both._replace(piece=both.piece.shortened(0.05))


def _fingerprints(sites: Sites, numbers: np.ndarray) -> np.ndarray:
    """Coefficients at an irregular point, by which they are recognised in another trace."""
    return evaluate(sites.coefficients(numbers), generic_values(sites.analysis.call))


def _terms(
    batches: Batches, observed: list[str], known: np.ndarray, _: int, args: tuple, kwargs: dict
) -> Terms | None:
    call = batches.bind(args, kwargs)
    if batches.is_empty(call):
        return None
    batches.check(call, predicting=False)
    sites = Sites(read(call))
    first, *rest = (sites.terms[name] for name in observed)
    (matrix, keys, group), log_norm, linear, logs = first.merged(*rest)
    if not np.isfinite(matrix.data.sum() + log_norm):
        call.explain_nonfinite()

    coefficient, coordinate = sites.monomials.split(keys)
    own = np.unique(np.concatenate([coefficient, group, linear[0], logs[0]]))
    values, order = _fingerprints(sites, own), np.argsort(known)
    nearest = order[
        np.searchsorted(known[order], values - 1e-12 * abs(values)).clip(max=len(known) - 1)
    ]
    same = own.clip(max=len(known) - 1)
    theirs = np.where(np.isclose(known[same], values, 1e-12, 0), same, nearest)
    if not np.allclose(known[theirs], values, 1e-12, 0):
        raise ValueError(
            f"{_REFUSAL}its rows depend on the sampled sites each in its own way, so they do not "
            "compress. Load the data with .compute()."
        )

    def renamed(numbers: np.ndarray) -> np.ndarray:
        return theirs[np.searchsorted(own, numbers)]

    entries, keys = matrix.tocoo(), renamed(coefficient) * (sites.size + 1) + coordinate
    matrix, keys = forms.gathered(matrix.shape[0], entries.row, keys[entries.col], entries.data)
    piece = RowBlock(matrix, keys[:, 0], renamed(group)).shortened(0.05)
    return Terms(piece, log_norm, (renamed(linear[0]), linear[1]), (renamed(logs[0]), logs[1]))
