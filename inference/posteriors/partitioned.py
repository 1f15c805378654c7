"""Fit on Dask data: each partition is reduced like a batch of `update`, and the results merge."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..model.arguments import take
from ..model.batches import Batches
from ..model.call import Call
from ..model.partitions import Partitions
from ..model.prepare import prepare
from ..model.structure import read
from ..rows.constant import finite
from ..rows.rows import Rows
from ..rows.varying import VaryingReader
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


def closed_form_of_all(parts: Partitions, head: ClosedForm, batches: Batches) -> ClosedForm:
    """The closed form of the leading rows, with the data of all the partitions instead."""
    empty = head.with_data(Rows((), 0.0, 0 * head.data.counts), batches.first)
    data = _reduced(parts, batches, partial(rows_of, empty, batches))
    return empty if data is None else empty.with_data(data, batches.first)


def varying_rows_of_all(parts: Partitions, head: VaryingReader) -> Rows:
    """The rows of the prior and of all the partitions, on the leading rows' coefficients."""
    call, batches = head.analysis.call, Batches(head.analysis.call).reduced
    if call.empirical_rules:
        raise ValueError(PRIOR_OF_FIRST_ROWS)
    observed = [name for name in call.named("observed") if name not in batches.fixed_sites]
    for name in (*observed, *call.named("factor")):
        if name not in head.sites:
            raise ValueError(
                f"{_REFUSAL}site {name!r} is not a Gaussian observation of the Gaussian block, so "
                "its rows do not compress. Load the data with .compute()."
            )
    data = _reduced(parts, batches, partial(_varying_rows, batches, observed, head.numbering()))
    prior = head.rows(name for name in head.sites if name not in observed)
    return prior if data is None else data.merged(prior)


def _reduced(parts: Partitions, batches: Batches, rows: Callable[[Call], Rows]) -> Rows | None:
    """The merged rows of every partition that has any."""
    return parts.reduce(partial(_partition, batches, rows), Rows.merged)


def _partition(
    batches: Batches, rows: Callable[[Call], Rows], _: int, args: tuple, kwargs: dict
) -> Rows | None:
    call = batches.bind(args, kwargs)
    return None if batches.is_empty(call) else rows(call)


def _varying_rows(
    batches: Batches, observed: list[str], numbering: Mapping[bytes, int], call: Call
) -> Rows:
    batches.check(call, predicting=False)
    reader = VaryingReader(read(call))
    rows = reader.renumbered(finite(reader.rows(observed), call), numbering)
    if rows is None:
        raise ValueError(
            f"{_REFUSAL}some rows depend on the sampled sites in a way that none of the first "
            f"{_HEAD_ROWS:,} do, so they do not compress. Load the data with .compute(), or if "
            "there are few such ways, put a row of each among the first."
        )
    return rows.compressed()
