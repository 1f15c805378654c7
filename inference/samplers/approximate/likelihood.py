"""The densities that read the block through predictors, and their slopes, for a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...model.call import TRACING
from ...rows.joint import Joint
from ...tracing.compiled import compile_with_data
from ...tracing.distinct import taken, without_repeats
from ...tracing.program import Apply, Program, trace
from ...tracing.special import compiled_size
from ..points import as_sites

# What compiling costs, in the entries that NumPy works through meanwhile.
_COMPILING, _COMPILING_AN_OPERATION = 1e8, 5e5


class BatchedLikelihood:
    """A function of the sampled sites and the distinct predictors. The last axis is the batch."""

    def __init__(self, joint: Joint, batch: int) -> None:
        analysis, self._batch = joint.analysis, batch
        shapes = [*(analysis.shapes[name] for name in joint.sampled), (joint.predictors.height,)]
        self._example = [np.zeros((*shape, batch)) for shape in shapes]
        with TRACING:
            self._single = _with_slopes(joint, [np.zeros(shape) for shape in shapes])
        self.work = self._single.only(self._single.outputs[:1]).work
        self._compiled: Callable[..., Any] | None = None

    def expect(self, count: int) -> None:
        """Compile the function if that pays over so many further points."""
        cost = _COMPILING + _COMPILING_AN_OPERATION * compiled_size(op.eqn for op in self._single.ops)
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
        return jax.vmap(self._single.traced, -1, -1)(*given)

    @cached_property
    def _with_slopes(self) -> Program:
        with TRACING:
            return trace(self._many, *self._example)[0].folded()

    @cached_property
    def _without_slopes(self) -> Program:
        return self._with_slopes.only(self._with_slopes.outputs[:1])


def _with_slopes(joint: Joint, example: list[np.ndarray]) -> Program:
    """The log density and its gradient in the predictors, at one point."""
    analysis, program = joint.analysis, joint.analysis.likelihood.program
    constants = {v: analysis.program.constants[v] for v in program.constants}
    sites = dict(zip(analysis.shapes, program.inputs, strict=False))
    inputs = [*(sites[name] for name in joint.sampled), *program.inputs[len(sites) :]]
    program = replace(program, inputs=inputs, constants=constants).folded()
    shapes = {str(v): shape for v, shape in analysis.likelihood.predictors.items()}

    def log_density(*given: Any) -> Any:
        predictors = as_sites(taken(given[-1], joint.predictor_rows), shapes).values()
        return sum(program.traced(*given[:-1], *predictors), jnp.zeros(()))

    both = jax.value_and_grad(log_density, len(example) - 1)
    return without_repeats(trace(both, *example)[0], *example)
