"""The graph step of both smoothness models, solved exactly in its dual, one variable a node.

The weights are max(0, v_i + v_j − cost_ij), where v minimises ½ Σ w² + h(v). Under the trace
constraint h = ‖v − mean(v)‖² − Σ v, and under the log barrier h = −Σ log v.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import lapack

DIRECT = 250  # nodes, up to which a dense solve beats conjugate gradients
STEEP = 2000  # a cost beyond which the barrier's weights go as 1 / cost, to six digits
STEPS = 300  # of Newton's method, after which the step is reported as not converged
TOLERANCE = 1e-11  # on the relative error of each degree, which is a little above rounding
ARMIJO = 1e-4  # the share of its promised decrease that a step must deliver: the customary value
HALVINGS = 80  # of a step, which take it below rounding


def graph_step(
    size: int,
    source: np.ndarray,
    target: np.ndarray,
    cost: np.ndarray,
    barrier: bool,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The optimal weights of the given pairs, the dual v, and whether Newton's method converged."""
    if barrier and (excess := cost.min() / STEEP) > 2:
        start = None if start is None else start / excess
        weights, dual, solved = graph_step(size, source, target, cost / excess, True, start)
        return weights / excess, dual * excess, solved
    # The weights have a fixed sum under the trace constraint, so only differences of cost count.
    floor = 0.0 if barrier else cost.min()
    cost = cost - floor
    dual, slack = _start(size, source, target, cost, barrier, start)

    def evaluate(dual: np.ndarray, slack: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The objective, the pairs that have a weight, and the degrees that h asks for."""
        active = (slack > 0).nonzero()[0]
        square, total = np.square(slack[active]).sum() / 2, dual.sum()
        if barrier:
            return square - np.log(dual).sum() if dual.min() > 0 else np.inf, active, 1 / dual
        centred = dual - total / size
        return square + centred @ centred - total, active, 1 - 2 * centred

    value, active, wanted = evaluate(dual, slack)
    for _ in range(STEPS):
        ends = source[active], target[active]
        degrees = node_sums(size, *ends, slack[active])
        gradient = degrees - wanted
        if (np.abs(gradient) < TOLERANCE * (wanted if barrier else 1 + degrees)).all():
            return np.maximum(slack, 0), dual, True
        step = _newton_step(*ends, wanted**2 if barrier else np.full(size, 2.0), barrier, -gradient)
        # The slack is updated and not recomputed, which keeps a tiny weight beside a huge cost.
        change, promised = step[source] + step[target], ARMIJO * gradient @ step
        rounding = 1e-14 * (abs(value) + size)  # in the objective, a sum over the nodes
        for _ in range(HALVINGS):
            moved = dual + step, slack + change
            if (trial := evaluate(*moved))[0] <= value + promised + rounding:
                (dual, slack), (value, active, wanted) = moved, trial
                break
            step, change, promised = step / 2, change / 2, promised / 2
    return np.maximum(slack, 0), dual, False


def node_sums(size: int, source: np.ndarray, target: np.ndarray, values: Any) -> np.ndarray:
    """The sum of the values on each node's edges; without values, their number."""
    return np.bincount(source, values, size) + np.bincount(target, values, size)


def direct_solve(
    diagonal: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    entries: np.ndarray | float,
    right: np.ndarray,
    elsewhere: float = 0.0,
) -> np.ndarray:
    """Solve a small positive definite system for `right`.

    The matrix has `diagonal`, `entries` at the pairs, and the value `elsewhere` everywhere else.
    """
    matrix = np.full((len(diagonal), len(diagonal)), elsewhere)
    matrix[source, target], matrix.flat[:: len(matrix) + 1] = entries, diagonal
    _, solution, failed = lapack.dposv(matrix.T, right, lower=True, overwrite_a=True)
    if failed:
        raise ValueError("The graph's equations are singular. Give a less extreme alpha or beta.")
    return solution


def conjugate_gradients(
    apply: Callable[[np.ndarray], np.ndarray],
    residual: np.ndarray,
    inverse_diagonal: np.ndarray,
    goal: np.ndarray | float,
) -> np.ndarray:
    """Solve apply(x) = residual by column, until each preconditioned square is below `goal`.

    An entry whose `inverse_diagonal` is zero stays at zero. The residual is overwritten.
    """
    solution, direction = np.zeros_like(residual), inverse_diagonal * residual
    square = np.einsum("i...,i...->...", residual, direction)
    for _ in range(10 * len(residual) + 100):
        going = square > goal
        if not going.any():
            break
        image = apply(direction)
        length = going * square / np.where(going, np.einsum("i...,i...->...", direction, image), 1)
        solution += length * direction
        image *= length
        residual -= image
        np.multiply(inverse_diagonal, residual, out=image)
        previous, square = square, np.einsum("i...,i...->...", residual, image)
        direction *= going * square / np.where(going, previous, 1)
        direction += image
    return solution


def _start(
    size: int,
    source: np.ndarray,
    target: np.ndarray,
    cost: np.ndarray,
    barrier: bool,
    dual: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """A dual at which the edges that must exist do, since Newton's method cannot see the others."""
    if dual is None and not barrier:
        rank = min(2 * size, len(cost) - 1)
        dual = np.full(size, min(np.partition(cost, rank)[rank], size / 2) / 2 + 0.5 / size)
    dual = np.zeros(size) if dual is None else dual
    slack = dual[source] + dual[target] - cost
    if not barrier:
        return dual, slack
    best = np.full(size, -np.inf)
    np.maximum.at(best, source, slack)
    np.maximum.at(best, target, slack)
    lift = np.where(best > 0, 0, -best * (1 + 1e-12) + 1 / (1 + dual - best))
    return dual + lift, slack + lift[source] + lift[target]


def _newton_step(
    source: np.ndarray, target: np.ndarray, curvature: np.ndarray, barrier: bool, right: np.ndarray
) -> np.ndarray:
    """The Hessian is the active edges' signless Laplacian plus that of h."""
    size = len(right)
    # The Hessian can be singular, so its diagonal is raised. That bends a step, not the optimum.
    diagonal = (node_sums(size, source, target, None) + curvature) * (1 + 1e-13)
    coupling = 0.0 if barrier else 2 / size * (1 if len(source) else 0.5)
    if size <= DIRECT:
        return direct_solve(diagonal - coupling, source, target, 1 - coupling, right, -coupling)

    def apply(x: np.ndarray) -> np.ndarray:
        across = np.bincount(source, x[target], size) + np.bincount(target, x[source], size)
        return diagonal * x + across - coupling * x.sum()

    # Six digits are enough for a step, since the next one corrects it.
    return conjugate_gradients(apply, right, 1 / diagonal, 1e-12 * right @ (right / diagonal))
