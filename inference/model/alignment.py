"""Match labelled data: arguments with each other by row, and new ones with the fit by column.

Rows always pair up by position. Labels serve only to notice that this cannot be what was meant.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ppl_models.frames import is_frame, is_xarray

from ..errors import warn
from .arguments import Argument, cleaned, take
from .containers import Key, Within, is_coordinate, is_lazy, label, parents

_COLUMNS_SHOWN = 12  # in an error message, which should fit on a few lines


class _Labels(NamedTuple):
    key: Key
    axis: int
    dim: Any  # xarray's name for the axis
    values: Any


def require_aligned(arguments: Mapping[Key, Argument], rows: Container[Key] | None = None) -> None:
    """Refuse two equally long axes whose labels are in another order, or match only in part.

    Labels that have nothing in common say nothing of each other. A default index 0, 1, 2, ...
    that partly matches may mean that rows are shifted or only that labels were dropped, so it gets
    a warning.

    Args:
        rows: the arguments that have one entry a row, where that is known.
    """
    labelled = [labels for key, a in arguments.items() for labels in _labels(key, a)]
    for one, other in combinations(labelled, 2):
        if one.key == other.key or len(one.values) != len(other.values):
            continue
        import pandas as pd

        first, second = (pd.Index(x.values, tupleize_cols=False) for x in (one, other))
        if first.equals(second):
            continue
        shared = first.isin(second)
        pair = f"{label(one.key)} and {label(other.key)}"
        remedy = "Align them with .loc or .align, or pass .to_numpy() to match by position."
        if shared.all() and second.isin(first).all():
            raise ValueError(
                f"{pair} have different {'column' if one.axis else 'row'} labels: the same ones, "
                f"in another order. {remedy}"
            )
        if not shared.any() or not _same_axis(one, other, rows):
            continue
        at = int(np.argmax(first.astype(str) != second.astype(str)))
        said = (
            f"{pair} have row labels that match only in part: row {at} is labelled {first[at]} in "
            f"one and {second[at]} in the other, as after dropping other rows from each."
        )
        if not any(index.equals(pd.RangeIndex(len(index))) for index in (first, second)):
            raise ValueError(f"{said} {remedy}")
        warn(f"{said} One index is the default, so the rows are paired by position. {remedy}")


def _labels(key: Key, argument: Argument) -> Iterator[_Labels]:
    if is_coordinate(key):
        return
    if axes := argument.axes:
        for axis, values in enumerate((argument.index, *axes.labels)):
            if values is not None:
                yield _Labels(key, axis, axes.dims[axis], values)
    elif argument.index is not None:
        yield _Labels(key, 0, None, argument.index)
        # A model that gets the frame itself picks its columns by name.
        if argument.columns is not None and isinstance(argument.value, np.ndarray):
            yield _Labels(key, 1, None, argument.columns)


def _same_axis(one: _Labels, other: _Labels, rows: Container[Key] | None) -> bool:
    """Whether two axes run over the same things. Two tables may share just some column names."""
    if rows is not None and not (one.key in rows and other.key in rows):
        return False
    named = one.dim is not None and other.dim is not None
    return one.axis == other.axis == 0 and (not named or one.dim == other.dim)


def like_the_fit(
    key: Key, value: Any, within: Within, fitted: Mapping[Key, Argument], lengths: Container[int]
) -> dict[Key, Argument]:
    """A new argument in the form and the column order that it had in the fit.

    Args:
        lengths: the numbers of rows of the fit's observed sites.
    """
    if type(value) is np.ndarray or type(value) is np.float64:
        return cleaned(key, value, within, guard=False)
    value, old = value.compute() if is_lazy(value) else value, fitted.get(key)
    if is_xarray(value):
        related = {k: a for k, a in fitted.items() if k == key or key in parents(k)}
        return _like_xarray(key, value, within, related, lengths)
    keep = old is not None and is_frame(old.value)
    if old is not None and old.columns is not None:
        value = (_fitted_first if keep else _in_column_order)(key, value, old.columns)
    return cleaned(key, value, within, keep_labels=keep, guard=False)


def _in_column_order(key: Key, value: Any, columns: list[Any]) -> Any:
    if is_frame(value) and len(value.shape) == 1:
        if len(columns) == 1 or not hasattr(value, "to_dict"):
            return value
        value = value.to_dict()  # one row of a pandas frame
    if isinstance(value, Mapping):
        _places(key, list(value), columns)
        return np.array([value[column] for column in columns], dtype=np.float64).T
    if not is_frame(value):
        return value
    return take(value, _places(key, _column_names(value), columns), 1)


def _fitted_first(key: Key, value: Any, columns: list[Any]) -> Any:
    """A frame with the fit's columns in the fit's order, and then its others."""
    if not is_frame(value) or len(value.shape) == 1:
        return value
    rank = {column: i for i, column in enumerate(columns)}
    ranks = [rank.get(column, len(rank)) for column in _column_names(value)]
    return value if ranks == sorted(ranks) else take(value, np.argsort(ranks, stable=True), 1)


def _column_names(frame: Any) -> list[Any]:
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def _places(key: Key, present: list[Any], columns: list[Any]) -> np.ndarray:
    """Where the fit's columns lie among those that are present."""
    if present == columns:
        return np.arange(len(columns))
    place = {column: i for i, column in enumerate(present)}
    if missing := [column for column in columns if column not in place]:
        raise ValueError(
            f"{label(key)} lacks the column {missing[0]!r} that the fit used. It has "
            f"{present[:_COLUMNS_SHOWN]}."
        )
    return np.array([place[column] for column in columns])


