"""Show how much rounding matters to a program, by running it with a tiny error in each step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..linalg.accurate import EPSILON
from .primitives import Role
from .program import Apply, Op, apply_numpy

_ROUNDED = (Role.ADD, Role.SUBTRACT, Role.MULTIPLY, Role.DIVIDE, Role.DOT, Role.SUM)
FAR = 12.0  # of an unconstrained value; the exponential of a nearer one leaves digits to spare
_MOST_ERROR = 0.3  # nats under errors of a few roundings, which are some ten times the real ones
_RELATIVE = 1e-6  # of a density so low that its error does not matter


def nudging(nudge: Callable[[Any], Any]) -> Apply:
    """Operations in NumPy, with `nudge` applied to each result that is rounded."""

    def apply(op: Op, operands: list[Any]) -> Sequence[Any]:
        found = apply_numpy(op, operands)
        return list(map(nudge, found)) if op.role in _ROUNDED else found

    return apply


def trusted(
    logs: np.ndarray, points: np.ndarray | None, again: Callable[[Apply], np.ndarray]
) -> np.ndarray:
    """The log densities at some points, with −∞ at a far one whose value is rounding error.

    NumPyro's negative binomial of shape e⁴⁰ has probabilities over one. NUTS never walks so far,
    but a search or a wide proposal jumps there. `again` computes the densities with other steps.
    Without `points`, all count as far.
    """
    far = np.isfinite(logs) & (points is None or (np.abs(points) > FAR).any(1))
    if not far.any():
        return logs
    rng = np.random.default_rng(0)

    def nudge(x: Any) -> Any:
        error = EPSILON * rng.uniform(1, 3) * (1 if rng.random() < 0.5 else -1)
        return x * (1 + error) if x.dtype == np.float64 else x

    with np.errstate(all="ignore"):
        moved = np.abs(again(nudging(nudge)) - logs)
        lost = np.isfinite(moved) & (moved > _MOST_ERROR + _RELATIVE * np.maximum(-logs, 0))
    return np.where(far & lost, -np.inf, logs)
