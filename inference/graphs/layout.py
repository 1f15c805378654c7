"""Where the plots put a graph's nodes: on the page, and along the weight matrix."""

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist, squareform

MAX_RELAXED = 500  # nodes with edges, beyond which relaxing the edges takes too long
ROUNDS = 200  # of relaxing, after which the picture hardly changes
MAX_STRETCH = 3  # of a narrow part to fill its square; more would make a chain's wobbles zigzags
MAX_LINKAGE = 1000  # nodes with edges, for a hierarchical clustering, which is cubic in them
WALK_GOES_ON = 0.9  # a random walk then takes about ten steps, and seldom leaves its cluster


def page_layout(weights: sparse.csr_array, signals: np.ndarray) -> np.ndarray:
    """The (x, y) of each node, with the connected parts side by side and the largest first.

    A small graph is laid out by its edges, and a large one by the first two principal components
    of the signals. Each part gets a square whose area follows its size.
    """
    signals = signals - signals.mean(0)
    signals -= signals.mean(1, keepdims=True)
    places = signals.T @ np.linalg.eigh(signals @ signals.T)[1][:, [-1, -min(2, len(signals))]]
    scatter = np.random.default_rng(0).normal(0, 1e-3, places.shape)  # parts nodes that coincide
    places = places / (np.abs(places).max() or 1) + scatter
    ranks = _part_ranks(weights)
    sizes = np.bincount(ranks)
    parts = np.split(np.argsort(ranks, kind="stable"), np.cumsum(sizes)[:-1])
    relax = sizes[sizes > 1].sum() <= MAX_RELAXED
    sides = np.sqrt(sizes)
    for part, side, corner in zip(parts, sides, _shelves(sides), strict=True):
        inner = places[part]
        if relax and len(part) > 2:
            inner = _relaxed(weights[part][:, part], scatter[part])
        extent = np.ptp(inner, axis=0)
        inner = (inner - inner.min(0)) / np.maximum(extent, extent.max() / MAX_STRETCH or 1)
        places[part] = corner + inner * (side - 1)
    return places * [1, -1]


def _relaxed(weights: sparse.csr_array, scatter: np.ndarray) -> np.ndarray:
    """Make distances on the page follow those in hops, which leaves room for names.

    This is Kamada and Kawai's stress, majorised from a start by classical scaling. The optimiser
    of networkx has no limit on its steps, and takes over a minute on a long chain.
    """
    hops = csgraph.shortest_path(weights, directed=False, unweighted=True)
    centred = hops - hops.mean(0) - hops.mean(1, keepdims=True) + hops.mean()
    places = np.linalg.eigh(centred)[1][:, :2] + scatter
    pull = squareform(1 / squareform(hops))
    solve = np.linalg.inv(csgraph.laplacian(pull**2) + 1)  # the constant fixes the centre
    for _ in range(ROUNDS):
        push = pull / np.maximum(cdist(places, places), 1e-9)
        places = solve @ (push.sum(1, keepdims=True) * places - push @ places)
    return places


def _shelves(sides: np.ndarray) -> np.ndarray:
    """The corners of squares of falling size, set in rows that fill about a square."""
    width = np.linalg.norm(sides)
    if len(sides) > 1 and sides[1] > sides[0] / 2:  # two large parts go side by side
        width = max(width, sides[0] + sides[1])
    corners, x, y, height = [], 0.0, 0.0, sides[0]
    for side in sides:
        if x + side > width:
            x, y, height = 0.0, y + height, side
        corners.append((x, y))
        x += side
    return np.array(corners)


def _part_ranks(weights: sparse.csr_array) -> np.ndarray:
    """The connected part of each node, numbered from the largest."""
    part = csgraph.connected_components(weights, directed=False)[1]
    return np.argsort(np.argsort(-np.bincount(part), kind="stable"))[part]


def cluster_order(weights: sparse.csr_array) -> np.ndarray:
    """The nodes in an order that keeps clusters together, and puts isolated nodes last.

    Two nodes are close if random walks from them visit the same places, and average linkage on
    that distance gives the order. A large graph is first merged into a small one.
    """
    degrees = weights.sum(1)
    order = np.flatnonzero(degrees)
    linked = weights[order][:, order]
    if len(order) > MAX_LINKAGE:
        group, merged = _merged(linked)
        order = order[np.argsort(np.argsort(cluster_order(merged))[group], kind="stable")]
    elif len(order):
        walk = linked.toarray() / degrees[order, None]
        visits = np.sqrt(np.linalg.inv(np.eye(len(order)) - WALK_GOES_ON * walk).clip(0))
        tree = hierarchy.linkage(visits, "average", "cosine", optimal_ordering=True)
        order = order[hierarchy.leaves_list(tree)]
    order = np.concatenate([order, np.flatnonzero(degrees == 0)])
    return order[np.argsort(_part_ranks(weights)[order], kind="stable")]


def _merged(weights: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """Join each node to its closest neighbour, which at least halves their number.

    Returns the group of each node, and the weights between the groups.
    """
    nodes, ones = np.arange(weights.shape[0]), np.ones(weights.shape[0])
    closest = (weights @ sparse.diags_array(weights.sum(1) ** -0.5)).argmax(1)
    joins = sparse.csr_array((ones, (nodes, closest)), shape=weights.shape)
    group = csgraph.connected_components(joins, directed=False)[1]
    members = sparse.csr_array((ones, (nodes, group)))
    between = sparse.triu(members.T @ weights @ members, 1, "csr")
    return group, between + between.T
