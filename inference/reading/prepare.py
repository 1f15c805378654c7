"""Bind a model to its data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax

from ppl_models import linear_regression
from ppl_models.frames import is_frame

from .arguments import by_name, clean, positional_names, require_aligned
from .call import Call, float64, site_kind


def prepare(model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any]) -> Call:
    """Bind a model to its data.

    A model that can use its DataFrames as they are (`df["x"].values`) gets them so. Any other
    gets arrays, and the column names become labels.
    """
    names = positional_names(model)
    given = by_name(names, args, kwargs)

    def bound(keep_frames: bool) -> Call:
        arguments = {k: clean(k, v, keep_frames=keep_frames) for k, v in given.items()}
        require_aligned(arguments)
        return Call(model, names, len(args), arguments)

    built_in = getattr(model, "func", model) is linear_regression
    if built_in or not any(map(is_frame, given.values())):
        return bound(keep_frames=False)
    try:
        call = bound(keep_frames=True)
        with float64(call):
            jax.make_jaxpr(lambda: [_value_of(site) for site in call.trace({}).values()])()
    except Exception:  # whatever the model raises on frames; with arrays it may raise again
        call = bound(keep_frames=False)
        call.sites  # noqa: B018
    return call


def _value_of(site: dict[str, Any]) -> Any:
    """A site's parameters and value, which JAX accepts only if they are arrays."""
    return (site.get("fn"), site["value"]) if site_kind(site) else None
