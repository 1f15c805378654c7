"""Fit the forms of `graph_factor_analysis` that the signals allow, and take the best.

There are three. The plain form is Dong et al.'s. The scaled form gives each of its nodes a scale, a
sign and a noise. The free form also gives each a precision of its own, so that it needs no edge.
Where that fits poorly, it is also tried without the degrees on the diagonal of its precision.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components

from ppl_models.graph_factor import LEAST_NOISE, OWN_PRIOR

from ..screening import looks_independent
from ..summary import Centred
from .common_factors import edges_and_factors
from .edges import SMALL_GRAPH, EdgeSearch, refitted
from .groups import CLEAR, SMALLEST, dependent_groups, partitions, sums_to_zero, upright_signs
from .objective import Pairs, Parameters, Point, Problem
from .pruning import spanning_forest

# The log likelihood that a parameter must earn when forms are compared. It is above Akaike's 1,
# because the edges were picked for their fit.
PRICE = 1.5
CUT = 2  # parameters that a cut between two groups counts as, since it too was picked for its fit
LOCAL = 3  # a unit's square at most, over the variance that a node's second neighbour leaves it
OPPOSED = 1.25  # times the correlation in a complete graph, which allows for unequal weights
LOOSE_ROUNDS = 5  # of adding edges without degrees, which is enough for a total of a dozen parts
SHORTEST = 1e-4  # added to the starting tree's lengths, so that duplicates get a finite weight


def best_form(data: Centred, search: EdgeSearch, noise_scale: float | None) -> Point:
    """About the mode of the form that fits best, at a price for each parameter."""
    grouped = [search.fill_groups(start) for start in _grouped_starts(data, search, noise_scale)]
    found = [edges_and_factors(_empty(data, noise_scale, with_degrees=True), search)]
    found += filter(_signs_hold, grouped)
    plain_graph = any(point.is_adequate and not point.factors.size for point in found)
    if len(data.sds) <= SMALL_GRAPH and not plain_graph:
        # It is hard to sample and to read as a Laplacian, so it must leave nothing unexplained.
        loose = search.refine(_empty(data, noise_scale, with_degrees=False), LOOSE_ROUNDS)
        found += [loose] if loose.is_adequate and _needs_no_degrees(loose) else []
    return min(found, key=lambda point: point.misfit + PRICE * _size(point))


def _empty(data: Centred, noise_scale: float | None, with_degrees: bool) -> Point:
    """The free form, fitted without edges."""
    alone = np.arange(len(data.sds))
    # Without the degrees, a node's scale would only repeat what its precision can say.
    problem = Problem(data, _local_units(data), alone, with_degrees, noise_scale, with_degrees)
    return refitted(_start(problem, Pairs(*np.zeros((3, 0), int)), np.zeros(0)))


def _needs_no_degrees(point: Point) -> bool:
    """Whether no scales would make each node's precision as large as the sum of its weights."""
    (source, target, _), comparison = point.pairs, np.diag(point.own)
    comparison[target, source] = -point.values.weight
    return bool(np.linalg.eigvalsh(comparison / np.sqrt(np.outer(point.own, point.own)))[0] < 0)


def _signs_hold(point: Point) -> bool:
    """Whether no node of a group moves plainly against all of its neighbours.

    A total and its parts also cancel in a sum, but only if the total is turned upside down. Under
    L†, a node is no more opposed to all its neighbours than in a complete graph.
    """
    problem, (source, target, _) = point.problem, point.pairs
    signs, closest = np.sign(problem.units), np.full(problem.size, -np.inf)
    aligned = problem.data.correlations[source, target] * signs[source] * signs[target]
    np.maximum.at(closest, np.r_[source, target], np.tile(aligned, 2))
    others = np.bincount(problem.groups)[problem.groups] - 1
    least = -OPPOSED / np.maximum(others, 1) - CLEAR / np.sqrt(problem.count)
    return not np.any(np.isfinite(closest) & (closest < least))


def _local_units(data: Centred) -> np.ndarray:
    """The nodes' sds, shrunk alike where nearly all of a typical node is shared with two others.

    Else the priors would expect a noise as large as a season that moves all the nodes.
    """
    size = len(data.sds)
    unshared = np.median(1 - np.sort(data.correlations**2, axis=1)[:, -3]) if size > 2 else 1.0
    return data.sds * np.sqrt(np.clip(LOCAL * unshared, LEAST_NOISE, 1))


def _size(point: Point) -> float:
    """The number of parameters. A node's variance counts once, however it is made up."""
    problem, values = point.problem, point.values
    variances = problem.size if problem.own_scales else problem.alone.sum()
    if values.loading.size and not problem.own_scales:
        variances += problem.size / 4  # the nodes' own noises, which their prior mostly decides
    cuts = problem.groups.max() if problem.is_grouped else 0
    return np.count_nonzero(values.weight) + values.loading.size + variances + CUT * cuts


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
    precision = (problem.units / problem.data.sds) ** 2  # which explains a node's whole variance
    own = problem.alone * (np.log(precision) - OWN_PRIOR[0]) / OWN_PRIOR[1]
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
