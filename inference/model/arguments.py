"""Name a model's arguments, and turn the data among them into clean arrays."""

import inspect
import zlib
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import jax
import numpy as np
from scipy import sparse

from ppl_models.frames import as_array, frame_labels, is_frame, is_pandas_column, is_xarray
from ppl_models.sparse import SparseDesign

from .containers import (
    Key,
    Within,
    holds_arrays,
    is_lazy,
    is_one_array,
    label,
    opened,
    path,
    rebuilt,
)
from .named_axes import Axes, variables

RESERVED = ("seed", "draws", "chains", "progress")  # the backends' own keywords
COPY_LIMIT = 2**19  # entries; a larger array is borrowed, and guarded by a checksum
_HASHED_ROWS = 64  # enough to see a shuffle or a sort, at no cost beside the sum
SEQUENCES = (list, tuple, range)  # left as they are, but they may have one entry a row
_SCALARS = (float, int, str, np.generic, type(None))
_PLAIN = (np.ndarray, *_SCALARS)


@dataclass(frozen=True, eq=False)
class Argument:
    """One argument, or one entry of a container among the arguments."""

    value: Any
    columns: list[Any] | None = None
    index: np.ndarray | None = None
    in_jax: bool = False  # the model was given a JAX array, and may index it with traced values
    checksum: tuple[int, int] | None = field(default=None, repr=False)
    within: Within = ()  # for an entry of a plain dict, this may be empty too
    axes: Axes | None = None  # for an array that came in a DataArray or a Dataset

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array, a frame, a sparse matrix or a sequence; () for anything else."""
        value = self.value
        if isinstance(value, np.ndarray):
            return value.shape
        if type(value) in SEQUENCES:
            return (len(value),)
        known = sparse.issparse(value) or is_frame(value) or is_pandas_column(value)
        return tuple(value.shape) if known else ()

    def for_model(self) -> Any:
        """The value in the form in which the model receives it."""
        value = self.value
        if isinstance(value, np.ndarray):
            # JAX remembers an array's precision by its identity, so each run gets its own view.
            value = value.view()
            if self.in_jax:
                with jax.core.eval_context():
                    value = jax.device_put(value)
        return value if self.axes is None else self.axes.around(value)

    def unchanged(self) -> bool:
        """Whether a borrowed array still has its checksum. A copied one cannot change."""
        return self.checksum is None or self.checksum == _checksum(self.value)


def positional_names(model: Callable[..., Any]) -> tuple[str, ...]:
    """The model's positional parameters. Refuses one that a backend's keyword would shadow."""
    if not callable(model):
        raise TypeError(
            f"the first argument must be the model function, not {type(model).__name__}: "
            "call backend(model, *data)"
        )
    # An annotation may name a type that is imported only for a type checker.
    parameters = inspect.signature(model, annotation_format=Format.FORWARDREF).parameters
    bound = getattr(model, "keywords", {})
    for name in RESERVED:
        if name in parameters and name not in bound:
            raise TypeError(
                f"the model has a parameter named {name!r}, which is the backend's own keyword. "
                f"Rename it, or fix its value with functools.partial(model, {name}=...)."
            )
    return tuple(p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)


def by_name(
    names: tuple[str, ...],
    args: tuple,
    kwargs: Mapping[str, Any],
    opens: Mapping[Key, bool] | None = None,
    *,
    stack_mixed: bool = False,
) -> dict[Key, tuple[Any, Within]]:
    """The arguments by key, each with its containers, and as yet unchanged.

    A dict is opened, and so is any other container that holds arrays, except where `opens` decides.
    With `stack_mixed`, a list of equally long arrays is one array whatever their types.
    """
    given = {names[i] if i < len(names) else f"argument {i}": a for i, a in enumerate(args)}
    if twice := given.keys() & kwargs.keys():
        raise TypeError(f"the model got {twice.pop()!r} both by position and by name")
    flat: dict[Key, tuple[Any, Within]] = {}
    for name, value in (given | dict(kwargs)).items():
        if isinstance(value, _PLAIN):
            flat[name] = value, ()
        else:
            flat.update(_entries(name, value, (), opens or {}, stack_mixed))
    return flat


def _entries(
    key: Key,
    value: Any,
    within: Within,
    opens: Mapping[Key, bool],
    stack_mixed: bool,
    around: tuple[int, ...] = (),
) -> Iterator[tuple[Key, tuple[Any, Within]]]:
    wanted = opens.get(key)
    if wanted is None and type(value) is dict and not within:
        wanted = True
    elif wanted is None:
        wanted = not is_one_array(value, mixed=stack_mixed) and holds_arrays(value, around)
    found = opened(value) if wanted and id(value) not in around else None
    if not found or not found[1]:
        yield key, (value, within)
        return
    within, around = (*within, found[0]), (*around, id(value))
    for step, entry in found[1].items():
        yield from _entries((*path(key), step), entry, within, opens, stack_mixed, around)


def assembled(
    names: tuple[str, ...], positional: int, arguments: Mapping[Key, Argument]
) -> tuple[list[Any], dict[str, Any]]:
    """The model's positional and keyword arguments. This undoes `by_name`."""
    named = rebuilt((key, a.within, a.for_model()) for key, a in arguments.items())
    return [named.pop(name) for name in in_order(names, positional)], named


def in_order(names: tuple[str, ...], count: int) -> list[str]:
    """The names of the first `count` positional arguments."""
    return [*names[:count], *(f"argument {i}" for i in range(len(names), count))]


