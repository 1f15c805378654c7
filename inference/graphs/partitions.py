"""Signals in Dask arrays and DataFrames, which never exist whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_models.signals import read_rows

from ..model.containers import is_lazy
from ..model.partitions import Partitions, in_a_tree
from .summary import Summary, merge, summarize

MAX_KEPT = 100_000_000  # entries (800 MB) in the rows with gaps, which cannot be reduced


def summarize_partitions(signals: Any) -> Summary:
    """Summarize each partition, and merge in a tree.

    `Partitions.reduce` merges two at a time, which would factor the same rows again and again.
    """
    partitions = Partitions((signals if _is_frame(signals) else _by_rows(signals),), {})
    return in_a_tree(partitions.map(_summarize), _merge)


def map_rows(signals: Any, function: Callable[[np.ndarray], np.ndarray]) -> Any:
    """`function` of the readings. For Dask it is applied lazily, a partition at a time."""
    if not is_lazy(signals):
        return function(signals)
    blocks = signals.astype(float).to_dask_array() if _is_frame(signals) else _by_rows(signals)
    return blocks.map_blocks(_apply, function, dtype=float, meta=np.zeros((0, 0)))


def _is_frame(signals: Any) -> bool:
    return hasattr(signals, "columns")


def _by_rows(signals: Any) -> Any:
    """A Dask array in chunks of whole rows, and of fewer rows if its columns were split."""
    return signals if signals.numblocks[1] == 1 else signals.rechunk({0: "auto", 1: -1})


def _apply(block: Any, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return function(read_rows(block)[0])


def _summarize(number: int, args: tuple, kwargs: dict[str, Any]) -> Summary:
    return summarize(*read_rows(*args))


def _merge(parts: list[Summary]) -> Summary:
    if any(part.nodes != parts[0].nodes for part in parts):
        raise ValueError("The partitions of signals differ in their columns. Select the same ones.")
    if sum(part.gappy.size for part in parts) > MAX_KEPT:
        raise ValueError(
            f"The rows of signals that have gaps hold over {MAX_KEPT:,} readings, and must fit in "
            "memory. Drop some of them, for example with .dropna()."
        )
    return merge(parts)
