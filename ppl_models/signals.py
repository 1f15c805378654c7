"""Read what the graph models share: signals on nodes, and the pairs that may be edges.

A pair of nodes i < j, of n in all, is written as one integer: its key, i·n + j. The common mode
is whatever moves all the nodes of a row together, such as the season.
"""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from .frames import as_array
from .graph import edge_weights, is_networkx, laplacian_of, read_matrix

MAX_PAIRS = 2_000_000  # in one latent site, since a sampler keeps every draw of it
LISTED = 5  # nodes that a message names
SWEEPS = 100  # between node and row effects; a fixed number, so that the means vary smoothly
ALL_COMMON = 1e-20  # the share of variance off the common mode at which the rest is only rounding

Nodes = tuple[Hashable, ...]


def read_rows(signals: Any, name: str = "signals") -> tuple[np.ndarray, Nodes]:
    """The readings, of shape (rows, nodes) with NaN in the gaps, and the nodes' labels."""
    values, columns, _ = as_array(signals, name)
    if values.ndim != 2 or values.shape[1] < 2:
        raise ValueError(
            f"{name} has shape {values.shape}. Give one row for each observation and one column "
            "for each of at least two nodes."
        )
    nodes = tuple(range(values.shape[1]) if columns is None else columns)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(
            f"{name} is infinite at row {row}, node {nodes[column]!r}. Write NaN for a gap."
        )
    return values, nodes


def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's lowest and highest reading; infinite where it has none."""
    return np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)


def require_variation(rows: int, low: np.ndarray, high: np.ndarray, nodes: Nodes) -> None:
    """Refuse signals from which no graph can be learned."""
    if rows < 2:
        found = "a single row" if rows else "no rows"
        raise ValueError(f"signals has {found}. A graph is learned from how nodes vary over rows.")
    for fault, where in [("has no readings", low > high), ("is constant", low == high)]:
        if where.any():
            raise ValueError(
                f"signals: node {listed(nodes, where)} {fault}, so nothing ties it to the others. "
                "Drop that column."
            )


def listed(nodes: Nodes, where: np.ndarray) -> str:
    """The first few of the marked nodes, for a message."""
    marked = np.flatnonzero(where)
    more = f" and {len(marked) - LISTED} more" if len(marked) > LISTED else ""
    return ", ".join(repr(nodes[index]) for index in marked[:LISTED]) + more


def node_means(values: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Each node's level. `counts` says how many observations each row stands for.

    Node and row effects are fitted together, so that a node which was off for the winter does
    not come out warm.
    """
    seen = ~np.isnan(values)
    if seen.all():
        return np.average(values, axis=0, weights=counts)
    share = seen * (1.0 if counts is None else counts[:, None])
    share /= np.maximum(share.sum(axis=0), 1)
    means = np.einsum("tn,tn->n", share, np.nan_to_num(values))
    present = seen / np.maximum(seen.sum(axis=1, keepdims=True), 1)
    levels, shift = np.einsum("tn,tn->t", present, np.nan_to_num(values - means)), 0 * means
    for _ in range(SWEEPS):
        shift = (present @ shift - levels) @ share
    return means + shift


def deviations_from(means: np.ndarray, values: np.ndarray) -> np.ndarray:
    """values − means, with a first guess in each gap: the average over the rest of its row."""
    deviations, missing = values - means, np.isnan(values)
    if missing.any():
        levels = np.nansum(deviations, axis=1) / np.maximum((~missing).sum(axis=1), 1)
        np.copyto(deviations, levels[:, None], where=missing)
    return deviations


def spread_of(deviations: np.ndarray, rows: int | None = None) -> float:
    """The unit of the default priors: the median node's sd about the mean of each row.

    If the nodes all move as one, it is their plain sd. `rows` is the number of observations, where
    `deviations` is a compressed form of them.
    """
    contrasts = deviations - deviations.mean(axis=1, keepdims=True)
    about, total = (np.median(np.einsum("tn,tn->n", x, x)) for x in (contrasts, deviations))
    square = about if about > ALL_COMMON * total else total
    return float(np.sqrt(square / (rows or len(deviations)))) or 1.0


def require_positive(**numbers: Any) -> None:
    """Refuse a setting that is given and is not a positive number."""
    for name, number in numbers.items():
        plain = np.asarray(number).item() if np.ndim(number) == 0 else number
        if number is not None and not (isinstance(plain, Real) and 0 < float(plain) < np.inf):
            raise ValueError(f"{name} is {number!r}. Give a positive number, or leave it out.")


def require_degree(size: int, degree: Any) -> None:
    """Refuse a mean degree that is given and that no graph of `size` nodes has."""
    require_positive(degree=degree)
    if degree is not None and degree > size - 1:
        raise ValueError(f"degree is {degree}, but each of {size} nodes has {size - 1} others.")


def pair_keys(mask: Any, nodes: Sequence[Hashable], name: str) -> np.ndarray:
    """The pairs of a networkx graph or a symmetric mask, as sorted keys i·n + j with i < j."""
    if is_networkx(mask):
        if strangers := set(mask) - set(nodes):
            raise ValueError(
                f"'{name}' has the node {strangers.pop()!r}, which is not a column of signals. "
                "Use the column labels, or 0 to n − 1 for an array."
            )
        mask = mask.copy()
        mask.add_nodes_from(nodes)
    matrix = read_matrix(mask, nodes, name)[0]
    if not matrix.diagonal().any():
        edge_weights(matrix, nodes, name)  # refuses a negative one
    source, target = sparse.triu(matrix, k=1).nonzero()
    return np.sort(source.astype(np.int64) * len(nodes) + target)


def ends_of(keys: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The two nodes of each pair, from its key."""
    source = keys // size
    return source, keys - source * size


def mask_of(keys: np.ndarray, size: int) -> sparse.csr_array:
    """The pairs that have these keys, in a form that a model takes as `allowed`."""
    return laplacian_of(size, *ends_of(keys, size), np.ones(len(keys)))


def permitted_keys(nodes: Nodes, allowed: Any, forbidden: Any) -> np.ndarray:
    """The keys of the pairs that may be edges."""
    size = len(nodes)
    if allowed is not None:
        keys = pair_keys(allowed, nodes, "allowed")
    elif size * (size - 1) // 2 > MAX_PAIRS:
        raise ValueError(
            f"signals has {size:,} nodes, and a model holds at most {MAX_PAIRS:,} pairs. Use "
            "learn_graph, or pass allowed=. Nodes are columns: transpose if they are in rows."
        )
    else:
        keys = np.flatnonzero(~np.tri(size, dtype=bool))
    if forbidden is not None:
        keys = np.setdiff1d(keys, pair_keys(forbidden, nodes, "forbidden"), assume_unique=True)
    if not len(keys):
        raise ValueError("'allowed' and 'forbidden' leave no pair of nodes. Allow at least one.")
    return keys
