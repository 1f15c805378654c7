"""The sampled sites as points of an unconstrained space, evaluated for many points at once."""

from functools import cached_property
from typing import Any

import numpy as np
from numpyro import handlers
from numpyro.infer.util import potential_energy

from ..model.call import float64
from ..rows.joint import Joint
from ..tracing.batching import Batched
from ..tracing.cancellation import trusted
from ..tracing.program import trace
from .points import as_sites, site_sizes
from .priors import PriorPoints


class Space:
    """A point holds the k unconstrained values of the sampled sites. Nothing is compiled.

    Attributes:
        at: from points to the log density of all that does not read the block, the coefficients,
            and the values of the sampled sites.
    """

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
            program = trace(at, np.zeros(self.k))[0]
            self.at = Batched(lambda x: trusted(program, [x]), np.zeros(self.k), **batching)

    def coefficients_at(self, point: np.ndarray) -> np.ndarray:
        return self.at.single(point)[1]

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
