"""Open what was pickled in format 1."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from ppl_models import linear_regression

from ..model.batches import Batches
from ..model.call import Call

_RENAMED = {"prior_scale": "relative_prior_scale", "prior_precision": "relative_prior_precision"}


def upgraded(solution: Any, batches: Batches, *rest: Any) -> tuple:
    """The parts of a posterior. Its stored prior stays, and it has no fingerprint of its model."""
    call = _with_relative_prior(batches.first)
    if call is batches.first:
        return solution, batches, *rest
    keys = tuple(key for key in batches.row_keys if key not in _RENAMED)
    return replace(solution, call=call), Batches(call, keys), *rest


def _with_relative_prior(call: Call) -> Call:
    """With unknown noise, the prior of `linear_regression` counted in noise sds."""
    model: Any = call.model
    bound, given = getattr(model, "keywords", {}), call.arguments
    noise = given["noise_scale"].value if "noise_scale" in given else bound.get("noise_scale")
    if getattr(model, "func", model) is not linear_regression or noise is not None:
        return call
    if bound:
        model = partial(model.func, *model.args, **_renamed(bound))
    return replace(call, model=model, arguments=_renamed(given))


def _renamed(arguments: Any) -> dict:
    return {_RENAMED.get(key, key): value for key, value in arguments.items()}
