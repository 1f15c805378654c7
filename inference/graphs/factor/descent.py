"""Find the mode of `graph_factor_analysis` on a list of edges, whose weights stay at zero or more.

A round takes a step of Fisher scoring, which also settles the weights that stay at zero. It then
takes L-BFGS steps from that curvature, which learn what its blocks leave out.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ..dual import ARMIJO
from .curvature import Curvature
from .objective import Point

ROUND = 30  # steps, after which the curvature is out of date
MEMORY = 100  # past steps from which L-BFGS learns, across rounds
EXCHANGES = 3  # of the weights held at zero, in one block; the line search mends what is left
DAMPING = 1.0
LONGEST = 2.0  # prior sds in one step, since most parameters are logarithms
HALVINGS = 25  # of a step, after which it is too short to matter
ROUNDING = 2e-15  # of the log density, for each reading and each unit of the condition number
PATIENCE = 5  # rounds without progress, after which rounding is taken to be the cause
SETTLED = 1e-3  # the gain in log density that may be left where rounding stops the descent

Memory = deque[tuple[np.ndarray, np.ndarray]]  # steps, each with its change in the gradient


class Descent(NamedTuple):
    point: Point
    values: np.ndarray  # minus the log density, at the start and after each step
    converged: bool


def descend(point: Point, tolerance: float, steps: int) -> Descent:
    """Step until about `tolerance` of log density is left to gain, or `steps` times at most."""
    history, promises = [point.value], []
    memory: Memory = deque(maxlen=MEMORY)
    while len(history) <= steps:
        search = _Search(point, memory)
        promises.append(left := search.promise)
        stalled = len(promises) > PATIENCE and min(promises[:-PATIENCE]) < min(promises[-PATIENCE:])
        if left < tolerance or (stalled and left < SETTLED):
            break
        start = len(history)
        while len(history) < min(start + ROUND, steps + 1) and search.advance():
            point = search.point
            history.append(point.value)
            if search.is_stale or search.promise < tolerance / 4:
                break
        if len(history) == start or (tolerance > SETTLED and not search.is_stale):
            break
    return Descent(point, np.array(history), promises[-1] < max(tolerance, SETTLED))


class _Search:
    """One round from a point.

    Attributes:
        is_stale: whether a weight has met zero or a step fell short, so a new round is due.
    """

    def __init__(self, point: Point, memory: Memory) -> None:
        self.point, self._curvature, self.is_stale = point, Curvature(point), False
        self._weights = np.arange(len(point.gradient)) < len(point.values.weight)
        self._memory = memory
        self._roots: list[tuple[np.ndarray, np.ndarray]] = []
        room = np.where(self._weights, point.values.flat(), np.inf)
        # A logarithm's true curvature has a term of the size of its gradient. Without it, steps
        # run far along the curved valleys in which a scale makes up for a precision.
        damping = np.abs(point.gradient) * point.values.filled(0, *[DAMPING] * 4, 0, 0)
        held = self._weights.copy()
        self._step = -self._curvature.solve_rest(point.gradient)
        for block in self._curvature.blocks(point.is_latent & ((room > 0) | (point.gradient < 0))):
            matrix = self._curvature.matrix(block)
            matrix.flat[:: len(block) + 1] += damping[block]
            self._step[block], free, root = _bounded_step(
                matrix, point.gradient[block], room[block]
            )
            self._roots.append((block[free], root))
            held[block[free]] = False
        while memory and any(step[held].any() for step, _ in memory):
            memory.popleft()

    @property
    def promise(self) -> float:
        """The gain that the next step expects."""
        return -float(np.sum(self.point.gradient * self._step)) / 2

    def advance(self) -> bool:
        """Move by the longest of step, step / 2, ... that gains enough. Says whether any does."""
        point, flat = self.point, self.point.values.flat()
        longest = LONGEST / np.abs(self._step[~self._weights]).max(initial=LONGEST)
        condition = point.precision.diagonal().max() * point.covariance.diagonal().max()
        slack = ROUNDING * point.problem.count * point.problem.size * condition
        for length in longest * 0.5 ** np.arange(HALVINGS):
            moved = flat + length * self._step
            clipped = self._weights & (moved < 0)
            moved[clipped] = 0
            trial = replace(point, values=point.values.like(moved))
            gain = -np.sum(point.gradient * (moved - flat))
            try:
                if trial.value <= point.value - ARMIJO * max(gain, 0) + slack:
                    break
            except np.linalg.LinAlgError:  # this step splits a group, so try a shorter one
                continue
        else:
            return False
        change = trial.gradient - point.gradient
        if np.sum(change * (moved - flat)) > 0:
            self._memory.append((moved - flat, change))
        self.point, self.is_stale = trial, bool(clipped.any() or length < 0.25)
        self._step = -self._solve(trial.gradient)
        return True

    def _solve(self, gradient: np.ndarray) -> np.ndarray:
        """The inverse curvature times a gradient, by the two loops of L-BFGS."""
        shares = []
        for step, change in reversed(self._memory):
            shares.append(np.sum(step * gradient) / np.sum(step * change))
            gradient = gradient - shares[-1] * change
        solved = self._curvature.solve_rest(gradient)
        for entries, root in self._roots:
            solved[entries] = _cho_solve(root, gradient[entries])
        for step, change in self._memory:
            solved += step * (shares.pop() - np.sum(change * solved) / np.sum(step * change))
        return solved


def _bounded_step(
    hessian: np.ndarray, gradient: np.ndarray, room: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """About the minimum of a quadratic over step ≥ −room, found by exchanging active sets.

    Also returns which entries are off their bound, and the Cholesky factor of their block.
    """
    wanted = np.ones(len(room), bool)
    for _ in range(EXCHANGES):
        free, step = wanted, np.where(wanted, 0, -room)
        root = lapack.dpotrf(hessian[free][:, free], lower=True)[0]
        step[free] = -_cho_solve(root, (gradient + np.einsum("ij,j", hessian, step))[free])
        wanted = np.where(free, room + step > 0, gradient + np.einsum("ij,j", hessian, step) < 0)
        if (wanted == free).all():
            break
    return step, free, root


def _cho_solve(root: np.ndarray, right: np.ndarray) -> np.ndarray:
    return lapack.dpotrs(root, right, lower=True)[0] if len(right) else right
