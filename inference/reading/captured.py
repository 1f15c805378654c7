"""A quick look at what a model closes over, so that a stream notices a change at once.

No result depends on it. A kept trace is that of the fitted model, whatever this overlooks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from .bindings import LIBRARIES, outer_names


class _UnknownError(Exception):
    """The model reaches an object whose changes cannot be seen cheaply."""


def captured(model: Any) -> Callable[[], list[Any]] | None:
    """A function whose result changes when the model's surroundings do, if there can be one."""

    def state() -> list[Any]:
        found: list[Any] = []
        try:
            _visit(model, found, set())
        except _UnknownError:
            found.append(object())  # equal to nothing
        return found

    return state if state() == state() else None


def _visit(value: Any, found: list[Any], seen: set[int]) -> None:
    if isinstance(value, FunctionType):
        found.append(value)
        if id(value) in seen:
            return
        seen.add(id(value))
        reached = [item for _, item in outer_names(value)]
        if not value.__code__.co_filename.startswith(LIBRARIES):
            reached += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    elif isinstance(value, int | float | str | None):
        return found.append(value)
    elif isinstance(value, ModuleType | type):
        module = value if isinstance(value, ModuleType) else __import__(value.__module__)
        if not (getattr(module, "__file__", None) or LIBRARIES[0]).startswith(LIBRARIES):
            raise _UnknownError
        return None
    elif isinstance(value, np.ndarray | np.generic | jax.Array) and value.size <= 10_000:
        return found.append((value.shape, np.asarray(value).tobytes()))
    elif isinstance(value, partial):
        reached = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, Messenger | dict):
        reached = list((value if isinstance(value, dict) else vars(value)).values())
    elif isinstance(value, tuple | list):
        reached = list(value)
    else:
        raise _UnknownError
    for item in reached:
        _visit(item, found, seen)