def _like_xarray(
    key: Key, value: Any, within: Within, fitted: Mapping[Key, Argument], lengths: Container[int]
) -> dict[Key, Argument]:
    """Axes are matched by name, and all but the rows by label too."""
    row_dims, wanted = set(), {}
    for own, old in fitted.items():
        if old.axes is None:
            if own == key and old.columns and value.ndim == 2:  # the fit had a DataFrame
                wanted[value.dims[1]] = old.columns
        elif not is_coordinate(own):
            sizes = zip(old.axes.dims, old.shape, strict=True)
            row_dims.update([dim for dim, size in sizes if size in lengths][:1])
            labelled = zip(old.axes.dims, (old.index, *old.axes.labels), strict=False)
            wanted |= {dim: labels.tolist() for dim, labels in labelled if labels is not None}
    for dim, labels in wanted.items():
        if dim in value.dims and dim in value.indexes and dim not in row_dims:
            value = value.isel({dim: _places(key, value.indexes[dim].to_numpy().tolist(), labels)})
    kept = any(old.axes.kept for old in fitted.values() if old.axes) or not fitted
    found = cleaned(key, value, within, keep_labels=kept, guard=False)
    return {
        own: _transposed(new, fitted[own], row_dims) if own in fitted else new
        for own, new in found.items()
    }


def _transposed(new: Argument, old: Argument, row_dims: set[Any]) -> Argument:
    """An array with its axes in the fit's order. One row may come without its axis."""
    if not new.axes or not old.axes or new.axes.dims == old.axes.dims:
        return new
    dims, wanted = new.axes.dims, old.axes.dims
    if not set(dims) <= set(wanted) <= {*dims, *row_dims}:
        return new
    values = new.value.transpose([dims.index(dim) for dim in wanted if dim in dims])
    values = np.expand_dims(values, [i for i, dim in enumerate(wanted) if dim not in dims])
    labels = dict(zip(dims, (new.index, *new.axes.labels), strict=False))
    index, *others = map(labels.get, wanted)
    axes = replace(new.axes, dims=wanted, labels=tuple(others))
    return replace(new, value=values, columns=None, index=index, axes=axes)
