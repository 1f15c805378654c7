"""An undirected weighted graph, read from networkx or from a matrix."""

import hashlib
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np
from scipy import sparse

# Relative errors that a matrix may have from being computed in float32.
ASYMMETRY, ROW_SUM = 1e-6, 1e-5


@dataclass(frozen=True)
class Graph:
    """Each edge once, with source < target. Graphs of equal content are equal and hash alike."""

    size: int
    source: np.ndarray = field(compare=False, repr=False)
    target: np.ndarray = field(compare=False, repr=False)
    weight: np.ndarray = field(compare=False, repr=False)
    nodes: tuple[Hashable, ...] | None = field(repr=False)
    digest: bytes = field(repr=False)

    @cached_property
    def component(self) -> np.ndarray:
        """The connected component of each node, numbered from zero."""
        return components(self.size, self.source, self.target)

    @cached_property
    def free(self) -> np.ndarray:
        """Every node but the first of each component. There are as many as the rank."""
        return np.delete(np.arange(self.size), np.unique(self.component, return_index=True)[1])

    @cached_property
    def log_pdet(self) -> float:
        """The log product of the Laplacian's non-zero eigenvalues, by the matrix-tree theorem."""
        pivots = grounded_factor(self).U.diagonal()
        return float(np.log(pivots).sum() + np.log(np.bincount(self.component)).sum())

    def laplacian(self) -> sparse.csr_array:
        return laplacian_of(self.size, self.source, self.target, self.weight)


def laplacian_of(
    size: int, source: np.ndarray, target: np.ndarray, weight: np.ndarray
) -> sparse.csr_array:
    """L = D − W, from edges that are listed once."""
    rows = np.concatenate([source, target, source, target])
    columns = np.concatenate([target, source, source, target])
    entries = np.concatenate([-weight, -weight, weight, weight])
    return sparse.csr_array((entries, (rows, columns)), shape=(size, size))


def components(size: int, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The connected component of each node, numbered from zero."""
    from scipy.sparse.csgraph import connected_components

    edges = sparse.coo_array((np.ones(len(source)), (source, target)), shape=(size, size))
    return connected_components(edges, directed=False)[1]


def sparse_factor(matrix: Any) -> Any:
    """SuperLU's factor of a sparse positive definite matrix, with a symmetric ordering."""
    from scipy.sparse.linalg import splu

    options = {"SymmetricMode": True}
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)


@lru_cache(maxsize=2)
def grounded_factor(graph: Graph) -> Any:
    """The factor of the Laplacian's rows and columns at `graph.free`."""
    return sparse_factor(graph.laplacian()[graph.free][:, graph.free])


def as_graph(value: Any, nodes: Sequence[Hashable] | None = None, name: str = "graph") -> Graph:
    """Read a networkx graph, a Laplacian, or an adjacency matrix with a zero diagonal."""
    if isinstance(value, Graph):
        return value
    matrix, labels = read_matrix(value, nodes, name)
    weights = edge_weights(matrix, labels, name)
    edges = weights.row.astype(np.int64), weights.col.astype(np.int64), weights.data
    for array in edges:
        array.setflags(write=False)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in edges)).digest()
    return _interned(Graph(matrix.shape[0], *edges, labels, digest))


@lru_cache(maxsize=8)
def _interned(graph: Graph) -> Graph:
    """The first of several equal graphs, so that they share what it has computed."""
    return graph


