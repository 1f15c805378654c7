"""Run a JAX function of one point over many points: in NumPy, and compiled once that pays."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from .compiled import Compiled, compile_with_data
from .distinct import without_repeats
from .program import Apply, Program, trace
from .special import compiled_size

ENTRIES = 2**19  # in a working array, which should stay in the cache
_BATCH = 256  # points; with more, Python's cost for each operation no longer counts
_FEWEST, _OUTWEIGHS = 8, 4
# Costs, in the entries that NumPy works through meanwhile.
_A_STEP, _COMPILING, _COMPILING_AN_OPERATION = 3000, 1e8, 5e5


class Repeated:
    """A program that runs in NumPy until that has cost as much as compiling it would.

    Work is counted and never timed, so a seed gives one result.
    """

    def __init__(self, program: Program, *example: np.ndarray) -> None:
        self.program, self._example = program, example
        self._cost = program.work + _A_STEP * program.steps
        size = compiled_size(op.eqn for op in program.operations())
        self._left = np.inf if program.is_narrow else _COMPILING + _COMPILING_AN_OPERATION * size
        self._compiled: Compiled | None = None

    def expect(self, runs: int) -> None:
        """Compile it now if that pays over so many further runs."""
        if self._compiled is None and runs * self._cost > self._left:
            self._compiled = compile_with_data(self.program.traced, *self._example)

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        self.expect(1)
        self._left -= self._cost
        return (self._compiled or self.program)(*arguments)


class Batched:
    """A JAX function of one point, run over a bounded number of points at a time."""

    def __init__(
        self, function: Callable[..., Any], *example: np.ndarray, most: int = _BATCH
    ) -> None:
        self.single = without_repeats(trace(function, *example)[0], *example)
        sizes = (v.aval.size for op in self.single.ops for v in op.eqn.outvars)
        self.width = max(max(sizes, default=1), 1)  # the entries of one point's largest array
        # A short batch is filled up, so it holds no more points than outweigh Python's cost.
        enough = max(
            _OUTWEIGHS * _A_STEP * (self.single.steps + 1) // (self.single.work + 1), _FEWEST
        )
        self._size = min(max(4 * ENTRIES // self.width, 1), enough, most)
        self._example = example

    @cached_property
    def _many(self) -> Repeated:
        shapes = [np.zeros((self._size, *np.shape(x))) for x in self._example]
        return Repeated(trace(jax.vmap(self.single.traced), *shapes)[0].folded(), *shapes)

    def __call__(
        self, *points: np.ndarray, apply: Apply | None = None
    ) -> Iterator[list[np.ndarray]]:
        """The results, a batch at a time. With `apply`, by those steps in NumPy."""
        count = len(points[0])
        many = partial(self._many.program, apply=apply) if apply else self._many
        for start in range(0, count, self._size):
            chosen = np.minimum(np.arange(start, start + self._size), count - 1)
            yield [x[: count - start] for x in many(*(x[chosen] for x in points))]
