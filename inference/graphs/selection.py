"""Choose the edges of `graph_factor_analysis`, and fit its mode on them."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree

from ppl_models.signals import ends_of

from .alternation import Learned
from .calibration import calibrate
from .dual import node_sums
from .factor import FactorSolver, Nuisance
from .field import Field
from .summary import Centred

# The first three were tuned for the accuracy of the edges, which benchmarks/graphs.py measures.
RIDGE = 0.25  # over the typical weight squared: a weight's prior sd is twice the typical weight
HEAVY = 0.4  # an edge stays if it has this share of the typical weight,
CLEAR = 2.5  # or if it is this many standard errors from zero
# The share of those two bars that an edge must pass in each round of pruning. They rise in steps,
# so that the weight of the first edges to go can move to the doubtful ones.
STRICTNESS = 0.0, 0.5, 1.0, 1.0
ROUGH, EXACT = 1e-2, 1e-9  # tolerances on the log density: while choosing edges, and at the end
# The ridge and the typical weight depend on each other, so they are fitted in turn a few times.
# Further fits raise the ridge, until there are as many edges to choose from as `degree` asks for.
FEWEST_FITS, MOST_FITS = 3, 12
# A Newton step is cubic in the edges, so before pruning they are held to the larger of these.
EDGE_BUDGET, EDGE_BUDGET_A_NODE = 1500, 6
SHORTEST = 1e-4  # added to the starting tree's lengths, so that duplicates get a finite weight


@dataclass(frozen=True)
class FactorFit:
    """The mode of `graph_factor_analysis`, given its edges and its scale."""

    graph: Learned
    field: Field
    noise_scale: float
    scale: float
    sites: dict[str, np.ndarray]  # the model's latent sites, except `strength`, which is the graph


def learn_factors(
    data: Centred,
    keys: np.ndarray,
    noise_scale: float | None,
    scale: float | None,
    degree: float | None,
) -> FactorFit:
    """Fit every permitted pair, drop the edges that are both light and unclear, and fit again."""
    size, unit, nuisance = len(data.means), data.spread, Nuisance(data)
    wanted = None if degree is None else round(degree * size / 2)
    max_edges = max(EDGE_BUDGET, EDGE_BUDGET_A_NODE * size, 2 * (wanted or 0))
    source, target = ends_of(keys, size)
    solver = _tree_start(nuisance, source, target, noise_scale)
    ridge = RIDGE
    for fits in range(1, MOST_FITS + 1):
        if scale is None:
            solver = _restricted(solver, slice(None), ridge / _typical_weight(solver) ** 2)
        else:
            solver = _restricted(solver, slice(None), (scale / unit) ** 4)
        solver.solve(ROUGH, max_edges)
        if fits >= FEWEST_FITS:
            if scale is not None or np.count_nonzero(solver.weights) >= min(wanted or 0, len(keys)):
                break
            ridge *= 4  # which spreads the weight over more edges
    for strictness in STRICTNESS:
        solver = _restricted(solver, _kept(solver, strictness, wanted), solver.ridge)
        solver.solve(ROUGH, max_edges)
    history, converged = solver.solve(EXACT, max_edges)

    edges, noise = solver.weights > 0, solver.point.values[-1]
    weights = solver.weights[edges] / unit**2
    graph = Learned(solver.source[edges], solver.target[edges], weights, history, converged)
    field = nuisance.field(
        solver.point.precision, solver.null, noise * (np.eye(size) - solver.null)
    )
    sites = {
        "relative_noise_scale": np.sqrt(noise),
        "relative_common_variance": np.array(nuisance.common),
        "loading": nuisance.loading,
        "offset": nuisance.offset,
    }
    return FactorFit(graph, field, unit * np.sqrt(noise), unit * solver.ridge**0.25, sites)


def without_edges(data: Centred) -> FactorFit:
    """The graph without edges: a common mode and independent noise."""
    size, none = len(data.means), np.zeros(0, int)
    field = calibrate(data, sparse.csr_array((size, size)))
    noise_scale = np.sqrt(np.trace(field.noise) / (size - 1))
    return FactorFit(Learned(none, none, np.zeros(0), np.zeros(1), True), field, noise_scale, 0, {})


def _tree_start(
    nuisance: Nuisance, source: np.ndarray, target: np.ndarray, noise_scale: float | None
) -> FactorSolver:
    """Start from the shortest spanning tree, where an edge's weight is one over its variance."""
    variances = nuisance.covariance.diagonal()
    lengths = (
        variances[source] + variances[target] - 2 * nuisance.covariance[source, target] + SHORTEST
    )
    tree = _spanning_forest(len(variances), source, target, lengths)
    fixed = noise_scale is not None
    noise = (
        (noise_scale / nuisance.data.spread) ** 2 if noise_scale else np.median(lengths[tree]) / 10
    )
    return FactorSolver(nuisance, source, target, np.r_[2 * tree / lengths, noise], 0.0, fixed)


def _restricted(solver: FactorSolver, pairs: np.ndarray | slice, ridge: float) -> FactorSolver:
    """A solver that goes on from this one, on some of its pairs and under a new ridge."""
    start = np.r_[solver.weights[pairs], solver.point.values[-1]]
    source, target = solver.source[pairs], solver.target[pairs]
    return FactorSolver(solver.nuisance, source, target, start, ridge, solver.fixed_noise)


def _typical_weight(solver: FactorSolver) -> float:
    """The median over nodes of the weight-averaged weight, which many tiny edges do not lower."""
    ends = solver.size, solver.source, solver.target
    squares, degrees = node_sums(*ends, solver.weights**2), node_sums(*ends, solver.weights)
    return float(np.median(squares[degrees > 0] / degrees[degrees > 0]))


def _kept(solver: FactorSolver, strictness: float, wanted: int | None) -> np.ndarray:
    """Which pairs stay: those that are heavy or clear enough, or else the `wanted` best.

    The best spanning forest stays in any case, so that no component comes apart.
    """
    weights = solver.weights
    if strictness == 0:
        return weights > 0
    merit = np.maximum(
        weights / _typical_weight(solver) / HEAVY, weights / solver.standard_errors() / CLEAR
    )
    lengths = 1 / (merit + 1e-99)  # finite even where the merit is zero
    merit[_spanning_forest(solver.size, solver.source, solver.target, lengths)] = np.inf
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
