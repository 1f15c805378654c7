"""The rows of a new batch. A kind of batch that recurs is traced once and then only evaluated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import NotConjugateError
from ..reading.arguments import Key
from ..reading.batches import Batches
from ..reading.call import Call
from ..reading.captured import captured
from ..reading.linear import LinearSites, Stack, finite
from ..reading.structure import read
from .conjugate import Conjugate

_KINDS_KEPT = 16


class _Plan(NamedTuple):
    rows: LinearSites
    state: Callable[[], list[Any]]  # of what the model closes over
    traced_in: list[Any]


def rows_of(solution: Conjugate, batches: Batches, call: Call) -> Stack:
    """What `call` adds to the data of `solution`."""
    keys, data, kind = _split(call, batches)
    plan = batches.plans.get(kind)
    if type(plan) is _Plan and plan.state() == plan.traced_in:
        stack = plan.rows(*data)
        if stack.is_finite():  # otherwise an observation is missing, or an error is due
            return stack

    batches.check(call, predicting=False)
    stack = checked_rows(solution, call)
    if kind is not None:
        if len(batches.plans) >= _KINDS_KEPT:
            batches.plans.clear()
        stale = type(plan) is _Plan and plan.state() != plan.traced_in
        if plan is None or stale:
            batches.plans[kind] = "seen"
        elif plan == "seen" and all(np.isfinite(x).all() for x in data):
            batches.plans[kind] = _plan(solution, call, keys, data, stack) or "untraceable"
    return stack


def checked_rows(solution: Conjugate, call: Call) -> Stack:
    reading = read(call)
    if reading.structure.sampled_sites or reading.block != tuple(solution.shapes):
        raise NotConjugateError(
            f"on these arguments the model has another form:\n{reading.structure}"
        )
    return finite(LinearSites(reading, solution.data_sites)(), call)


def _split(call: Call, batches: Batches) -> tuple[list[Key], list[np.ndarray], tuple | None]:
    """The numeric arguments of this batch, and all else that a trace could depend on."""
    keys, data, kind, first = [], [], list[Any](), batches.first.arguments
    for key, argument in call.arguments.items():
        value = argument.value
        if argument is first.get(key):
            continue
        if isinstance(value, np.ndarray | float):
            keys.append(key)
            data.append(np.asarray(value))
            kind.append((key, data[-1].shape, data[-1].dtype))
        elif isinstance(value, int | str | None):
            kind.append((key, value))
        else:
            return keys, data, None
    return keys, data, tuple(kind)


def _plan(
    solution: Conjugate, call: Call, keys: list[Key], data: list, expected: Stack
) -> _Plan | None:
    """The rows as a function of the data, if the model can take its data as traced values."""
    state = captured(call.model)
    if state is None:
        return None
    try:
        rows = LinearSites(read(call, tuple(keys)), solution.data_sites)
        found = rows(*data)
    except Exception:  # the model needs NumPy arrays, and is traced for each batch
        return None
    point = np.random.default_rng(0).standard_normal(solution.size + 1)
    pairs = [(found.squares(point), expected.squares(point)), (found.log_norm, expected.log_norm)]
    return _Plan(rows, state, state()) if all(np.allclose(*p, 1e-11, 0) for p in pairs) else None
