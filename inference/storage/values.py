"""Turn nested Python values into JSON and named arrays, and back.

What JSON lacks becomes an object with a tag under "$". A tag selects a function from a fixed
table, so nothing that a file names is ever imported or called.
"""

import re
from collections.abc import Iterator
from math import isfinite
from typing import Any

import numpy as np

from ..model.containers import Attribute, Container, opened
from .archive import Stored
from .parts import BUILDERS, taken_apart
from .stand_ins import Absent, RecordShape, is_stand_in, record_shape, stand_in

TAG = "$"
_JSON = {str, int, bool, type(None)}
_NAME_LENGTH = 200  # of an array; a zip archive limits it
_TEXT_LENGTH = 200  # of the description of an absent object


def encode(content: dict[str, Any], *, for_pickle: bool) -> Stored:
    """In a pickle, what arrays cannot hold stays an object. In a file it is marked as absent."""
    encoder = _Encoder([] if for_pickle else None)
    return Stored(encoder.node(content, ""), encoder.arrays, encoder.objects)


class _Encoder:
    def __init__(self, objects: list[Any] | None) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.objects = objects
        self._names: dict[int, str] = {}  # by the identity of an array, which is stored once
        self._around: set[int] = set()  # the values that are being taken apart

    def node(self, value: Any, name: str) -> Any:
        kind = type(value)
        if kind in _JSON:
            return value
        if kind is float:
            return value if isfinite(value) else {TAG: "float", "text": repr(value)}
        if kind is np.ndarray and _is_plain(value.dtype):
            return {TAG: "array", "name": self._array_name(value, name)}
        if id(value) in self._around:  # it contains itself
            return self._whole(value)
        self._around.add(id(value))
        node = self._composite(value, name)
        self._around.remove(id(value))
        return node

    def _composite(self, value: Any, name: str) -> Any:
        if type(value) is list:
            if set(map(type, value)) <= _JSON:
                return list(value)
            return [self.node(x, f"{name}/{i}") for i, x in enumerate(value)]
        if type(value) is dict and TAG not in value and all(type(key) is str for key in value):
            return {key: self.node(x, f"{name}/{key}") for key, x in value.items()}
        found = taken_apart(value) or self._record(value)
        if found is None:
            return self._whole(value)
        tag, parts = found
        return {TAG: tag} | {key: self.node(x, f"{name}/{key}") for key, x in parts.items()}

    def _record(self, value: Any) -> tuple[str, dict[str, Any]] | None:
        """A record, or the class of one, where a pickle cannot hold the user's own class."""
        if isinstance(value, Absent):
            return None
        found = (value, None) if type(value) is Container else opened(value)
        if not found or not (self.objects is None or is_stand_in(found[0].kind)):
            return None
        if (shape := record_shape(found[0])) is None:
            return None
        if found[1] is None:
            return "record type", shape._asdict()
        return "record", shape._asdict() | {"values": list(found[1].values())}

    def _whole(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Absent):
            return {TAG: "absent", "text": value.text}
        if self.objects is None:
            text = repr(value.kind if type(value) is Container else value)
            return {TAG: "absent", "text": text[:_TEXT_LENGTH]}
        if type(value) is Container:  # a pickle names the user's class, and none of ours
            fields = [step.name if type(step) is Attribute else None for step in value.steps or ()]
            keys = value.steps and [
                None if type(step) is Attribute else step for step in value.steps
            ]
            self.objects.append((value.kind, fields, keys, value.recipe, value.attrs))
            return {TAG: "container type", "number": len(self.objects) - 1}
        self.objects.append(value)
        return {TAG: "object", "number": len(self.objects) - 1}

    def _array_name(self, array: np.ndarray, place: str) -> str:
        if id(array) not in self._names:
            name = re.sub(r"[^\w/]", "_", place[1:_NAME_LENGTH], flags=re.ASCII)
            name = f"{name}-{len(self.arrays)}" if name in self.arrays or name[-1] == "/" else name
            self.arrays[name], self._names[id(array)] = array, name
        return self._names[id(array)]


def decode(node: Any, stored: Stored) -> Any:
    """The value of a part of the metadata."""
    if type(node) is list:
        return [x if type(x) in _JSON else decode(x, stored) for x in node]
    if type(node) is not dict:
        return node
    parts = {key: decode(x, stored) for key, x in node.items() if key != TAG}
    match node.get(TAG):
        case None:
            return parts
        case "array":
            return stored.arrays[parts["name"]]
        case "absent":
            return Absent(parts["text"])
        case "object":
            return (stored.objects or [])[parts["number"]]
        case "container type":
            kind, fields, keys, *rest = (stored.objects or [])[parts["number"]]
            pairs = zip(fields, keys or (), strict=True)
            steps = keys and tuple(key if name is None else Attribute(name) for name, key in pairs)
            return Container(kind, steps, *rest)
        case "record type":
            return _record_type(**parts)
        case "record":
            values = parts.pop("values")
            container = _record_type(**parts)
            return container.built(dict(zip(container.steps or (), values, strict=True)))
    return BUILDERS[node[TAG]](**parts)


def tagged(node: Any, *tags: str) -> Iterator[dict[str, Any]]:
    """The nodes in a part of the metadata that have one of these tags."""
    if type(node) is dict and node.get(TAG) in tags:
        yield node
    for part in node.values() if type(node) is dict else node if type(node) is list else ():
        if type(part) not in _JSON:
            yield from tagged(part, *tags)


def _record_type(**shape: Any) -> Container:
    return Container(stand_in(RecordShape(**shape)), tuple(map(Attribute, shape["fields"])))


def _is_plain(dtype: np.dtype) -> bool:
    """Whether `.npy` holds this type without pickling. It would turn bfloat16 into raw bytes."""
    return not dtype.hasobject and (dtype.kind in "biufcmMSU" or dtype.names is not None)