def cleaned(
    key: Key, value: Any, within: Within = (), *, keep_labels: bool = False, guard: bool = True
) -> dict[Key, Argument]:
    """A private float64, int64 or boolean form of array-like data; anything else as it is.

    An xarray object gives one entry for each array in it.

    Args:
        keep_labels: whether the model gets frames and xarray objects, and not their arrays.
        guard: whether an array that is too large to copy gets a checksum.
    """
    if type(value) is np.ndarray and value.dtype == np.float64 and value.size <= COPY_LIMIT:
        return {key: Argument(value.copy(), within=within)}
    if isinstance(value, _SCALARS):
        return {key: Argument(value, within=within)}
    if not is_xarray(value):
        argument = _clean(key, value.compute() if is_lazy(value) else value, keep_labels, guard)
        return {key: replace(argument, within=within) if within else argument}
    found = {}
    for own, containers, array, index, axes in variables(key, value, within, kept=keep_labels):
        named = array.ndim == 2 and axes.labels[0] is not None
        found[own] = replace(
            _clean(own, array, False, guard),
            columns=axes.labels[0].tolist() if named else None,  # type: ignore[union-attr]
            index=index,
            within=containers,
            axes=axes,
        )
    return found


def _clean(key: Key, value: Any, keep_frames: bool, guard: bool) -> Argument:
    if sparse.issparse(value):
        return Argument(SparseDesign(value, dtype=np.float64, copy=True))
    if is_frame(value):
        if keep_frames:
            frame = as_frame(value)
            own = frame.clone() if len(frame.shape) > 1 else frame[np.arange(len(frame))]
            return Argument(own.to_native(), *frame_labels(value))
    elif not _is_numeric(value):
        mutable = type(value) in (list, np.ndarray) or is_pandas_column(value)
        return Argument(value.copy() if mutable else value)
    array, columns, index = as_array(value, label(key), keep_integers=True)
    in_jax = isinstance(value, jax.Array)
    if array.size <= COPY_LIMIT or array.dtype == bool:
        return Argument(array.copy(), columns, index, in_jax)
    return Argument(array.view(), columns, index, in_jax, _checksum(array) if guard else None)


def take(value: Any, index: np.ndarray, axis: int = 0) -> Any:
    """Rows or columns of an array, a sparse matrix, a frame or a sequence."""
    if type(value) in SEQUENCES:
        return (tuple if type(value) is tuple else list)(value[i] for i in index)
    where = (slice(None),) * axis + (index,)
    if is_frame(value):
        return as_frame(value)[where if axis else index].to_native()
    return value[where if axis else index]


def join(first: Any, second: Any, axis: int = 0) -> Any:
    """The rows of `first`, then those of `second`."""
    if is_frame(first) and is_frame(second):
        import narwhals as nw

        a, b = as_frame(first), as_frame(second)
        if isinstance(a, nw.Series):
            return _stacked(a.to_frame(), b.alias(a.name).to_frame())[:, 0].to_native()
        return _stacked(a, b).to_native()
    if sparse.issparse(first) or sparse.issparse(second):
        stack = sparse.hstack if axis else sparse.vstack
        return SparseDesign(stack([sparse.csr_array(first), sparse.csr_array(second)]))
    if type(first) in SEQUENCES:
        return (tuple if type(first) is tuple else list)((*first, *second))
    if is_pandas_column(first):
        import pandas as pd

        both = pd.concat([pd.Series(first), pd.Series(second)]).array
        return pd.Index(both) if isinstance(first, pd.Index) else both
    return np.concatenate([first, second], axis)


def _stacked(first: Any, second: Any) -> Any:
    """The columns that two frames share, with the rows of both."""
    import narwhals as nw

    shared = [column for column in second.columns if column in first.columns]
    frames = [f[:, [f.columns.index(column) for column in shared]] for f in (first, second)]
    if not first.implementation.is_pandas_like():  # which finds a common type by itself
        for name in shared:
            types = [frame.schema[name] for frame in frames]
            if types[0] != types[1]:
                common = next((t for t in types if t != nw.Unknown), types[0])  # not all nulls
                if all(t.is_numeric() for t in types):
                    common = nw.Int64 if all(t.is_integer() for t in types) else nw.Float64
                frames = [frame.with_columns(frame[name].cast(common)) for frame in frames]
    return nw.concat(frames)


def equal(first: Argument, second: Argument) -> bool:
    """Whether two arguments are known to hold the same values."""
    a, b = first.value, second.value
    if a is b or type(a) is not type(b) or first.shape != second.shape:
        return a is b
    if isinstance(a, np.ndarray) and a.dtype != object:
        return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
    if isinstance(a, np.ndarray) or type(a) in SEQUENCES:
        pairs = zip(*((x.flat if isinstance(x, np.ndarray) else x) for x in (a, b)), strict=True)
        return all(x is y or (isinstance(x, Number | str) and (x == y) is True) for x, y in pairs)
    if sparse.issparse(a):
        return not (a != b).sum()
    return a.equals(b) if first.shape else isinstance(a, Number | str) and bool(a == b)


def as_frame(value: Any) -> Any:
    """A DataFrame or a Series of any library, behind narwhals' interface."""
    import narwhals as nw

    return nw.from_native(value, eager_only=True, allow_series=True)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    if not isinstance(value, np.ndarray):
        return is_one_array(value, mixed=True)
    if value.dtype != object:
        return value.dtype.kind in "fiub"
    return is_one_array(list(value.flat[:1])) and not isinstance(next(value.flat, None), tuple)


def _checksum(array: np.ndarray) -> tuple[int, int]:
    """The wrapping sum of all bit patterns, and a hash of spaced rows, which sees their order."""
    spaced = array[:: max(1, len(array) // _HASHED_ROWS)]
    return int(array.view(np.uint64).sum()), zlib.crc32(spaced.tobytes())
