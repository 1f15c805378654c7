"""The densities that read the block through predictors, and their slopes, for a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model.call import TRACING
from ...model.structure import Analysis
from ...tracing.compiled import compile_with_data
from ...tracing.program import trace
from ..points import as_sites

# Entries of all the operations' results in one batch, past which compiling pays for itself.
_WORTH_COMPILING = 600_000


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
            [np.zeros((*analysis.shapes[name], batch)) for name in sampled],
            np.zeros((sum(map(prod, shapes.values())), batch)),
        )
        self.work = sum(v.aval.size for op in self._program.ops for v in op.eqn.outvars)

    def __call__(self, values: Sequence[np.ndarray], rows: np.ndarray) -> tuple[Any, Any]:
        """The log density, and its gradient in the predictors."""
        count, parts = rows.shape[1], []
        if count == self._batch:
            return self._evaluate(list(values), rows)
        for start in range(0, count, self._batch):
            chosen = np.minimum(np.arange(start, start + self._batch), count - 1)
            parts.append(self._evaluate([x[..., chosen] for x in values], rows.take(chosen, 1)))
        logs, slopes = (np.concatenate(x, -1)[..., :count] for x in zip(*parts, strict=True))
        return logs, slopes

    @cached_property
    def _evaluate(self) -> Callable[..., Any]:
        def one(values: list[Any], rows: Any) -> Any:
            predictors = as_sites(rows, self._shapes).values()
            return sum(self._program.traced(*values, *predictors), jnp.zeros(()))

        many = jax.vmap(jax.value_and_grad(one, 1), -1, -1)
        with TRACING:
            if self.work * self._batch > _WORTH_COMPILING:
                return compile_with_data(many, *self._example)
            program = trace(many, *self._example)[0].folded()
        return lambda values, rows: program(*values, rows)
