"""Remember what a model's global and enclosing names stood for when it was fitted."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from copy import copy
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from numpyro.primitives import Messenger

from ppl_models.declarations import LIBRARY_FOLDER

_LIBRARIES = (*(sysconfig.get_path(p) for p in ("stdlib", "purelib")), LIBRARY_FOLDER)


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
            elif inner := _inner(value):
                pending.append(inner)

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
        """A callable like `value`, in which each function has its names bound as they were."""
        if isinstance(value, partial):
            return partial(self._copied(value.func, done), *value.args, **value.keywords)
        if isinstance(value, MethodType):
            return MethodType(self._copied(value.__func__, done), value.__self__)
        if isinstance(value, Messenger):
            handler = copy(value)
            handler.fn = self._copied(value.fn, done)
            return handler
        if inner := _inner(value):
            return MethodType(self._copied(inner, done), value) if value is self._model else value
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
    if not is_library(function.__code__.co_filename):
        scope = function.__globals__
        yield from ((n, scope[n]) for n in vocabulary(function.__code__).globals if n in scope)


_EMPTY = CellType()


def is_library(file: str) -> bool:
    """Whether a source file is installed code, and not the user's own."""
    return file.startswith(_LIBRARIES)


def is_library_namespace(value: Any) -> bool:
    """Whether a class or a module is installed code, and not the user's own."""
    if isinstance(value, type):
        if value.__module__ == "__main__":  # which has no file in a notebook
            return False
        value = sys.modules.get(value.__module__)
    elif not isinstance(value, ModuleType):
        return False
    file = getattr(value, "__file__", None)
    return file is None or is_library(file)


class Vocabulary(NamedTuple):
    """What a function's code spells out, with the functions inside it."""

    globals: tuple[str, ...]
    words: frozenset[str]  # attributes and strings
    numbers: str  # with spaces between them


@lru_cache(maxsize=1024)
def vocabulary(code: CodeType) -> Vocabulary:
    """The global names, attributes, strings and numbers in a function's code."""
    names, words, numbers, pending = [], set[str](), set(), list[Any]([code])
    while pending:
        item = pending.pop()
        if isinstance(item, CodeType) and item.co_name != "__annotate__":
            steps = list(dis.get_instructions(item))
            names += [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
            words.update(item.co_names)
            words.update(text for text in item.co_consts if isinstance(text, str))
            # Each Python keeps other constants in `co_consts`, but they load the same ones.
            pending += [
                step.argval
                for step, following in pairwise([*steps, steps[0]])
                if (step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT")
                and following.argval != "__firstlineno__"  # which Python gives each class
            ]
        elif isinstance(item, tuple | frozenset):
            pending += item
        elif isinstance(item, slice):
            pending += [item.start, item.stop, item.step]
        elif isinstance(item, str):
            words.add(item)
        elif type(item) in (int, float):
            numbers.add(float(item))
    listed = " ".join(map(repr, sorted(numbers)))
    return Vocabulary(tuple(dict.fromkeys(names)), frozenset(words), listed)


def _inner(wrapper: Any) -> Any:
    """The function behind a callable that is not one itself, if it can be reached."""
    if isinstance(wrapper, Messenger):
        return wrapper.fn
    if isinstance(wrapper, partial | MethodType):
        return wrapper.func if isinstance(wrapper, partial) else wrapper.__func__
    method = type(wrapper).__call__
    return method if isinstance(method, FunctionType) else None
