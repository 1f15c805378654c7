"""Take the containers among a model's arguments apart, and put them together again.

Each entry gets a key: the parameter's name, and then one step for each container on the way to it.
"""

import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Number
from types import MappingProxyType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from numpy.lib.npyio import NpzFile

from ppl_models.frames import is_xarray

from .bindings import is_library_namespace

Key = str | tuple[Any, ...]


@dataclass(frozen=True)
class Attribute:
    """The step to a field of a named tuple or of an object."""

    name: str


@dataclass(frozen=True)
class Coordinate:
    """The step to a coordinate of an xarray object."""

    name: Any


@dataclass(frozen=True)
class Container:
    """What it takes to build a container around its entries."""

    kind: type
    steps: tuple[Any, ...] | None = None  # None for a mapping, which may have any entries
    recipe: Any = None  # the tree of a registered pytree, or the factory of a defaultdict
    attrs: Any = field(default=None, compare=False)  # of an xarray Dataset

    def built(self, entries: dict[Any, Any]) -> Any:
        """The container. Where it must have an entry that is not given, that is None."""
        if self.kind is dict:
            return entries
        if self.attrs is not None:
            return self.kind(entries, attrs=self.attrs)
        if self.steps is None:
            mapping = self.kind() if self.recipe is None else self.kind(self.recipe)
            mapping.update(entries)
            return mapping
        values = [entries.get(step) for step in self.steps]
        if self.recipe is not None:
            return self.recipe.unflatten(values)
        if issubclass(self.kind, list | tuple):
            return getattr(self.kind, "_make", self.kind)(values)
        # The constructor is not run again, since `__post_init__` has already changed the fields.
        instance = self.kind.__new__(self.kind)  # type: ignore[call-overload]
        for step, value in zip(self.steps, values, strict=True):
            object.__setattr__(instance, step.name, value)
        return instance

    def has_default(self, step: Any, value: Any) -> bool:
        """Whether a field holds what its class puts there when the caller leaves it out."""
        if type(step) is not Attribute:
            return False
        if declared := getattr(self.kind, "__dataclass_fields__", {}).get(step.name):
            return value is declared.default
        return value is getattr(self.kind, "_field_defaults", {}).get(step.name, self)


DICT = Container(dict)
Within = tuple[Container, ...]  # the containers around an entry, the outermost first


def path(key: Key) -> tuple[Any, ...]:
    """A key as a tuple: the parameter's name, and then the steps."""
    return (key,) if isinstance(key, str) else key


def parents(key: Key) -> list[Key]:
    """The keys of the containers around an entry, the outermost first."""
    return [] if isinstance(key, str) else [key[0], *(key[:n] for n in range(2, len(key)))]


def is_coordinate(key: Key) -> bool:
    """Whether an entry is a coordinate of an xarray object."""
    return type(path(key)[-1]) is Coordinate


def label(key: Key) -> str:
    """An entry as the user would write it, such as `data.groups[0]`."""
    name, *steps = path(key)
    for step in steps:
        if type(step) is Attribute:
            name += f".{step.name}"
        else:
            name += f".coords[{step.name!r}]" if type(step) is Coordinate else f"[{step!r}]"
    return name


def is_lazy(value: Any) -> bool:
    """Whether `value` is a Dask array, DataFrame or Series."""
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "to_delayed")


def is_one_array(value: Any, *, mixed: bool = False) -> bool:
    """Whether a value is a list of numbers, or of rows of one length, and so stands for an array.

    Arrays of integers beside arrays of floats count as its rows only with `mixed`.
    """
    if not isinstance(value, list):
        return False
    kinds = set(map(type, value))
    if all(issubclass(kind, Number | np.bool_ | None) for kind in kinds):
        return True
    if kinds == {np.ndarray} and not mixed and len({row.dtype.kind for row in value}) > 1:
        return False
    return _nested_shape(value) is not None


def opened(value: Any) -> tuple[Container, dict[Any, Any]] | None:
    """A container and its entries by step, or None for anything else."""
    kind = type(value)
    # A distribution or a JAX sparse matrix is a pytree whose shape is fixed apart from its leaves.
    if callable(value) or hasattr(kind, "ndim") or isinstance(value, Number | str | None):
        return None
    if isinstance(value, Mapping) and not is_xarray(value) and (container := _mapping(value)):
        return container, dict(value)
    entries: dict[Any, Any]
    recipe = None
    if kind in (list, tuple):
        entries = dict(enumerate(value))
    elif isinstance(value, tuple) and hasattr(kind, "_make"):
        entries = dict(zip(map(Attribute, value._fields), value, strict=True))  # type: ignore[attr-defined]
    elif dataclasses.is_dataclass(value) or _is_plain_object(value):
        entries = {Attribute(name): getattr(value, name) for name in _field_names(value)}
    elif jax.tree_util.all_leaves([value]):
        return None
    else:
        found, recipe = jax.tree_util.tree_flatten_with_path(value, lambda x: x is not value)
        entries = {_step(keys[0], number): x for number, (keys, x) in enumerate(found)}
    return Container(kind, tuple(entries), recipe), entries