def read_matrix(
    value: Any, nodes: Sequence[Hashable] | None, name: str
) -> tuple[sparse.csr_array, tuple[Hashable, ...] | None]:
    """A finite symmetric matrix in the order of `nodes`, and its labels."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"'{name}' is traced by JAX, but a graph must be fixed. Close over it or bind it "
            "with functools.partial; to learn the weights, use graph_factor_analysis."
        )
    labels: tuple[Hashable, ...] | None
    if is_networkx(value):
        matrix, labels = _read_networkx(value, name)
    else:
        labels = tuple(value.columns) if hasattr(value, "columns") else None
        if labels and set(getattr(value, "index", ())) == set(labels):
            value = value.loc[list(labels)]
        matrix = value if sparse.issparse(value) else np.asarray(value, dtype=float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"'{name}' must be a square matrix, but its shape is {matrix.shape}.")
    matrix = sparse.csr_array(matrix, dtype=float, copy=True)
    if nodes is not None:
        order = positions(nodes, labels, matrix.shape[0], name)
        matrix, labels = matrix[order][:, order], tuple(nodes)
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        place = _first(matrix, ~np.isfinite(matrix.data), labels)
        raise ValueError(f"'{name}' is not finite at {place}. Use 0 where there is no edge.")
    skew = abs(matrix - matrix.T) > ASYMMETRY * abs(matrix)
    if skew.nnz:
        skew = skew + skew.T
        raise ValueError(
            f"'{name}' is not symmetric at {_first(skew, skew.data, labels)}, so it is directed. "
            "Symmetrise the adjacency matrix, for example as (W + W.T) / 2."
        )
    return matrix, labels


def is_networkx(value: Any) -> bool:
    networkx = sys.modules.get("networkx")  # importing it is slow, and its user already has
    return networkx is not None and isinstance(value, networkx.Graph)


def positions(
    nodes: Sequence[Hashable], labels: Sequence[Hashable] | None, size: int, name: str
) -> np.ndarray:
    """Where each of `nodes` stands among the `size` labels of the argument `name`."""
    if len(nodes) != size:
        raise ValueError(f"'{name}' has {size} nodes, but {len(nodes)} are expected.")
    if labels is None:
        return np.arange(size)
    place = {label: index for index, label in enumerate(labels)}
    try:
        return np.array([place.pop(node) for node in nodes])
    except KeyError as error:
        raise ValueError(
            f"'{name}' has no node {error}, or it is listed twice. Use the same labels in both."
        ) from None


def _read_networkx(graph: Any, name: str) -> tuple[sparse.csr_array, tuple[Hashable, ...]]:
    import networkx

    if graph.is_directed():
        raise ValueError(f"'{name}' is directed. Symmetrise it with .to_undirected().")
    labels = list(graph)
    if set(graph.graph.get("node_order", ())) == set(labels):
        labels = list(graph.graph.get("node_order", ()))
    elif all(isinstance(label, int | np.integer) for label in labels):
        labels.sort()
    if not labels:
        raise ValueError(f"'{name}' has no nodes.")
    matrix = networkx.to_scipy_sparse_array(graph, labels, dtype=float)
    return matrix - sparse.diags_array(matrix.diagonal()), tuple(labels)


def edge_weights(matrix: Any, labels: Sequence[Hashable] | None, name: str) -> sparse.coo_array:
    """The upper triangle of W, from W itself or from L."""
    is_laplacian = matrix.diagonal().any()
    weights = sparse.triu(-matrix if is_laplacian else matrix, k=1, format="csr")
    weights.eliminate_zeros()
    unbalanced = abs(matrix.sum(axis=1)) > ROW_SUM * abs(matrix).sum(axis=1)
    if is_laplacian and unbalanced.any():
        raise ValueError(
            f"'{name}' is not a Laplacian: row {unbalanced.argmax()} does not sum to zero. "
            "Pass L = D − W, or the adjacency matrix W with a zero diagonal."
        )
    if (weights.data < 0).any():
        raise ValueError(
            f"'{name}' has a negative weight on the edge "
            f"{_first(weights, weights.data < 0, labels)}. Remove the edge or make it positive."
        )
    return weights.tocoo()


def _first(matrix: Any, where: np.ndarray, labels: Sequence[Hashable] | None) -> str:
    """The pair of nodes at the first stored entry that `where` marks, for a message."""
    entries, index = matrix.tocoo(), where.argmax()
    row, column = entries.row[index], entries.col[index]
    return f"({labels[row]}, {labels[column]})" if labels else f"({row}, {column})"
