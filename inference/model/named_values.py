"""The numbers, text and arrays that a model's code names, other than its arguments.

A change in one of them may show only on new rows, where the fitted rows' density would not see it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from .bindings import is_library, is_library_namespace, outer_names, vocabulary

_QUICK_ENTRIES = 10_000  # of an array that is looked at for each streamed row
_MOST_VALUES = 10_000  # more than that are data and not settings
_SCALARS = int | float | str | None
_MODEL = "the model"
WRITTEN = "the numbers written in its code"  # their name among the values, which holds them as text


def named_values(model: Any) -> dict[str, Any]:
    """Each value under a name such as `settings['cap']`."""
    found: dict[str, Any] = {}
    for name, value in _everything(model):
        if name == WRITTEN:
            found[name] = " ".join(sorted({*found.get(name, "").split(), *value.split()}))
        elif _is_plain(value):
            found.setdefault(name, value)
    return found


def quick_look(model: Any) -> Callable[[], list[Any]] | None:
    """A function whose result differs once one of those values does.

    None if the model reaches something whose changes cannot be seen in microseconds.
    """

    def shown(value: Any) -> Any:
        if _is_array(value) and value.size <= _QUICK_ENTRIES:
            return np.asarray(value).tobytes()
        return repr(value) if isinstance(value, _SCALARS) else object()  # equal to nothing

    def look() -> list[Any]:
        return [shown(value) for _, value in _everything(model)]

    return look if look() == look() else None


def _everything(model: Any) -> Iterator[tuple[str, Any]]:
    """The plain values, and the objects of libraries, which are not looked into."""
    return islice(_reached(model, _MODEL, frozenset(), set()), _MOST_VALUES)


def _reached(
    value: Any, name: str, words: frozenset[str], seen: set[int]
) -> Iterator[tuple[str, Any]]:
    """`words` are the attributes and keys that the code on the way to `value` spells out."""
    if _is_plain(value):
        yield name, value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, FunctionType):
        code = value.__code__
        # The model itself may be given another name, or be an object that is called.
        owner = _MODEL if name.removesuffix(".__call__") == _MODEL else code.co_qualname
        parts = [
            (f"{code.co_freevars[n] if isinstance(n, int) else n} in {owner}", x)
            for n, x in outer_names(value)
        ]
        if not is_library(code.co_filename):
            words |= vocabulary(code).words
            defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            parts += [(f"the default {i} of {owner}", x) for i, x in enumerate(defaults)]
            yield WRITTEN, vocabulary(code).numbers
    elif isinstance(value, partial):
        parts = [(name, value.func), *((f"the bound {k}", x) for k, x in value.keywords.items())]
        parts += [(f"the bound argument {i}", x) for i, x in enumerate(value.args)]
    elif isinstance(value, MethodType):
        parts = [(name, value.__func__), (name, value.__self__)]
    elif isinstance(value, dict):
        keys = [key for key in value if key in words] or value
        parts = ((f"{name}[{key!r}]", value[key]) for key in keys)
    elif isinstance(value, list | tuple):
        parts = ((f"{name}[{i}]", x) for i, x in enumerate(value))
    elif isinstance(value, Messenger):
        parts = [(f"{name}.{key}", x) for key, x in vars(value).items() if key[0] != "_"]
    elif not is_library_namespace(value):
        kind = value if isinstance(value, type) else type(value)
        if is_library_namespace(kind) and not (callable(value) or isinstance(value, ModuleType)):
            yield name, value
        own = [vars(c) for c in reversed(kind.__mro__) if not is_library_namespace(c)]
        members = {
            k: x for space in (*own, getattr(value, "__dict__", {})) for k, x in space.items()
        }
        for member in (x for space in own for x in space.values()):
            words |= vocabulary(member.__code__).words if type(member) is FunctionType else set()
        wanted = words | {"__call__", "__wrapped__"}
        parts = [(f"{name}.{key}", x) for key, x in members.items() if key in wanted]
    for inner, part in parts:
        yield from _reached(part, inner, words, seen)


def _is_plain(value: Any) -> bool:
    return isinstance(value, _SCALARS) or _is_array(value)


def _is_array(value: Any) -> bool:
    kinds = np.ndarray | np.generic | jax.Array
    real = isinstance(value, kinds) and getattr(value.dtype, "kind", "key") in "fiub"
    return real and not isinstance(value, jax.core.Tracer)
