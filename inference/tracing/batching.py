"""Run a JAX function of one point in NumPy over many points, without compiling it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from .distinct import without_repeats
from .program import Apply, Program, trace

ENTRIES = 2**19  # in a working array, which should stay in the cache
_BATCH = 256  # points; with more, Python's cost for each operation no longer counts


class Batched:
    """A JAX function of one point, run in NumPy over a bounded number of points at a time."""

    def __init__(
        self, function: Callable[..., Any], *example: np.ndarray, most: int = _BATCH
    ) -> None:
        self.single = without_repeats(trace(function, *example)[0], *example)
        sizes = (v.aval.size for op in self.single.ops for v in op.eqn.outvars)
        self.width = max(max(sizes, default=1), 1)  # the entries of one point's largest array
        self._size = min(max(4 * ENTRIES // self.width, 1), most)
        self._example = example

    @cached_property
    def _many(self) -> Program:
        shapes = [np.zeros((self._size, *np.shape(x))) for x in self._example]
        return trace(jax.vmap(self.single.traced), *shapes)[0].folded()

    def __call__(
        self, *points: np.ndarray, apply: Apply | None = None
    ) -> Iterator[list[np.ndarray]]:
        count = len(points[0])
        for start in range(0, count, self._size):
            chosen = np.minimum(np.arange(start, start + self._size), count - 1)
            yield [
                x[: count - start] for x in self._many(*(x[chosen] for x in points), apply=apply)
            ]
