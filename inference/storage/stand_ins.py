"""What takes the place of a user's own objects and classes, which a file cannot hold."""

from collections import namedtuple
from dataclasses import dataclass, make_dataclass
from functools import cache, partial
from keyword import iskeyword
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..model.containers import Attribute, Container

_WRITTEN_BY_PYTHON = {"__init__", "__new__", "__post_init__", "__repr__", "__getnewargs__"}
_WRITTEN_BY_PYTHON |= {"__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__"}
_WRITTEN_BY_PYTHON |= {"__getstate__", "__setstate__", "__annotate_func__", "__class_getitem__"}
_OF_A_NAMED_TUPLE = {"_make", "_replace", "_asdict", "_fields", "_field_defaults"}


@dataclass(frozen=True, repr=False)
class Absent:
    """An object that the file does not hold. It prints as the original did."""

    text: str

    def __repr__(self) -> str:
        return self.text


class RecordShape(NamedTuple):
    """All that a file knows of a named tuple, a dataclass or another class with plain fields."""

    name: str
    is_tuple: bool
    fields: tuple[str, ...]
    members: tuple[str, ...]  # the names of its methods, properties and class attributes


def record_shape(container: Container) -> RecordShape | None:
    """None if the container is no record."""
    kind, steps = container.kind, container.steps
    if (
        container.recipe is not None
        or steps is None
        or any(type(s) is not Attribute for s in steps)
    ):
        return None
    fields, is_tuple = tuple(step.name for step in steps), issubclass(kind, tuple)
    spaces = [vars(base) for base in kind.__mro__ if base not in (object, tuple, SimpleNamespace)]
    members = {
        name
        for space in spaces
        for name, member in space.items()
        if not name.startswith("__") or (callable(member) and name not in _WRITTEN_BY_PYTHON)
    }
    own = getattr(kind, "__stands_for__", None)
    members -= {*fields, *_OF_A_NAMED_TUPLE}
    return own or RecordShape(kind.__name__, is_tuple, fields, tuple(sorted(members)))


def is_stand_in(kind: type) -> bool:
    return hasattr(kind, "__stands_for__")


@cache  # the entries of one record must share their class
def stand_in(shape: RecordShape) -> type:
    """A class with the same fields, on which any other member of the original raises an error."""
    space: dict[str, Any] = {"__stands_for__": shape}
    space |= {name: property(partial(_refuse, shape.name, name)) for name in shape.members}
    # Only identifiers reach the factories, so no text of the file's is run.
    names = [name for name in shape.fields if name.isidentifier() and not iskeyword(name)]
    make: Any = (
        partial(namedtuple, rename=True)
        if shape.is_tuple
        else partial(make_dataclass, unsafe_hash=True)
    )
    return type(shape.name, (make("Fields", names),), space)


def _refuse(name: str, member: str, _: Any) -> None:
    raise ValueError(
        f"the model uses {name}.{member}, and a file holds only the fields of a {name}. Pass that "
        "argument to load again, in arguments={...}."
    )
