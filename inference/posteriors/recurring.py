"""A kind of batch that recurs is traced once with its data as inputs, and then only evaluated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..model.attempts import attempt
from ..model.batches import Batches
from ..model.call import Call
from ..model.containers import Key
from ..model.indices import index_test
from ..model.named_values import quick_look

_KINDS_KEPT = 16  # a stream of ever new shapes gains nothing from plans, and must not hoard them
_SAME = 1e-11  # relative: two orders of the same arithmetic differ by less


class _Plan(NamedTuple):
    run: Callable[..., Any]
    in_range: Callable[..., bool] | None  # of the indices, if the data give any
    state: Callable[[], list[Any]]  # of what the model closes over
    traced_in: list[Any]


def recurring[T](
    batches: Batches,
    call: Call,
    afresh: Callable[[], T],
    traced: Callable[[tuple[Key, ...]], Callable[..., T | None]],
    digest: Callable[[T], np.ndarray],
    *,
    predicting: bool = False,
) -> T:
    """`afresh()`, or from the third batch of a kind, the same thing without tracing.

    Later batches skip the batch test, so the model must first pass it for any values.

    Args:
        afresh: checks the batch and reads it.
        traced: gives a function of the named arguments' values, which returns None if in doubt.
        digest: numbers by which the two ways are compared before the second is trusted.
    """
    keys, data, kind = _split(call, batches, digest)
    plan = batches.plans.get(kind)
    if type(plan) is _Plan:
        if plan.state() != plan.traced_in:
            plan = None
        elif plan.in_range is None or plan.in_range(*data):
            found = plan.run(*data)
            if found is not None:
                return found

    expected = afresh()

    def verified_plan() -> _Plan | None:
        """It raises if the model needs NumPy arrays, and is then traced for each batch."""
        if not (state := quick_look(call.model)):
            return None
        whole = batches.for_prediction(call) if predicting else call
        run, in_range = traced(tuple(keys)), index_test(whole, tuple(keys))
        found = run(*data)
        same = found is not None and np.allclose(digest(found), digest(expected), _SAME, 0)
        sound = same and batches.holds_for_other_rows(whole, predicting=predicting)
        return _Plan(run, in_range, state, state()) if sound else None

    if len(batches.plans) >= _KINDS_KEPT:
        batches.plans.clear()
    if plan is None and kind is not None:
        batches.plans[kind] = "seen"
    elif plan == "seen" and all(np.isfinite(x).all() for x in data):
        batches.plans[kind] = attempt(verified_plan) or "untraceable"
    return expected


def _split(call: Call, batches: Batches, purpose: Any) -> tuple[list[Key], list[Any], Any]:
    """The numeric arguments of this batch, and all else that a trace could depend on."""
    keys: list[Key] = []
    data: list[Any] = []
    kind, first = [purpose], batches.first.arguments
    for key, argument in call.arguments.items():
        value = argument.value
        if argument.within:
            kind.append(argument.within)
        if key in batches.settings and value is first[key].value:
            continue
        if argument.axes and argument.axes.kept:
            return keys, data, None
        if isinstance(value, float) or (
            isinstance(value, np.ndarray) and value.dtype.kind in "fib"
        ):
            keys.append(key)
            data.append(value := np.asarray(value))
            kind.append((key, value.shape, value.dtype))
        elif isinstance(value, int | str | None):
            kind.append((key, value))
        else:
            return keys, data, None
    return keys, data, tuple(kind)