def holds_arrays(value: Any, around: tuple[int, ...] = ()) -> bool:
    """Whether a value is an array or a table of any kind, or has one somewhere inside."""
    if isinstance(value, Number | np.generic | str | None) or id(value) in around:
        return False
    if hasattr(type(value), "shape") or is_xarray(value) or is_one_array(value):
        return not callable(value)
    found = opened(value)
    inner = (*around, id(value))
    return found is not None and any(holds_arrays(x, inner) for x in found[1].values())


def rebuilt(entries: Iterable[tuple[Key, Within, Any]]) -> dict[str, Any]:
    """The arguments by name, from the key, the containers and the value of each entry."""
    return _level([(path(key), within, value) for key, within, value in entries])


def _level(entries: list[tuple[tuple[Any, ...], Within, Any]]) -> dict[Any, Any]:
    """The entries under their first steps, with the containers below those rebuilt."""
    found: dict[Any, Any] = {}
    deeper: dict[Any, list[Any]] = {}
    for steps, within, value in entries:
        if len(steps) == 1:
            found[steps[0]] = value
        else:
            found.setdefault(steps[0], None)  # keeps its place in the order
            deeper.setdefault(steps[0], []).append((steps[1:], within, value))
    for step, inside in deeper.items():
        inner = _level([(steps, within[1:], value) for steps, within, value in inside])
        coordinates = {s.name: inner.pop(s) for s in list(inner) if type(s) is Coordinate}
        if found[step] is None:
            found[step] = (inside[0][1] or (DICT,))[0].built(inner)
        if coordinates:
            variables = {name: x.variable for name, x in coordinates.items()}
            found[step] = found[step].assign_coords(variables)
    return found


def _mapping(value: Mapping[Any, Any]) -> Container | None:
    """The container of a dict, unless it is of a class that has more to it than its entries."""
    kind = type(value)
    if kind in (dict, MappingProxyType, NpzFile):  # the last two cannot be made from entries
        return DICT
    if kind is defaultdict:
        return Container(kind, recipe=value.default_factory)  # type: ignore[attr-defined]
    state = getattr(value, "__dict__", None)
    if issubclass(kind, UserDict):
        state = vars(value).keys() - {"data"}
    elif not issubclass(kind, dict):
        return None
    if kind is not OrderedDict and state and state is not value:
        return None
    try:
        kind()
    except TypeError:  # its constructor has required parameters
        return None
    return Container(kind)


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it, as with a user's own record of the data."""
    *own, _ = type(value).__mro__
    simple = not any(is_library_namespace(c) or "__slots__" in vars(c) for c in own)
    unregistered = jax.tree_util.all_leaves([value])
    return type(value) is SimpleNamespace or (bool(own) and simple and unregistered)


def _field_names(value: Any) -> list[str]:
    kind = type(value)
    declared = (
        [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    )
    return [
        name
        for name in dict.fromkeys([*declared, *getattr(value, "__dict__", ())])
        if hasattr(value, name) and not isinstance(getattr(kind, name, None), cached_property)
    ]


def _step(key: Any, number: int) -> Any:
    if isinstance(key, jax.tree_util.GetAttrKey):
        return Attribute(key.name)
    return key.key if isinstance(key, jax.tree_util.DictKey) else number


def _nested_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of nested lists of numbers or arrays, if they are rectangular."""
    if isinstance(value, Number | np.bool_ | None):
        return ()
    if isinstance(value, np.ndarray):
        return value.shape if value.dtype.kind in "fiub" else None
    if type(value) is not tuple and not isinstance(value, list):
        return None
    if set(map(type, value)) <= {float, int}:
        return (len(value),)
    if type(value) is tuple and any(isinstance(entry, np.ndarray) for entry in value):
        return None  # a pair such as (x, y)
    shape, *others = set(map(_nested_shape, value))
    return None if others or shape is None else (len(value), *shape)
