"""Choose the edges of the generative model, and calibrate a Gaussian on any learned graph."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from ppl_models.signals import ends_of

from .alternation import Learned
from .dual import node_sums
from .factor import FactorSolver, Nuisance
from .field import Field
from .summary import Centred

RIDGE = 0.25  # in units of the typical weight
HEAVY = 0.4  # an edge stays if it has this share of the typical weight,
CLEAR = 2.5  # or if it is this many standard errors from zero
ROUGH, EXACT = 1e-2, 1e-9  # tolerances on the log density


@dataclass(frozen=True)
class FactorFit:
    """The mode of the generative model, given its edges and its scale."""

    graph: Learned
    field: Field
    noise_scale: float
    scale: float
    sites: dict[str, np.ndarray]  # the model's latent sites, but for the strengths


def learn_factors(
    data: Centred,
    keys: np.ndarray,
    noise_scale: float | None,
    scale: float | None,
    degree: float | None,
) -> FactorFit:
    """Fit every permitted pair, drop the edges that are both light and unclear, and fit again."""
    size, unit, rest = len(data.means), data.spread, Nuisance(data)
    wanted = None if degree is None else round(degree * size / 2)
    most = max(1500, 6 * size, 2 * (wanted or 0))
    source, target = ends_of(keys, size)
    solver = _on_a_tree(rest, source, target, noise_scale)
    ridge = RIDGE
    for attempt in range(12):
        if scale is None:
            solver = _on(solver, slice(None), ridge / _typical(solver) ** 2)
        else:
            solver = _on(solver, slice(None), (scale / unit) ** 4)
        solver.solve(ROUGH, most)
        if attempt >= 2:
            if scale is not None or np.count_nonzero(solver.weights) >= min(wanted or 0, len(keys)):
                break
            ridge *= 4  # which spreads the weight over more edges
    for strictness in (0.0, 0.5, 1.0, 1.0):
        solver = _on(solver, _kept(solver, strictness, wanted), solver.ridge)
        solver.solve(ROUGH, most)
    history, converged = solver.solve(EXACT, most)

    edges, noise = solver.weights > 0, solver.point.values[-1]
    weights = solver.weights[edges] / unit**2
    graph = Learned(solver.source[edges], solver.target[edges], weights, history, converged)
    field = rest.field(solver.point.precision, solver.null, noise * (np.eye(size) - solver.null))
    sites = {
        "relative_noise_scale": np.sqrt(noise),
        "relative_common_variance": np.array(rest.common),
        "loading": rest.loading,
        "offset": rest.offset,
    }
    return FactorFit(graph, field, unit * np.sqrt(noise), unit * solver.ridge**0.25, sites)


def without_edges(data: Centred) -> FactorFit:
    """The graph without edges: a common mode and independent noise."""
    size, none = len(data.means), np.zeros(0, int)
    field = calibrate(data, sparse.csr_array((size, size)))
    noise_scale = np.sqrt(np.trace(field.noise) / (size - 1))
    return FactorFit(Learned(none, none, np.zeros(0), np.zeros(1), True), field, noise_scale, 0, {})


def calibrate(data: Centred, laplacian: sparse.csr_array) -> Field:
    """The most likely Gaussian whose variance at L's eigenvalue λ is noise + a / (λ + b).

    The smoothness models fix a graph's shape but no variances, which intervals need.
    """
    size, rest = len(data.means), Nuisance(data)
    null, dense = np.full((size, size), 1 / size), laplacian.toarray()
    spectrum, axes = np.linalg.eigh(dense / (dense.diagonal().mean() or 1) - null)
    spectrum, axes = np.maximum(spectrum[1:], 0), axes[:, 1:]  # without the constant vector

    def variances(logs: np.ndarray) -> np.ndarray:
        noise, a, b = np.exp(logs)
        return noise + (a / (spectrum + b) if laplacian.nnz else 0 * spectrum)

    def misfit(logs: np.ndarray, power: np.ndarray) -> float:
        return np.sum(np.log(variances(logs)) + power / variances(logs))

    logs, previous = np.log([0.1, 0.3, 0.03]), np.inf
    for _ in range(50):
        power = np.einsum("ij,ij->j", axes, rest.covariance @ axes)
        logs = optimize.minimize(misfit, logs, (power,), bounds=[(-20, 20)] * 3).x
        precision = axes / variances(logs) @ axes.T
        value = rest.update(precision, null) + data.count / 2 * np.log(variances(logs)).sum()
        if previous - value < ROUGH:
            break
        previous = value
    return rest.field(precision, null, np.exp(logs[0]) * (np.eye(size) - null))


def _on_a_tree(
    rest: Nuisance, source: np.ndarray, target: np.ndarray, noise_scale: float | None
) -> FactorSolver:
    """Start from the shortest spanning tree, where an edge's weight is one over its variance."""
    variances = rest.covariance.diagonal()
    lengths = variances[source] + variances[target] - 2 * rest.covariance[source, target] + 1e-4
    tree = _spanning_forest(len(variances), source, target, lengths)
    fixed = noise_scale is not None
    noise = (noise_scale / rest.data.spread) ** 2 if noise_scale else np.median(lengths[tree]) / 10
    return FactorSolver(rest, source, target, np.r_[2 * tree / lengths, noise], 0.0, fixed)


def _on(solver: FactorSolver, pairs: np.ndarray | slice, ridge: float) -> FactorSolver:
    start = np.r_[solver.weights[pairs], solver.point.values[-1]]
    source, target = solver.source[pairs], solver.target[pairs]
    return FactorSolver(solver.rest, source, target, start, ridge, solver.fixed)


def _typical(solver: FactorSolver) -> float:
    """The median over nodes of the weight-averaged weight, which many tiny edges do not lower."""
    ends = solver.size, solver.source, solver.target
    squares, degrees = node_sums(*ends, solver.weights**2), node_sums(*ends, solver.weights)
    return float(np.median(squares[degrees > 0] / degrees[degrees > 0]))


def _kept(solver: FactorSolver, strictness: float, wanted: int | None) -> np.ndarray:
    """The edges that pass, with those that hold a component together."""
    weights = solver.weights
    if strictness == 0:
        return weights > 0
    merit = np.maximum(
        weights / _typical(solver) / HEAVY, weights / solver.standard_errors() / CLEAR
    )
    merit[_spanning_forest(solver.size, solver.source, solver.target, 1 / (merit + 1e-99))] = np.inf
    if wanted is not None:
        return merit >= np.sort(merit)[::-1][: max(round(wanted / strictness**0.5), 1)][-1]
    return merit > strictness


def _spanning_forest(
    size: int, source: np.ndarray, target: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Which pairs the shortest spanning forest holds."""
    ends = source.astype(np.int32), target.astype(np.int32)
    forest = minimum_spanning_tree(sparse.csr_array((lengths, ends), (size, size))).toarray()
    return (forest + forest.T)[source, target] > 0
