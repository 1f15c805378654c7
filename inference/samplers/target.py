"""The marginal density of the sampled sites on an unconstrained space, for many points at once."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpyro.distributions import biject_to

from ..linalg.arrays import NUMPY
from ..model.call import float64
from ..rows.collapsed import Collapsed
from ..tracing.batching import ENTRIES, Batched
from .points import as_point, smallest_sites
from .space import Space

_STRIDE, _STRIDES = 2.0, 15  # along an axis, which together span thirteen decades of a scale
_TAIL = 0.005  # of the mass, too little to be worth a slower plan
# Rounding errors in noise sds, over all the rows.
_SOME_ROUNDING = 1e-8  # the normal equations can multiply it by 3e4, and near 1 it cuts a tail off
_MOST_ROUNDING = 0.2  # it moves a mean by under a tenth of its sd
_LEAST_BATCH = 16  # points at a time, over which the cost of Python is spread


class Target(Space):
    """The marginal density of the sampled sites, which the samplers of `fit` work on."""

    def __init__(self, collapsed: Collapsed) -> None:
        super().__init__(collapsed)
        self.collapsed = collapsed
        collapsed.check_plan(self.coefficients_at(np.zeros(self.k)), typical=False)

    def check_plan(self, point: np.ndarray) -> bool:
        """Make sure that the block is solved accurately at a typical point of the posterior.

        Returns whether the plan has changed.
        """
        phi = self.coefficients_at(point)
        changed = self.collapsed.check_plan(phi, typical=True)
        _require_resolved(self.collapsed.rounding(phi, from_zero=True))
        return changed

    def check_plan_in_tails(self, points: np.ndarray) -> bool:
        """The same far out along a few axes, among some points of the posterior."""
        order = np.argsort(points[:, smallest_sites(self.prior.shapes)], axis=0)
        beyond = int(_TAIL * len(points))
        phis = [self.coefficients_at(p) for p in points[np.unique(order[[beyond, -1 - beyond]])]]
        worst = max(map(self.collapsed.rounding, phis))
        moved = worst > _SOME_ROUNDING and self.move_origin(points[-1])
        changed = any([moved, *(self.collapsed.check_plan(phi, typical=False) for phi in phis)])
        _require_resolved(max(map(self.collapsed.rounding, phis)) if changed else worst)
        return changed

    def move_origin(self, point: np.ndarray) -> bool:
        """Count the block from where it lies at a typical point. True if that is a change."""
        return self.collapsed.move_origin(self.coefficients_at(point))

    def check_plan_among(self, points: np.ndarray) -> bool:
        """Both, with the last of the points as the typical one."""
        return self.check_plan_in_tails(points) | self.check_plan(points[-1])

    def check_plan_uphill(self) -> None:
        """The same without draws: climb from the origin, and walk out to the end of any plateau.

        No step leads far from the mass, since extreme values can make a solver in the model crawl.
        """
        point, axes = np.zeros(self.k), smallest_sites(self.prior.shapes)
        steps = _STRIDE * (axes[:, None] == np.arange(self.k))
        steps = np.vstack([steps, -steps])
        for _ in range(_STRIDES):
            heights = self.density(np.vstack([point, point + steps]))
            if not (rising := heights[1:] > heights[0]).any():
                break
            point = point + steps[rising].sum(0)
        ends, going = np.tile(point, (len(steps), 1)), np.ones(len(steps), bool)
        for _ in range(_STRIDES):
            going[going] = self.density((ends + steps)[going]) > heights[0] + np.log(_TAIL)
            ends[going] += steps[going]
        if self.check_plan_among(np.vstack([ends, point])):
            self.check_plan_uphill()

    @property
    def width(self) -> int:
        """The entries of one point's working arrays, which is roughly what a point costs."""
        return self.collapsed.plan.width + self.own_width

    def unconstrained(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The points, of shape (n, k), at which the sampled sites have these values."""
        call, names = self.collapsed.analysis.call, self.collapsed.sampled

        def point(*given: Any) -> Any:
            sites = call.trace(dict(zip(names, given, strict=True)))
            free = [biject_to(sites[n]["fn"].support).inv(sites[n]["value"]) for n in names]
            return as_point(free)

        with float64(call):
            function = Batched(point, *(values[name][0] for name in names))
        return np.concatenate([x for (x,) in function(*(values[name] for name in names))])

    def density(self, points: np.ndarray) -> np.ndarray:
        """The log density at points of shape (n, k); −∞ where it cannot be computed."""
        return np.concatenate([np.zeros(0), *(logs for logs, _ in self.batches(points, None))])

    def batches(
        self, points: np.ndarray, rng: np.random.Generator | None
    ) -> Iterator[tuple[np.ndarray, dict]]:
        """The log density and the sampled sites; with `rng` the block too."""
        valid, done = np.isfinite(points).all(1), 0
        for prior, phi, *values in self.at(np.where(valid[:, None], points, 0.0)):
            logs, block = self._integrate(phi, rng)
            logs = np.where(valid[done : (done := done + len(logs))], logs + prior, np.nan)
            yield (
                np.where(np.isfinite(logs), logs, -np.inf),
                dict(zip(self.collapsed.sampled, values, strict=True)) | block,
            )

    def block_given(
        self, values: Mapping[str, np.ndarray], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """One draw of the block for each of the sampled sites' values, of shape (n, ...)."""
        names = self.collapsed.sampled
        function = Batched(
            lambda *x: self.collapsed.coefficients(dict(zip(names, x, strict=True))),
            *(values[n][0] for n in names),
        )
        parts = [self._integrate(phi, rng)[1] for (phi,) in function(*(values[n] for n in names))]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _integrate(
        self, phi: np.ndarray, rng: np.random.Generator | None
    ) -> tuple[np.ndarray, dict]:
        width = self.collapsed.plan.width
        step = max(ENTRIES // width, _LEAST_BATCH) if width < ENTRIES else 1
        logs, blocks = [], []
        with np.errstate(all="ignore"):
            for start in range(0, len(phi), step):
                part = np.ascontiguousarray(phi[start : start + step].T)
                found, z = self.collapsed.log_density(NUMPY, part, rng)
                logs.append(found)
                blocks.append({} if rng is None else self.collapsed.block(part, z))
        return np.concatenate(logs), {
            name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]
        }


def _require_resolved(rounding: float) -> None:
    if rounding > _MOST_ROUNDING:
        raise ValueError(
            "the noise is too small beside the values for float64: over all the rows, rounding "
            f"amounts to {rounding:.2g} noise sds. Subtract any large offset, such as the first "
            "time stamp, from the data. If a scale can be next to zero, write its site as mean + "
            "scale * standard normal, or bound it from below, as noise-free data need."
        )
