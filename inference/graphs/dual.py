"""The graph step of both smoothness models, solved exactly in its dual, one variable a node.

The weights are max(0, v_i + v_j − cost_ij), where v minimises ½ Σ w² + h(v). Under the trace
constraint h = ‖v − mean(v)‖² − Σ v, and under the log barrier h = −Σ log v.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

DIRECT = 100  # nodes, up to which a dense solve beats conjugate gradients
STEPS = 300


def graph_step(
    size: int,
    source: np.ndarray,
    target: np.ndarray,
    cost: np.ndarray,
    barrier: bool,
    start: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The optimal weights of the given pairs, the dual v, and whether Newton's method converged."""
    # The weights have a fixed sum under the trace constraint, so only differences of cost count.
    floor = 0.0 if barrier else cost.min()
    cost = cost - floor
    dual, slack = _start(size, source, target, cost, barrier, start)

    def objective(dual: np.ndarray, slack: np.ndarray) -> float:
        weights, centred = slack[slack > 0], dual - dual.mean()
        if barrier:
            return weights @ weights / 2 - np.log(dual).sum() if dual.min() > 0 else np.inf
        return weights @ weights / 2 + centred @ centred - dual.sum()

    value = objective(dual, slack)
    for _ in range(STEPS):
        active = np.flatnonzero(slack > 0)
        ends, weights = (source[active], target[active]), slack[active]
        degrees = node_sums(size, *ends, weights)
        wanted = 1 / dual if barrier else 1 - 2 * (dual - dual.mean())
        gradient = degrees - wanted
        if np.all(np.abs(gradient) < 1e-11 * (wanted if barrier else 1 + degrees)):
            return np.maximum(slack, 0), dual, True
        step = _newton_step(*ends, wanted**2 if barrier else np.full(size, 2.0), barrier, -gradient)
        # The slack is updated and not recomputed, which keeps a tiny weight beside a huge cost.
        change, promised = step[source] + step[target], 1e-4 * gradient @ step
        rounding = 1e-14 * (abs(value) + size)
        for length in 0.5 ** np.arange(80):
            moved = dual + length * step, slack + length * change
            if (trial := objective(*moved)) <= value + length * promised + rounding:
                (dual, slack), value = moved, trial
                break
    return np.maximum(slack, 0), dual, False


def node_sums(size: int, source: np.ndarray, target: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The sum of the values on each node's edges."""
    return np.bincount(source, values, size) + np.bincount(target, values, size)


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
    diagonal = (node_sums(size, source, target, np.ones(len(source))) + curvature) * (1 + 1e-14)
    coupling = 0.0 if barrier else 2 / size * (1 if len(source) else 0.5)
    if size <= DIRECT:
        hessian = np.full((size, size), -coupling)
        hessian[source, target] = hessian[target, source] = 1 - coupling
        hessian.flat[:: size + 1] += diagonal
        return np.linalg.solve(hessian, right)

    def apply(x: np.ndarray) -> np.ndarray:
        across = np.bincount(source, x[target], size) + np.bincount(target, x[source], size)
        return diagonal * x + across - coupling * x.sum()

    return conjugate_gradients(apply, right, 1 / diagonal, 1e-12 * right @ (right / diagonal))
