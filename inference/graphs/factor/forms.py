"""Fit the forms of `graph_factor_analysis` that the signals allow, and take the best.

There are three. The plain form is Dong et al.'s. The scaled form gives each of its nodes a scale, a
sign and a noise. The free form also gives each a precision of its own, so that it needs no edge.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import eigh
from scipy.sparse.csgraph import connected_components

from ppl_models.graph_factor import OWN_PRIOR

from ...linalg.dense import product
from ..screening import looks_independent
from ..summary import Centred
from .edges import EdgeSearch, pruned, refitted
from .groups import SMALLEST, dependent_groups, partitions, sums_to_zero, upright_signs
from .objective import Pairs, Parameters, Point, Problem
from .pruning import spanning_forest

# The log likelihood that a parameter must earn when forms are compared. It is above Akaike's 1,
# because the edges were picked for their fit.
PRICE = 1.5
CUT = 2  # parameters that a cut between two groups counts as, since it too was picked for its fit
MAX_FACTORS, NODES_A_FACTOR = 10, 3  # beyond which factors are neither few nor identified
# Nodes up to which a fit is also begun from common factors. Only in so small a graph can edges and
# factors pass for one another, and in a larger one the trial would double the time.
SMALL_GRAPH = 100
FIRST_FACTORS = 4  # at most, in such a beginning
PERVASIVE = 2.0  # an eigenvalue of the correlations that no single edge can give
# The log likelihood that a factor must earn for each reading. With many rows any factor is
# significant, and would take true edges away for a gain in prediction of under 2%.
WORTHWHILE = 0.02
HUB = 0.5  # the variance that factors leave to a hub, over what they leave to the next best node
EXPLAINED = 0.5  # the share of the edges that factors make needless, if they were the cause
SHORTEST = 1e-4  # added to the starting tree's lengths, so that duplicates get a finite weight


def best_form(data: Centred, search: EdgeSearch, noise_scale: float | None) -> Point:
    """About the mode of the form that fits best, at a price for each parameter."""
    grouped = [search.fill_groups(start) for start in _grouped_starts(data, search, noise_scale)]
    free = _free(Problem(data, data.sds, np.arange(len(data.sds)), True, noise_scale), search)
    return min(free, *grouped, key=lambda x: x.misfit + PRICE * _size(x)) if grouped else free


def _size(point: Point) -> int:
    """The number of parameters. A node's variance counts once, however it is made up."""
    problem, values = point.problem, point.values
    variances = problem.size if problem.own_scales else problem.alone.sum()
    cuts = problem.groups.max() if problem.is_grouped else 0
    return len(values.weight) + values.loading.size + variances + CUT * cuts


def _grouped_starts(data: Centred, search: EdgeSearch, noise: float | None) -> Iterator[Point]:
    """The plain and the scaled form, where the signals show their mark."""
    parts = connected_components(search.permitted, directed=False)[1]
    size, units = len(parts), np.full(len(parts), data.spread)
    dependent = _connected(dependent_groups(data, parts), search)
    if sums_to_zero(data, units, parts):
        found = [_connected(groups, search) for groups in partitions(data, parts, dependent)]
        for groups in np.unique(found, axis=0):
            if sums_to_zero(data, units, groups):
                yield _tree(Problem(data, units, groups, False, noise), search)
    elif SMALLEST <= size <= SMALL_GRAPH and dependent.max() == parts.max():
        problem = Problem(data, units, parts, False, noise)
        covariance = problem.reach * data.correlations * problem.reach.T
        common = covariance.sum(axis=1) / np.sqrt(covariance.sum())
        if not looks_independent(data):
            yield _tree(problem, search).with_values(loading=common[:, None] / problem.reach)
    signs = upright_signs(data, dependent)
    if signs is not None and sums_to_zero(data, data.sds * signs, dependent):
        yield _tree(Problem(data, data.sds * signs, dependent, True, noise), search)


def _connected(groups: np.ndarray, search: EdgeSearch) -> np.ndarray:
    """The groups, cut where no permitted pair joins them."""
    return connected_components(search.permitted & (groups[:, None] == groups), False)[1]


