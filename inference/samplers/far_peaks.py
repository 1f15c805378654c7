"""Modes that lie decades away from a sampler's draws.

A heavy-tailed prior lets a coefficient or its scale grow a millionfold where a column's units call
for it. No chain walks so far, since the likelihood is flat on the way. So the coordinates that the
likelihood feels only faintly are swept, with each effect turned the way that the data pull it.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ..model.call import Call, float64
from ..tracing.batching import Batched
from ..tracing.primitives import loops_until_done
from ..tracing.program import Apply, Program, trace
from ..tracing.rounding import trusted
from .chains import Chains
from .funnels import non_centred
from .modes import DOMINANT
from .nuts import Frame, Sampler
from .points import site_sizes
from .sweeps import bulk, far_peak
from .unconstrained import Unconstrained

_OUTLINE, _FELT = 400, 8  # draws that outline a mode, and those at which the likelihood is felt
_FAINT = 0.3  # nats for each sd, where a coordinate that the data fix has about one
_MOST_AXES = 1000  # beyond which the lines would cost more than the chains did
_MOST_MOVES = 8  # of one coordinate each, which may gain only together
_RETURNED = 3.0  # sds from the first chains, within which later ones have come back to them


class FarPeaks:
    """A whole model in non-centred coordinates, where an effect grows with its scale.

    Args:
        linear: Gaussian sites that enter linearly, and so have no such peak of their own.
    """

    def __init__(self, call: Call, linear: Collection[str] = ()) -> None:
        self._call, self._model = call, non_centred(call)
        with float64(call):
            self._space = Unconstrained(self._model)
        sizes = site_sizes(self._space.shapes)
        ranks = np.repeat(sizes * [name not in linear for name in self._space.shapes], sizes)
        self._axes = np.argsort(ranks, kind="stable")[(ranks == 0).sum() :]  # small sites first

    def are_missed_by(self, found: Chains) -> bool:
        return self._look(self._points(found)) is not None

    def reached_from(self, found: Chains, **run: Any) -> tuple[Chains, bool]:
        """These chains, or others from a peak of more mass. Also whether real mass is left out.

        `run` holds the arguments of `Sampler.run`.
        """
        points, left_out = self._points(found), -np.inf
        while (peak := self._look(points)) is not None:
            centre, sd = bulk(points)
            self.sampler.frame = Frame(peak, np.maximum(np.abs(peak - centre) / 10, sd))
            there = self.sampler.run(**run, starts=np.tile(peak, (run["chains"], 1)))
            others = self._points(there)
            if not len(others) or (np.abs(bulk(others)[0] - centre) <= _RETURNED * sd).all():
                break
            old, new = self._log_mass(points), self._log_mass(others)
            left_out = max(left_out, min(old, new))
            if not new > old:
                break
            found, points = there, others
        return found, bool(np.isfinite(left_out) and left_out > self._log_mass(points) - DOMINANT)

    @cached_property
    def sampler(self) -> Sampler:
        with float64(self._call):
            return Sampler(self._model)

    @cached_property
    def _logs(self) -> Batched:
        with float64(self._call):
            return Batched(self._space.log_density, np.zeros(self._space.size))

    @cached_property
    def _pulls(self) -> Program:
        with float64(self._call):
            logs, _ = trace(self._space.log_likelihood, origin := np.zeros(self._space.size))
        return trace(jax.grad(lambda point: logs.traced(point)[0]), origin)[0]

    def _points(self, found: Chains) -> np.ndarray:
        """Some of the draws, without those on the edge of their support."""
        step = max(np.prod(next(iter(found.draws.values())).shape[:2]) // _OUTLINE, 1)
        some = {name: np.concatenate(x[:, ::step]) for name, x in found.draws.items()}
        with float64(self._call):
            points = self._space.unconstrain(some)
        return points[np.isfinite(points).all(1)]

    def _density(self, points: np.ndarray) -> np.ndarray:
        def logs(apply: Apply | None = None) -> np.ndarray:
            return np.concatenate([x for (x,) in self._logs(points, apply=apply)])

        with np.errstate(all="ignore"):
            found = trusted(logs(), None, logs)  # a wide prior makes a near coordinate a far value
        return np.where(np.isfinite(found), found, -np.inf)

    def _log_mass(self, points: np.ndarray) -> float:
        """Roughly, and up to a constant."""
        with np.errstate(divide="ignore"):
            return float(np.median(self._density(points)) + np.log(bulk(points)[1]).sum())

    def _look(self, points: np.ndarray) -> np.ndarray | None:
        """A start in a far mode, if the points seem to lack one."""
        # Extreme values can make a solver in the model crawl.
        if not len(points) or any(loops_until_done(op.eqn) for op in self._pulls.ops):
            return None
        (centre, sd), draws = bulk(points), points[:: -(-len(points) // _FELT)]
        with np.errstate(all="ignore"):
            pulls = np.array([self._pulls(draw)[0] for draw in draws]) * sd
        felt = np.median(np.abs(pulls), 0)
        faint = (felt > 0) & (felt < _FAINT)
        axes = self._axes[faint[self._axes]][:_MOST_AXES]
        moves = [np.where(faint, centre + sd * np.sign(np.median(pulls, 0)), draws[0])]
        for _ in range(_MOST_MOVES):
            if (peak := far_peak(self._density, moves[-1], points, axes)) is None:
                break
            axes = axes[(peak == moves[-1])[axes]]
            moves.append(peak)
        return moves[1 + self._density(np.array(moves[1:])).argmax()] if moves[1:] else None
