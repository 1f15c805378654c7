"""The densities that read the block through predictors, and their slopes, for a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model.call import TRACING
from ...model.structure import Analysis
from ...tracing.compiled import compile_with_data
from ...tracing.program import Apply, Program, trace
from ..points import as_sites

# What compiling costs, in the entries that NumPy works through meanwhile.
_COMPILING, _COMPILING_AN_OPERATION = 1e8, 1e6


class BatchedLikelihood:
    """A function of the sampled sites and the joined predictors. The last axis is the batch."""

    def __init__(self, analysis: Analysis, sampled: Sequence[str], batch: int) -> None:
        program, shapes = analysis.likelihood.program, analysis.likelihood.predictors
        constants = {v: analysis.program.constants[v] for v in program.constants}
        sites = dict(zip(analysis.shapes, program.inputs, strict=False))
        inputs = [*(sites[name] for name in sampled), *program.inputs[len(sites) :]]
        self._program = replace(program, inputs=inputs, constants=constants).folded()
        self._shapes, self._batch = {str(v): shape for v, shape in shapes.items()}, batch
        self._example = (
            *(np.zeros((*analysis.shapes[name], batch)) for name in sampled),
            np.zeros((sum(map(prod, shapes.values())), batch)),
        )
        self.work = sum(v.aval.size for op in self._program.ops for v in op.eqn.outvars)
        self._compiled: Callable[..., Any] | None = None

    def expect(self, count: int) -> None:
        """Compile the function if that pays over so many further points."""
        cost = _COMPILING + _COMPILING_AN_OPERATION * len(self._program.ops)
        if self._compiled is None and count * self.work > cost:
            with TRACING:
                self._compiled = compile_with_data(self._many, *self._example)

    def __call__(self, values: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        """The log density, and its gradient in the predictors."""
        return self._in_batches(self._compiled or self._with_slopes, values, rows)

    def logs(
        self, values: Sequence[np.ndarray], rows: np.ndarray, apply: Apply | None = None
    ) -> np.ndarray:
        """The log density alone. With `apply`, by those steps in NumPy."""
        if self._compiled and not apply:
            return self(values, rows)[0]
        return self._in_batches(partial(self._without_slopes, apply=apply), values, rows)[0]

    def _in_batches(
        self, whole: Callable[..., Any], values: Sequence[np.ndarray], rows: np.ndarray
    ) -> list[np.ndarray]:
        count, parts = rows.shape[1], []
        if count == self._batch:
            return whole(*values, rows)
        for start in range(0, count, self._batch):
            chosen = np.minimum(np.arange(start, start + self._batch), count - 1)
            parts.append(whole(*(x.take(chosen, -1) for x in (*values, rows))))
        return [np.concatenate(x, -1)[..., :count] for x in zip(*parts, strict=True)]

    def _many(self, *given: Any) -> Any:
        def one(values: list[Any], rows: Any) -> Any:
            predictors = as_sites(rows, self._shapes).values()
            return sum(self._program.traced(*values, *predictors), jnp.zeros(()))

        return jax.vmap(jax.value_and_grad(one, 1), -1, -1)(list(given[:-1]), given[-1])

    @cached_property
    def _with_slopes(self) -> Program:
        with TRACING:
            return trace(self._many, *self._example)[0].folded()

    @cached_property
    def _without_slopes(self) -> Program:
        return self._with_slopes.only(self._with_slopes.outputs[:1])
