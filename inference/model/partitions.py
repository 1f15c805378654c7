"""Dask arrays and DataFrames among a model's arguments, as aligned batches of rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from ppl_models.frames import is_xarray

from .arguments import Argument, assembled, by_name, cleaned, join, take
from .containers import Key, is_lazy, is_one_array, label

_FAN_IN = 8  # results in one merge: few enough to hold at once, and the tree stays shallow


class Partitions:
    """The arguments of one call, a partition at a time.

    An argument in memory is cut into the same partitions if it has as many rows as a Dask array.
    """

    def __init__(self, args: tuple, kwargs: Mapping[str, Any]) -> None:
        import dask
        import dask.array as da

        given: dict[Key, Argument] = {}
        for key, (value, within) in by_name((), args, kwargs).items():
            if is_xarray(value):
                given |= cleaned(key, value, within, keep_labels=True, guard=False)
            else:
                given[key] = Argument(value, within=within)
        lazy = {key: a.value for key, a in given.items() if is_lazy(a.value)}
        lead = next(iter(lazy.values()))
        self.lengths = (
            lead.chunks[0] if isinstance(lead, da.Array) else (np.nan,) * lead.npartitions
        )
        self.width = max(value.shape[1] if value.ndim > 1 else 1 for value in lazy.values())
        total, self._parts = sum(self.lengths), {}
        for key, argument in given.items():
            value = argument.value
            if key in lazy or total == self.width:
                continue
            if isinstance(value, jax.Array) or is_one_array(value):
                argument = replace(argument, value=np.asarray(value))
            if argument.shape[:1] != (total,):
                continue
            given[key] = replace(argument, in_jax=isinstance(value, jax.Array))
            if isinstance(argument.value, np.ndarray) and argument.value.dtype != object:
                lazy[key] = da.from_array(argument.value)
            else:
                ends = np.cumsum(self.lengths)
                whole = dask.delayed(argument, traverse=False)
                cut = dask.delayed(_rows_between)
                self._parts[key] = [
                    cut(whole, end - n, end) for n, end in zip(self.lengths, ends, strict=True)
                ]
        for key, value in lazy.items():
            if isinstance(value, da.Array):
                rows = {0: self.lengths} if value.shape[0] == total else {}
                value = value.rechunk(rows | dict.fromkeys(range(1, value.ndim), -1))
                self._parts[key] = list(value.to_delayed(optimize_graph=False).ravel())
            else:
                self._parts[key] = value.to_delayed(optimize_graph=False)  # keeps the partitions
            if len(self._parts[key]) != len(self.lengths):
                raise ValueError(
                    f"{label(key)} has {len(self._parts[key])} partitions and the first Dask "
                    f"argument has {len(self.lengths)}. Give them the same rows in the same "
                    "partitions."
                )
        empty = {key: replace(given[key], value=None, index=None) for key in self._parts}
        self._arguments = partial(_arguments, len(args), given | empty)

    @classmethod
    def among(cls, args: tuple, kwargs: Mapping[str, Any]) -> Partitions | None:
        """The partitions, if a Dask collection is among the arguments or inside one."""
        lazy = any(is_lazy(value) for value, _ in by_name((), args, kwargs).values())
        return cls(args, kwargs) if lazy else None

    def head(self, rows: int) -> dict[Key, Any]:
        """The first rows of the lazy arguments, however they are partitioned."""
        import dask

        found: dict[Key, Any] = {}
        for number in range(len(self.lengths)):
            wanted = rows - (len(next(iter(found.values()))) if found else 0)
            if wanted <= 0:
                break
            cut = dask.delayed(_first_rows)
            heads = dask.compute(*(cut(parts[number], wanted) for parts in self._parts.values()))
            found = {
                key: join(found[key], x) if found and len(found[key]) else x
                for key, x in zip(self._parts, heads, strict=True)
            }
        return found

    def arguments(self, rows: Mapping[Key, Any]) -> tuple[tuple, dict[str, Any]]:
        """The model's arguments, with these rows in place of the lazy ones."""
        return self._arguments(rows)

    def map(self, function: Callable[[int, tuple, dict[str, Any]], Any]) -> list[Any]:
        """`function(number, args, kwargs)` for each partition, delayed. Errors name theirs."""
        import dask

        job = dask.delayed(
            [partial(_on_partition, function, self._arguments, list(self._parts))], traverse=False
        )
        run = dask.delayed(_run)
        return [
            run(job, n, *parts) for n, parts in enumerate(zip(*self._parts.values(), strict=True))
        ]

    def reduce(self, function: Callable[..., Any], merge: Callable[[Any, Any], Any]) -> Any:
        """The results of `function` that are not None, merged in a tree."""
        return in_a_tree(self.map(function), partial(_merged, merge))


def in_a_tree(parts: list[Any], merge: Callable[[list[Any]], Any]) -> Any:
    """Compute delayed parts, merging a few at a time so that they never all exist at once."""
    import dask

    while len(parts) > 1:
        parts = [dask.delayed(merge)(parts[s : s + _FAN_IN]) for s in range(0, len(parts), _FAN_IN)]
    return parts[0].compute(optimize_graph=False)


def _first_rows(value: Any, rows: int) -> Any:
    return take(value, np.arange(min(rows, len(value))))


def _rows_between(argument: Argument, start: int, end: int) -> Any:
    return take(argument.value, np.arange(start, end))


def _arguments(
    positional: int, given: Mapping[Key, Argument], rows: Mapping[Key, Any]
) -> tuple[tuple, dict[str, Any]]:
    filled = {key: replace(given[key], value=value) for key, value in rows.items()}
    args, kwargs = assembled((), positional, {**given, **filled})
    return tuple(args), kwargs


def _run(job: list[Callable[..., Any]], number: int, *parts: Any) -> Any:
    return job[0](number, *parts)


def _on_partition(
    function: Callable[..., Any],
    arguments: Callable[..., Any],
    keys: list,
    number: int,
    *parts: Any,
) -> Any:
    try:
        return function(number, *arguments(dict(zip(keys, parts, strict=True))))
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(f"in partition {number}, {error}") from error


def _merged(merge: Callable[[Any, Any], Any], results: list[Any]) -> Any:
    present = [result for result in results if result is not None]
    return reduce(merge, present) if present else None
