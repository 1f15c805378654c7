"""xarray objects as plain arrays with the names and labels of their axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .containers import DICT, Container, Coordinate, Key, Within, path


@dataclass(frozen=True, eq=False)
class Axes:
    """What a DataArray has besides its values and its row labels."""

    dims: tuple[Any, ...]
    labels: tuple[np.ndarray | None, ...]  # of the axes after the first
    name: Any
    attrs: dict[Any, Any]
    kept: bool  # whether the model gets a DataArray, and not the plain array

    def around(self, values: Any) -> Any:
        """The values as the model takes them."""
        if not self.kept:
            return values
        import xarray as xr

        return xr.DataArray(values, dims=self.dims, name=self.name, attrs=self.attrs)


def variables(
    key: Key, value: Any, within: Within, *, kept: bool
) -> Iterator[tuple[Key, Within, np.ndarray, np.ndarray | None, Axes]]:
    """Each array in a DataArray or a Dataset: its key, containers, values, row labels and axes.

    The coordinates count among the arrays if the model is to get the object back, since it may
    compute with them. Otherwise a Dataset becomes a dict.
    """
    inner = (*within, Container(type(value), attrs=dict(value.attrs)) if kept else DICT)
    found: list[tuple[Key, Within, Any, Any]]
    if hasattr(value, "data_vars"):
        found = [((*path(key), n), inner, n, value.variables[n]) for n in value.data_vars]
    else:
        found = [(key, within, value.name, value.variable)]
    if kept:
        coordinates = value.coords.variables.items()
        found += [((*path(key), Coordinate(n)), inner, n, x) for n, x in coordinates]
    labels = {dim: index.to_numpy() for dim, index in value.indexes.items()}
    for own_key, own_within, name, variable in found:
        index, *others = [labels.get(dim) for dim in variable.dims] or [None]
        axes = Axes(variable.dims, tuple(others), name, dict(variable.attrs), kept)
        yield own_key, own_within, variable.values, index, axes
