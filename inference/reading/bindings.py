"""Remember what a model's global and enclosing names stood for when it was fitted."""

from __future__ import annotations

import sysconfig
from collections.abc import Iterator
from copy import copy
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from numpyro.primitives import Messenger

import ppl_models

LIBRARIES = (*(sysconfig.get_path(p) for p in ("stdlib", "purelib")), ppl_models.__path__[0])


class Bindings:
    """The names that a model and its helper functions read, with their present values."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._names: dict[FunctionType, dict[str | int, Any]] = {}
        pending = [model]
        while pending:
            value = pending.pop()
            if isinstance(value, FunctionType) and value not in self._names:
                self._names[value] = dict(outer_names(value))
                pending += self._names[value].values()
            elif isinstance(value, partial | MethodType | Messenger):
                pending.append(_inner(value))

    def model(self) -> Any:
        """The model, or if one of those names has been bound anew, a copy that has the old ones."""
        for function, names in self._names.items():
            now = dict(outer_names(function))
            if any(name not in now or now[name] is not value for name, value in names.items()):
                return self._copy
        return self._model

    @cached_property
    def _copy(self) -> Any:
        return self._copied(self._model, {})

    def _copied(self, value: Any, done: dict[FunctionType, FunctionType]) -> Any:
        if isinstance(value, partial):
            return partial(self._copied(value.func, done), *value.args, **value.keywords)
        if isinstance(value, MethodType):
            return MethodType(self._copied(value.__func__, done), value.__self__)
        if isinstance(value, Messenger):
            handler = copy(value)
            handler.fn = self._copied(value.fn, done)
            return handler
        if not isinstance(value, FunctionType) or not self._names.get(value):
            return value
        if value not in done:
            scope = dict(value.__globals__)
            cells = tuple(CellType() for _ in value.__closure__ or ())
            done[value] = FunctionType(value.__code__, scope, None, value.__defaults__, cells)
            done[value].__kwdefaults__ = value.__kwdefaults__
            for name, old in self._names[value].items():
                if isinstance(name, str):
                    scope[name] = self._copied(old, done)
                else:
                    cells[name].cell_contents = self._copied(old, done)
        return done[value]


def outer_names(function: FunctionType) -> Iterator[tuple[str | int, Any]]:
    """What a function closes over, by position, and unless it is a library's, its globals."""
    for position, cell in enumerate(function.__closure__ or ()):
        if cell != _EMPTY:
            yield position, cell.cell_contents
    if not function.__code__.co_filename.startswith(LIBRARIES):
        scope = function.__globals__
        yield from ((name, scope[name]) for name in _read(function.__code__) if name in scope)


_EMPTY = CellType()


def _inner(wrapper: partial | MethodType | Messenger) -> Any:
    if isinstance(wrapper, Messenger):
        return wrapper.fn
    return wrapper.func if isinstance(wrapper, partial) else wrapper.__func__


def _read(code: CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _read(c)]
    return [*code.co_names, *inner]
