"""Share what the nodes have in common between edges and factors, in the free form.

Edges can mimic a factor, and a factor can take over true edges. So the graph comes first. Factors
replace it only where they make many of its edges needless, and otherwise carry what it leaves.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from ...linalg.dense import product
from .edges import SMALL_GRAPH, EdgeSearch, pruned, refitted
from .objective import Point

MAX_FACTORS, NODES_A_FACTOR = 10, 3  # beyond which factors are neither few nor identified
FIRST_FACTORS = 4  # at most, in a fit that is begun from factors
PERVASIVE = 2.0  # an eigenvalue of the correlations that no single edge can give
LEFT = 0.6  # the share of a graph's edges that factors leave at most, if they are the edges' cause
TESTABLE = 0.6  # parameters for each correlation, beyond which factors would fit anything
SUPPORTED = 0.3  # the merit, about one standard error, that an edge must keep beside later factors
# The log likelihood that any other factor must earn for each reading. With many rows every factor
# is significant, also one that improves predictions by under 2%.
WORTHWHILE = 0.02
HUB = 0.5  # the variance that factors leave to a hub, over what they leave to the next best node
SWAMPED = 0.1  # of its variance left to that node, under which no one node stands for a factor
TWINS = 0.01  # the variance that factors leave to twins, over what they leave to a typical node


def edges_and_factors(empty: Point, search: EdgeSearch) -> Point:
    """From a point that has neither, to about the best balance of the two."""
    graph, size = search.refine(empty), empty.problem.size
    extended = _with_another_factor(graph)  # with which two of the searches begin
    rivals = list(_factors_after(graph, extended))
    if size <= SMALL_GRAPH:
        rivals += _factors_first(empty, search)
    rival = min([graph, *rivals], key=_cost)
    if _explains(rival, graph) and _explains(rival := search.refine(rival), graph):
        graph, extended = rival, _with_another_factor(rival)
    point = _with_worthwhile_factors(graph, extended)
    return point if point is graph else pruned(point, SUPPORTED)


def _with_worthwhile_factors(point: Point, trial: Point) -> Point:
    """Add factors for what the edges leave, and keep the edges. `trial` has the first of them."""
    price = point.problem.size * max(_price(point), WORTHWHILE * point.problem.count)
    while _has_room(point) and point.misfit - trial.misfit >= price * (1 + _hubs(trial)):
        point, trial = trial, _with_another_factor(trial)
    return point


def _has_room(point: Point) -> bool:
    return point.factors.shape[1] < min(MAX_FACTORS, point.problem.size // NODES_A_FACTOR)


def _explains(rival: Point, graph: Point) -> bool:
    """Whether the rival's factors are the cause of many edges, or leave nothing to explain."""
    size, left = graph.problem.size, len(rival.values.weight)
    if rival is graph or left + rival.values.loading.size > TESTABLE * size * (size - 1) / 2:
        return False
    return left <= LEFT * len(graph.values.weight) or rival.is_adequate


def _price(point: Point) -> float:
    """The log likelihood that a parameter must earn, by Schwarz's criterion."""
    return np.log(point.problem.count) / 2


def _cost(point: Point) -> float:
    """An edge counts twice: for its weight, and for the choice of its pair."""
    loadings = point.values.loading.size + (point.problem.size + 1) * _hubs(point)
    return point.misfit + _price(point) * (loadings + 2 * len(point.values.weight))


def _hubs(point: Point) -> float:
    """The number of factors that are nearly one node. Such a factor costs as a star of edges does.

    The two have the same likelihood, and a hub that can be named is the better account. A
    factor that is only a pair of twins is not common at all, so then the count is infinite.
    """
    unexplained = np.sort(1 - np.sum(point.factors**2, axis=1) / point.covariance.diagonal())
    if 1 < np.sum(unexplained < TWINS * np.median(unexplained)) <= 2 * point.factors.shape[1]:
        return np.inf
    leaf = unexplained[point.factors.shape[1]]
    return int(np.sum(unexplained < HUB * leaf)) if leaf > SWAMPED else 0


def _factors_after(point: Point, trial: Point) -> Iterator[Point]:
    """Add one factor after another to a graph, from `trial` on, and drop the edges they explain."""
    size = point.problem.size
    while _has_room(point) and _cost(trial := pruned(trial)) < _cost(point):
        if size > SMALL_GRAPH and not _explains(trial, point):
            break
        yield trial
        point, trial = trial, _with_another_factor(trial)


def _factors_first(empty: Point, search: EdgeSearch) -> Iterator[Point]:
    """For each count of pervasive factors, fit those and then a graph of what is left.

    Factors that are fitted alone take too much. Edges against their pairs' correlations would undo
    that, and then hold the factors where they are, so such edges come last.
    """
    point, size = empty, empty.problem.size
    chance = (1 + np.sqrt(size / empty.problem.count)) ** 2  # Marchenko and Pastur's edge
    pervasive = np.sum(np.linalg.eigvalsh(empty.problem.data.correlations) > max(PERVASIVE, chance))
    for _ in range(min(pervasive, FIRST_FACTORS, size // NODES_A_FACTOR)):
        point = _with_another_factor(point)
        yield search.refine(replace(search, contrary=False).refine(point))


def _with_another_factor(point: Point) -> Point:
    """The fit with one more factor, begun along the direction of most unexplained variance."""
    excess, direction = eigh(point.whitened_squares, subset_by_index=[point.problem.size - 1] * 2)
    factor = product(point.root, direction) * np.sqrt(np.abs(excess - 1))
    loading = np.hstack([point.values.loading, factor / point.reach])
    return refitted(point.with_values(loading=loading))
