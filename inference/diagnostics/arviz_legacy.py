"""Results that both of ArviZ's interfaces take, where `import arviz` gives version 0.

That version wants an `InferenceData` and an `ELPDData` that is a pandas Series. The packages
installed beside it (`arviz_stats`, `arviz_plots`) want a DataTree and a dataclass, as version 1
does. Each class here is both, so that a program need not depend on the version.
"""

from __future__ import annotations

import copy
import inspect
import traceback
from collections.abc import Hashable
from dataclasses import fields
from typing import Any

import arviz
import pandas as pd
import xarray as xr
from xarray.core.coordinates import DatasetCoordinates

from .arviz_versions import loo_class

# What ArviZ's functions ask of an `InferenceData`, beyond its groups. None of them changes it.
_READERS = ("_groups", "_groups_all", "_groups_warmup", "to_dataframe", "to_datatree", "to_json")


@arviz.InferenceData.register
class InferenceTree(xr.DataTree):
    """A DataTree that passes for an `InferenceData`: its groups are handed out as Datasets."""

    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        return _as_group(super().__getitem__(key))

    def __getattr__(self, name: str) -> Any:
        if name in _READERS:
            return getattr(arviz.InferenceData.from_datatree(self), name)
        return _as_group(super().__getattr__(name))

    def values(self) -> Any:
        return dict(self.items()).values()

    def items(self) -> Any:
        """The nodes themselves, as on any DataTree."""
        return {key: xr.DataTree.__getitem__(self, key) for key in self}.items()

    @property
    def groups(self) -> _Paths:
        return _Paths(super().groups)


class _Paths(tuple):
    """`groups` is a tuple of paths on a DataTree, and a method on an `InferenceData`."""

    def __call__(self) -> list[str]:
        return [path.rpartition("/")[2] for path in self[1:]]


class Group(xr.Dataset):
    """A Dataset that also has the attributes of its node in the tree, and writes changes to it."""

    __slots__ = ("_node",)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self._variables or not hasattr(xr.DataTree, name):
            return super().__getattr__(name)
        node = self._own_node()
        return getattr(xr.DataTree(xr.Dataset.copy(self)) if node is None else node, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("attrs", "dataset", "ds") and (node := self._own_node()) is not None:
            setattr(node, name, value)
        if name not in ("dataset", "ds"):
            super().__setattr__(name, value)

    def __delitem__(self, key: Hashable) -> None:
        super().__delitem__(key)
        self._store()

    def update(self, other: Any) -> None:
        super().update(other)
        self._store()

    @property
    def coords(self) -> DatasetCoordinates:
        return _GroupCoordinates(self)

    def _own_node(self) -> xr.DataTree | None:
        """None for a Dataset that was computed from a group."""
        return getattr(self, "_node", None)

    def _store(self) -> None:
        if (node := self._own_node()) is not None:
            node.dataset = xr.Dataset.copy(self)
            object.__setattr__(self, "_attrs", node.attrs)


class _GroupCoordinates(DatasetCoordinates):
    __slots__ = ()
    _data: Group

    def update(self, other: Any) -> None:
        super().update(other)
        self._data._store()


def _as_group(item: Any) -> Any:
    if not isinstance(item, xr.DataTree) or not item.is_leaf or item.is_root:
        return item
    group = Group(item.dataset.data_vars, item.dataset.coords)
    group._node, group._attrs = item, item.attrs
    return group


_Record: Any = loo_class()
_FIELDS = [field.name for field in fields(_Record)]
# The entries of the Series, in the order that ArviZ relies on, and the field that each repeats.
_ENTRIES = {
    "elpd_loo": "elpd",
    "se": "se",
    "p_loo": "p",
    "n_samples": "n_samples",
    "n_data_points": "n_data_points",
    "warning": "warning",
    "loo_i": "elpd_i",
    "pareto_k": "pareto_k",
    "scale": "scale",
    "good_k": "good_k",
}


class Loo(arviz.ELPDData, _Record):
    """Leave-one-out values, as the `ELPDData` of both interfaces."""

    _metadata = ["_name", *_FIELDS, "pit", "leverage"]  # noqa: RUF012
    __repr__ = __str__ = _Record.__str__

    def __init__(self, **given: Any) -> None:
        record = vars(_Record(**{k: given.pop(k) for k in _FIELDS if k in given})) | given
        entries = {entry: record[k] for entry, k in _ENTRIES.items() if record[k] is not None}
        pd.Series.__init__(self, entries, dtype=object)
        for name, value in record.items():
            object.__setattr__(self, name, value)

    def __getitem__(self, key: Any) -> Any:
        is_field = isinstance(key, str) and key in self._metadata
        return getattr(self, key) if is_field else super().__getitem__(key)

    def __deepcopy__(self, memo: Any = None) -> Any:
        """Each `compare` copies its arguments and puts them in one DataFrame.

        pandas cannot mix a Series with a dataclass there, so `arviz_stats` gets its own kind.
        """
        frames = traceback.walk_stack(inspect.currentframe())
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        if not any(module.startswith("arviz_stats.") for module in modules):
            return self.copy()
        return _Record(**{name: copy.deepcopy(getattr(self, name)) for name in _FIELDS})

    def copy(self, deep: bool = True) -> Loo:
        given = {name: getattr(self, name) for name in self._metadata[1:]}
        return Loo(**(copy.deepcopy(given) if deep else given))
