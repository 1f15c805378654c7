"""Dask arrays and DataFrames among a model's arguments, as aligned batches of rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from .arguments import join, take

_FAN_IN = 8


def is_lazy(value: Any) -> bool:
    return hasattr(value, "__dask_graph__") and hasattr(value, "to_delayed")


class Partitions:
    """The arguments of one call, a partition at a time."""

    def __init__(self, args: tuple, kwargs: Mapping[str, Any]) -> None:
        import dask.array as da

        given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        lazy = {place: value for place, value in given.items() if is_lazy(value)}
        lead = next(iter(lazy.values()))
        self.lengths = (
            lead.chunks[0] if isinstance(lead, da.Array) else (np.nan,) * lead.npartitions
        )
        self.width = max(value.shape[1] if value.ndim > 1 else 1 for value in lazy.values())
        total = sum(self.lengths)
        for place, value in given.items():
            if isinstance(value, np.ndarray) and value.shape[:1] == (total,) != (self.width,):
                lazy[place] = da.from_array(value)
        self._fixed = {place: value for place, value in given.items() if place not in lazy}
        self._parts = {}
        for place, value in lazy.items():
            if isinstance(value, da.Array):
                rows = {0: self.lengths} if value.shape[0] == total else {}
                value = value.rechunk(rows | dict.fromkeys(range(1, value.ndim), -1))
                self._parts[place] = list(value.to_delayed(optimize_graph=False).ravel())
            else:
                self._parts[place] = value.to_delayed(optimize_graph=False)  # keeps the partitions
            if len(self._parts[place]) != len(self.lengths):
                raise ValueError(
                    f"argument {place!r} has {len(self._parts[place])} partitions and the first "
                    f"Dask argument has {len(self.lengths)}. Give them the same rows in the same "
                    "partitions."
                )

    @classmethod
    def among(cls, args: tuple, kwargs: Mapping[str, Any]) -> Partitions | None:
        return cls(args, kwargs) if any(map(is_lazy, (*args, *kwargs.values()))) else None

    def head(self, rows: int) -> dict[int | str, Any]:
        """The first rows of the lazy arguments, however they are partitioned."""
        import dask

        found: dict[int | str, Any] = {}
        for number in range(len(self.lengths)):
            wanted = rows - (len(next(iter(found.values()))) if found else 0)
            if wanted <= 0:
                break
            cut = dask.delayed(_first_rows)
            (part,) = dask.compute(
                {p: cut(parts[number], wanted) for p, parts in self._parts.items()}
            )
            found = {
                p: join(found[p], x) if found and len(found[p]) else x for p, x in part.items()
            }
        return found

    def arguments(self, rows: Mapping[int | str, Any]) -> tuple[tuple, dict[str, Any]]:
        return _arguments(self._fixed, rows)

    def map(self, function: Callable[[int, tuple, dict[str, Any]], Any]) -> list[Any]:
        """`function(number, args, kwargs)` for each partition, delayed. Errors name theirs."""
        import dask

        job = dask.delayed(
            [partial(_on_partition, function, self._fixed, list(self._parts))], traverse=False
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


def _arguments(fixed: Mapping, rows: Mapping) -> tuple[tuple, dict[str, Any]]:
    given = {**fixed, **rows}
    positions = sorted(place for place in given if isinstance(place, int))
    return tuple(given.pop(place) for place in positions), given


def _run(job: list[Callable[..., Any]], number: int, *parts: Any) -> Any:
    return job[0](number, *parts)


def _on_partition(
    function: Callable[..., Any], fixed: Mapping, places: list, number: int, *parts: Any
) -> Any:
    try:
        return function(number, *_arguments(fixed, dict(zip(places, parts, strict=True))))
    except (ValueError, IndexError, TypeError) as error:
        raise ValueError(f"in partition {number}, {error}") from error


def _merged(merge: Callable[[Any, Any], Any], results: list[Any]) -> Any:
    present = [result for result in results if result is not None]
    return reduce(merge, present) if present else None