def _start(problem: Problem, pairs: Pairs, weight: np.ndarray) -> Point:
    zeros = np.zeros(problem.size)
    own = zeros - OWN_PRIOR[0] / OWN_PRIOR[1]  # a precision of one
    values = Parameters(weight, own, zeros, zeros, np.zeros(1), np.zeros((len(zeros), 0)), zeros)
    return Point(problem, pairs, values, ridge=1.0)


def _tree(problem: Problem, search: EdgeSearch) -> Point:
    """The shortest spanning tree of each group, where a weight is about one over its variance."""
    within = search.permitted & (problem.groups[:, None] == problem.groups)
    source, target = np.nonzero(np.triu(within, 1))
    pairs, sds = Pairs(source, target, np.ones(len(source))), problem.data.sds / problem.units
    lengths = np.abs(pairs.along(problem.data.correlations * np.outer(sds, sds))) + SHORTEST
    tree = spanning_forest(problem.size, pairs, lengths)
    return _start(problem, pairs.select(tree), 2 / lengths[tree])


def _free(problem: Problem, search: EdgeSearch) -> Point:
    """The best balance of edges and factors, sought from both ends."""
    none = np.zeros(0, int)
    empty = refitted(_start(problem, Pairs(none, none, none), np.zeros(0)))
    found = [_graph_first(empty, search)]
    if problem.size <= SMALL_GRAPH:
        found += _factors_first(empty, search)
    return min((x for x in found if _cost(x) <= _cost(found[0])), key=_practical_cost)


def _cost(point: Point, least_price: float = 0.0) -> float:
    """Schwarz's criterion. An edge counts twice: for its weight, and for the choice of its pair."""
    price = max(np.log(point.problem.count) / 2, least_price)
    loadings = point.values.loading.size + (point.problem.size + 1) * _hubs(point)
    return point.misfit + price * (loadings + 2 * len(point.values.weight))


def _hubs(point: Point) -> int:
    """The number of factors that are nearly one node. Such a factor costs as a star of edges does.

    The two have the same likelihood, and a hub that can be named is the better account.
    """
    unexplained = np.sort(1 - np.sum(point.factors**2, axis=1) / point.covariance.diagonal())
    return int(np.sum(unexplained < HUB * unexplained[point.factors.shape[1]]))


def _practical_cost(point: Point) -> float:
    return _cost(point, WORTHWHILE * point.problem.count)


def _graph_first(empty: Point, search: EdgeSearch) -> Point:
    """Fit a graph, and then add factors for what it cannot carry."""
    path = [graph := search.refine(empty)]
    while len(path) <= min(MAX_FACTORS, empty.problem.size // NODES_A_FACTOR):
        trial = pruned(refitted(_with_another_factor(path[-1])))
        if _cost(trial) >= _cost(path[-1]):
            break
        path.append(trial)
    point = min(path, key=_practical_cost)
    if len(point.values.weight) < (1 - EXPLAINED) * len(graph.values.weight):
        return search.refine(point)
    return point


def _factors_first(empty: Point, search: EdgeSearch) -> Iterator[Point]:
    """For each count of pervasive factors, fit those and then a graph of what is left."""
    point, size = empty, empty.problem.size
    chance = (1 + np.sqrt(size / empty.problem.count)) ** 2  # Marchenko and Pastur's edge
    pervasive = np.sum(np.linalg.eigvalsh(empty.problem.data.correlations) > max(PERVASIVE, chance))
    for _ in range(min(pervasive, FIRST_FACTORS, size // NODES_A_FACTOR)):
        point = refitted(_with_another_factor(point))
        yield search.refine(point)


def _with_another_factor(point: Point) -> Point:
    """A new factor along the direction whose variance the point most understates."""
    whitened = product(product(point.whitening.T, point.squares), point.whitening)
    excess, direction = eigh(whitened, subset_by_index=[len(whitened) - 1] * 2)
    factor = product(point.root, direction) * np.sqrt(np.abs(excess - 1))
    return point.with_values(
        loading=np.hstack([point.values.loading, factor / point.problem.reach])
    )
