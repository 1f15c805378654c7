"""The densities that read the block through predictors, and their slopes, for a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...rows.joint import Joint
from ...tracing.batching import Repeated
from ...tracing.distinct import taken, without_repeats
from ...tracing.program import Apply, Program, trace
from ..points import as_sites


class BatchedLikelihood:
    """A function of the sampled sites and the distinct predictors. The last axis is the batch."""

    def __init__(self, joint: Joint, batch: int) -> None:
        analysis, self._batch = joint.analysis, batch
        shapes = [*(analysis.shapes[name] for name in joint.sampled), (joint.predictors.height,)]
        example = [np.zeros((*shape, batch)) for shape in shapes]
        single = _with_slopes(joint, [np.zeros(shape) for shape in shapes])
        self.work = single.only(single.outputs[:1]).work
        many = trace(jax.vmap(single.traced, -1, -1), *example)[0].folded()
        self._logs, self._both, self._by_terms = (
            Repeated(many.only(many.outputs[part]), *example)
            for part in (slice(1), slice(2), slice(1, 3))
        )

    def expect(self, count: int, *, slopes: bool) -> None:
        """Compile the function if that pays over so many further points."""
        (self._both if slopes else self._logs).expect(count // self._batch)

    def __call__(self, values: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        """The log density, and its gradient in the predictors."""
        return self._in_batches(self._both, values, rows)

    def slopes_by_terms(self, values: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        """The gradient, and for each predictor the number of its rows whose slope is not zero."""
        return self._in_batches(self._by_terms, values, rows)

    def logs(
        self, values: Sequence[np.ndarray], rows: np.ndarray, apply: Apply | None = None
    ) -> np.ndarray:
        """The log density alone. With `apply`, by those steps in NumPy."""
        whole = partial(self._logs.program, apply=apply) if apply else self._logs
        return self._in_batches(whole, values, rows)[0]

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


def _with_slopes(joint: Joint, example: list[np.ndarray]) -> Program:
    """At one point: the log density, and what `BatchedLikelihood.slopes_by_terms` gives."""
    analysis, program = joint.analysis, joint.analysis.likelihood.program
    constants = {v: analysis.program.constants[v] for v in program.constants}
    sites = dict(zip(analysis.shapes, program.inputs, strict=False))
    inputs = [*(sites[name] for name in joint.sampled), *program.inputs[len(sites) :]]
    program = replace(program, inputs=inputs, constants=constants).folded()
    shapes = {str(v): shape for v, shape in analysis.likelihood.predictors.items()}

    def log_density(rows: Any, values: Sequence[Any]) -> Any:
        return sum(program.traced(*values, *as_sites(rows, shapes).values()), jnp.zeros(()))

    def results(*given: Any) -> list[Any]:
        *values, distinct = given
        logs, slopes = jax.value_and_grad(log_density)(
            taken(distinct, joint.predictor_rows), values
        )
        terms = [slopes, (slopes != 0).astype(float)]
        if len(distinct) < len(slopes):
            terms = [jax.ops.segment_sum(x, joint.predictor_rows, len(distinct)) for x in terms]
        return [logs, *terms]

    return without_repeats(trace(results, *example)[0], *example)
