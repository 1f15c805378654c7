"""Bind a model to its data."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ppl_models.declarations import takes_arrays
from ppl_models.frames import is_frame, is_xarray

from .alignment import require_aligned
from .arguments import Argument, by_name, cleaned, positional_names
from .call import Call, float64
from .containers import Key, Within, is_lazy
from .indices import require_valid_indices
from .outline import site_kind


def prepare(model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Call:
    """Bind a model to its data, and check their labels and the indices among them.

    A model that can use its DataFrames and xarray objects as they are (`df["x"].values`) gets them
    so. Any other gets arrays, and the column names become labels. A Series is an array unless the
    model needs it as it is.
    """
    names = positional_names(model)
    given = by_name(names, args, kwargs)
    loaded = {key: value.compute() for key, (value, _) in given.items() if is_lazy(value)}
    kinds = {_kind(loaded.get(key, value), within) for key, (value, within) in given.items()}

    def bound(kept: frozenset[str]) -> Call:
        stacked = "list" in kinds and "list" not in kept
        entries = by_name(names, args, kwargs, stack_mixed=True) if stacked else given
        arguments: dict[Key, Argument] = {}
        for key, (value, within) in entries.items():
            value = loaded.get(key, value)
            arguments |= cleaned(key, value, within, keep_labels=_kind(value, ()) in kept)
        return Call(model, names, len(args), arguments)

    forms = [frozenset[str]()] if takes_arrays(model) else _forms(kinds)
    call = bound(forms[0]) if len(forms) == 1 else _first_that_runs(bound, forms)
    require_aligned(call.arguments)
    call.require_the_users_draws()
    require_valid_indices(call)
    return call


def _kind(value: Any, within: Within) -> str:
    """Which sort of data a value is, among those that could be given as a plain array instead."""
    if isinstance(value, np.ndarray):
        return "list" if within and within[-1].kind is list else "other"
    if is_frame(value):
        return "series" if len(value.shape) == 1 else "frame"
    return "xarray" if is_xarray(value) else "other"


def _forms(kinds: set[str]) -> list[frozenset[str]]:
    """Which of these sorts of data to leave as they are: the choices, in the order to try them."""
    plain = {"list", "xarray"}
    if "series" in kinds:
        choices = [plain, plain | {"frame"}, plain | {"frame", "series"}, {"list"}, set()]
    else:
        choices = [plain | {"frame"}, plain, {"list"}, set()]
    return list(dict.fromkeys(frozenset(choice & kinds) for choice in choices))


def _first_that_runs(bound: Callable[[frozenset[str]], Call], forms: list[frozenset[str]]) -> Call:
    """The call in the first form of the data that the model runs on.

    If there is none, this raises the error on plain arrays, caused by the one on the data as given.
    """
    errors = {}
    for kept in forms:
        try:
            call = bound(kept)
            call.sites  # noqa: B018
            if kept - {"list"}:
                _require_arrays_at_sites(call)
            return call
        except Exception as error:  # of any kind, as from beartype; raised below if no form runs
            errors[kept] = error
    raise errors[frozenset()] from errors[max(forms, key=len)]


def _require_arrays_at_sites(call: Call) -> None:
    """Trace the sites' parameters and values, which JAX accepts only if they are arrays."""

    def sites() -> list[Any]:
        return [(s.get("fn"), s["value"]) for s in call.trace({}).values() if site_kind(s)]

    with float64(call):
        jax.make_jaxpr(sites)()
