"""Fit the forms of `graph_factor_analysis` that the signals allow, and take the best.

There are three. The plain form is Dong et al.'s. The scaled form gives each of its nodes a scale, a
sign and a noise. The free form also gives each a precision of its own, so that it needs no edge.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.csgraph import connected_components

from ppl_models.graph_factor import OWN_PRIOR

from ..screening import looks_independent
from ..summary import Centred
from .common_factors import SMALL_GRAPH, edges_and_factors
from .edges import EdgeSearch, refitted
from .groups import SMALLEST, dependent_groups, partitions, sums_to_zero, upright_signs
from .objective import Pairs, Parameters, Point, Problem
from .pruning import spanning_forest

# The log likelihood that a parameter must earn when forms are compared. It is above Akaike's 1,
# because the edges were picked for their fit.
PRICE = 1.5
CUT = 2  # parameters that a cut between two groups counts as, since it too was picked for its fit
SHORTEST = 1e-4  # added to the starting tree's lengths, so that duplicates get a finite weight


def best_form(data: Centred, search: EdgeSearch, noise_scale: float | None) -> Point:
    """About the mode of the form that fits best, at a price for each parameter."""
    grouped = [search.fill_groups(start) for start in _grouped_starts(data, search, noise_scale)]
    problem = Problem(data, data.sds, np.arange(len(data.sds)), True, noise_scale)
    empty = refitted(_start(problem, Pairs(*np.zeros((3, 0), int)), np.zeros(0)))
    found = [edges_and_factors(empty, search), *grouped]
    return min(found, key=lambda point: point.misfit + PRICE * _size(point))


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
    own = problem.alone * -OWN_PRIOR[0] / OWN_PRIOR[1]  # a precision of one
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
