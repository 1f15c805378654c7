"""Name a model's arguments, and turn the data among them into clean arrays."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from numbers import Number
from typing import Any

import jax
import numpy as np
from scipy import sparse

from ppl_models.frames import as_array, frame_labels, is_frame
from ppl_models.sparse import SparseDesign

RESERVED = ("seed", "draws", "chains", "progress")
COPY_LIMIT = 2**19  # entries; a larger array is borrowed, and guarded by a checksum


@dataclass(frozen=True, eq=False)
class Argument:
    """One argument, or one entry of a dict argument."""

    value: Any
    columns: list[Any] | None = None
    index: np.ndarray | None = None
    in_jax: bool = False  # the model was given a JAX array, and may index it with traced values
    checksum: tuple[int, int] | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array, frame or sparse matrix; () for anything else."""
        value = self.value
        known = isinstance(value, np.ndarray) or sparse.issparse(value) or is_frame(value)
        return tuple(value.shape) if known else ()

    def for_model(self) -> Any:
        if not isinstance(self.value, np.ndarray):
            return self.value
        # JAX remembers an array's precision by its identity, so each run gets its own view.
        if not self.in_jax:
            return self.value.view()
        with jax.core.eval_context():
            return jax.device_put(self.value.view())

    def unchanged(self) -> bool:
        return self.checksum is None or self.checksum == _checksum(self.value)


Key = str | tuple[str, Any]  # a parameter's name, with the key for an entry of a dict


def label(key: Key) -> str:
    return key if isinstance(key, str) else f"{key[0]}[{key[1]!r}]"


def positional_names(model: Callable[..., Any]) -> tuple[str, ...]:
    """The model's positional parameters. Refuses one that a backend's keyword would shadow."""
    if not callable(model):
        raise TypeError(
            f"the first argument must be the model function, not {type(model).__name__}: "
            "call backend(model, *data)"
        )
    parameters = inspect.signature(model).parameters
    bound = getattr(model, "keywords", {})
    for name in RESERVED:
        if name in parameters and name not in bound:
            raise TypeError(
                f"the model has a parameter named {name!r}, which is the backend's own keyword. "
                f"Rename it, or fix its value with functools.partial(model, {name}=...)."
            )
    return tuple(p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)


def by_name(
    names: tuple[str, ...], args: tuple, kwargs: Mapping[str, Any], whole: Container[Key] = ()
) -> dict[Key, Any]:
    """The arguments under their names, with dicts opened one level unless named in `whole`."""
    given = {names[i] if i < len(names) else f"argument {i}": a for i, a in enumerate(args)}
    if twice := given.keys() & kwargs.keys():
        raise TypeError(f"the model got {twice.pop()!r} both by position and by name")
    flat: dict[Key, Any] = {}
    for name, value in (given | dict(kwargs)).items():
        if type(value) is dict and value and name not in whole:
            flat.update({(name, key): entry for key, entry in value.items()})
        else:
            flat[name] = value
    return flat


def assembled(
    names: tuple[str, ...], positional: int, arguments: Mapping[Key, Argument]
) -> tuple[list[Any], dict[str, Any]]:
    """The model's positional and keyword arguments: the way back from `by_name`."""
    named: dict[str, Any] = {}
    for key, argument in arguments.items():
        value = argument.for_model()
        if isinstance(key, str):
            named[key] = value
        else:
            named.setdefault(key[0], {})[key[1]] = value
    order = [*names, *(f"argument {i}" for i in range(len(names), positional))]
    return [named.pop(name) for name in order[:positional]], named


def clean(key: Key, value: Any, *, keep_frames: bool = False, guard: bool = True) -> Argument:
    """A private float64, int64 or boolean form of array-like data; anything else as it is.

    Without `guard`, a large array gets no checksum.
    """
    if type(value) is np.ndarray and value.dtype == np.float64 and value.size <= COPY_LIMIT:
        return Argument(value.copy())
    if sparse.issparse(value):
        return Argument(SparseDesign(value, dtype=np.float64, copy=True))
    if is_frame(value):
        if keep_frames:
            return Argument(_frame(value).clone().to_native(), *frame_labels(value))
    elif not _is_numeric(value):
        return Argument(value)
    array, columns, index = as_array(value, label(key), keep_integers=True)
    in_jax = isinstance(value, jax.Array)
    if array.size <= COPY_LIMIT or array.dtype == bool:
        return Argument(array.copy(), columns, index, in_jax)
    return Argument(array.view(), columns, index, in_jax, _checksum(array) if guard else None)


def require_aligned(arguments: Mapping[Key, Argument]) -> None:
    """Refuse two pandas objects that have the same labels in different orders."""
    labelled = [
        (key, what, labels)
        for key, a in arguments.items()
        if a.index is not None and isinstance(a.value, np.ndarray)
        for what, labels in [("row", a.index), ("column", a.columns)]
        if labels is not None
    ]
    for (one, what, first), (other, _, second) in combinations(labelled, 2):
        differ = one != other and len(first) == len(second) and not np.array_equal(first, second)
        if differ and set(first) == set(second):
            raise ValueError(
                f"{label(one)} and {label(other)} have different {what} labels: the same ones, in "
                "another order. Align them with .loc, or pass .to_numpy() to match by position."
            )


def take(value: Any, index: np.ndarray, axis: int = 0) -> Any:
    """Rows or columns of an array, a sparse matrix or a frame."""
    where = (slice(None),) * axis + (index,)
    if is_frame(value):
        return _frame(value)[where if axis else index].to_native()
    return value[where]


def join(first: Any, second: Any, axis: int = 0) -> Any:
    """The rows of `first`, then those of `second`."""
    if is_frame(first):
        import narwhals as nw

        a, b = _frame(first), _frame(second)
        if isinstance(a, nw.Series):
            return nw.concat([a.to_frame(), b.alias(a.name).to_frame()])[:, 0].to_native()
        shared = [column for column in b.columns if column in a.columns]
        return nw.concat([a[:, shared], b[:, shared]]).to_native()
    if sparse.issparse(first) or sparse.issparse(second):
        stack = sparse.hstack if axis else sparse.vstack
        return SparseDesign(stack([sparse.csr_array(first), sparse.csr_array(second)]))
    return np.concatenate([first, second], axis)


def _frame(value: Any) -> Any:
    import narwhals as nw

    return nw.from_native(value, eager_only=True, allow_series=True)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    if isinstance(value, np.ndarray):
        if value.dtype != object:
            return value.dtype.kind in "fiub"
        value = list(value.flat[:1])
    if not isinstance(value, list):
        return False
    if len({entry.shape for entry in value if isinstance(entry, np.ndarray)}) > 1:
        return False  # one array for each group, which the model loops over
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.bool_ | np.ndarray | list | None)


def _checksum(array: np.ndarray) -> tuple[int, int]:
    """The wrapping sum of all bit patterns, and a hash of spaced rows, which sees their order."""
    spaced = array[:: max(1, len(array) // 64)]
    return int(array.view(np.uint64).sum()), zlib.crc32(spaced.tobytes())
