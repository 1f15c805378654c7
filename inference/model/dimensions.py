"""Name the axes of sites after plates and after the columns and index of DataFrames."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np

from .arguments import Argument, take
from .attempts import attempt
from .containers import Key, label
from .outline import Site

_QUICK_ROWS = 1000  # a frame with more is cut short before it is copied with one more column


class Rerunnable(Protocol):
    """A model that can be run again on other arguments, as a `Call` can."""

    @property
    def arguments(self) -> Mapping[Key, Argument]: ...

    @property
    def sites(self) -> dict[str, Site]: ...

    def named(self, kind: str) -> tuple[str, ...]: ...

    def with_values(self, values: Mapping[Key, Any]) -> Self: ...


def axes_that_follow(call: Rerunnable, axes: dict[Key, int]) -> set[tuple[str, int]] | None:
    """The (site, axis) pairs that grow when the given axes of the arguments grow by one.

    None if the model does not run on such data, because it fixes the size itself.
    """

    def longer(key: Key) -> Any:
        argument, axis = call.arguments[key], axes[key]
        return take(argument.value, np.append(np.arange(argument.shape[axis]), 0), axis)

    sites = attempt(lambda: call.with_values({key: longer(key) for key in axes}).sites)
    if sites is None:
        return None
    return {
        (name, axis)
        for name, site in call.sites.items()
        if name in sites and len(sites[name].shape) == len(site.shape)
        for axis, size in enumerate(site.shape)
        if sites[name].shape[axis] == size + 1
    }


def dims_and_coords(call: Rerunnable) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """ArviZ's `dims` and `coords` for every site."""
    sites = {name: site for name, site in call.sites.items() if site.kind != "factor"}
    dims = {
        name: [site.plates.get(axis, f"{name}_dim_{axis}") for axis in range(len(site.shape))]
        for name, site in sites.items()
    }
    coords: dict[str, Any] = {}

    def assign(places: set[tuple[str, int]], dim: str, labels: Any) -> None:
        for name, axis in sorted(places):
            if axis not in sites[name].plates and dim not in dims[name]:
                dims[name][axis] = dim
            coords.setdefault(dims[name][axis], labels)

    for key, argument in call.arguments.items():
        if argument.columns:
            assign(_column_axes(call, key), f"{label(key)}_column", _plain(argument.columns))
    for argument in call.arguments.values():
        index = argument.index
        if index is not None and index.ndim == 1 and len(set(index)) == len(index):
            rows = {(n, 0) for n in call.named("observed") if sites[n].shape[:1] == index.shape}
            assign(rows, "row", _plain(index))
    return dims, coords


def _plain(labels: Any) -> np.ndarray:
    """Labels as a vector that netCDF can hold: numbers, times without a zone, or else text."""
    import pandas as pd

    index = pd.Index(labels, tupleize_cols=False)  # pandas finds the type of a list of columns
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "biufMm":
        return index.to_numpy()
    names = [_text(entry) for entry in labels]
    distinct = len(set(names)) == len(names)  # not so for the labels 1 and "1"
    return np.array(names if distinct else [repr(entry) for entry in labels], dtype=str)


def _text(entry: Any) -> str:
    """The levels of a MultiIndex are joined, as in "(north, 2024)"."""
    return f"({', '.join(map(str, entry))})" if isinstance(entry, tuple) else str(entry)


def _column_axes(call: Rerunnable, key: Key) -> set[tuple[str, int]]:
    """The axes of sites that run over a frame's columns, and are not just as long by chance."""
    argument = call.arguments[key]
    if not isinstance(argument.value, np.ndarray):
        return set()
    candidates = {
        (name, axis)
        for name, site in call.sites.items()
        for axis, size in enumerate(site.shape)
        if size == argument.shape[1] and site.kind != "factor"
    }
    # The columns are all that matter here, so a large frame is cut to a few rows first.
    rows = argument.shape[0]
    if rows > max(_QUICK_ROWS, argument.shape[1]):
        few = np.arange(argument.shape[1] + 2)
        same = {k: a for k, a in call.arguments.items() if a.shape[:1] == (rows,)}
        call = call.with_values({k: take(a.value, few) for k, a in same.items()})
    grown = axes_that_follow(call, {key: 1})
    if grown is not None:
        return grown & candidates
    # The model fixes the size: label only where one latent axis alone could be meant.
    latent = [place for place in candidates if place[0] in call.named("latent")]
    return candidates if len(latent) == 1 else set()
