"""The sampled sites as points of an unconstrained space, evaluated for many points at once."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy

from ..model.call import float64
from ..rows.joint import Joint
from ..tracing.batching import Batched
from ..tracing.primitives import loops_until_done
from ..tracing.program import Apply
from ..tracing.rounding import trusted
from .points import as_sites, site_sizes
from .priors import PriorPoints


class Space:
    """A point holds the k unconstrained values of the sampled sites."""

    def __init__(self, joint: Joint, **batching: int) -> None:
        call, self._has_block = joint.analysis.call, bool(joint.size)
        self.prior = PriorPoints(call, joint.sampled)
        shapes = self.prior.shapes
        self.k = int(site_sizes(shapes).sum())

        def at(point: Any) -> tuple[Any, Any, list[Any]]:
            free, values = as_sites(point, shapes), {}
            with handlers.block():
                energy = potential_energy(lambda: values.update(joint.rest()), (), {}, free)
            return -energy, joint.coefficients(values), [values[name] for name in shapes]

        with float64(call):
            self._at = Batched(at, np.zeros(self.k), **batching)
        # Without a block these operations are all of a point's cost, so each one's entries count.
        self.own_width = self._at.width if joint.size else 2 * self._at.single.work
        ops = *self._at.single.ops, *joint.analysis.likelihood.program.ops
        self.has_solver = any(loops_until_done(op.eqn) for op in ops)

    def at(self, points: np.ndarray) -> Iterator[list[np.ndarray]]:
        """By batches: the log density of all that does not read the block, φ, and the sites."""
        done = 0
        for logs, *rest in self._at(points):
            part = points[done : (done := done + len(logs))]
            yield [trusted(logs, part, partial(self._logs, part)), *rest]

    def _logs(self, points: np.ndarray, apply: Apply) -> np.ndarray:
        return next(self._at(points, apply=apply))[0]

    def coefficients_at(self, point: np.ndarray) -> np.ndarray:
        return self._at.single(point)[1]

    @cached_property
    def intricate(self) -> bool:
        """Whether the sampled sites set more coefficients than scales and their products would.

        They then reach the rows through the data, as a period or a change point does. Without a
        block there are no coefficients to tell by, so they may.
        """
        return (
            not self._has_block
            or self.coefficients_at(np.zeros(self.k)).size > 2 * (self.k + 1) ** 2
        )
