"""Graph-learning problems with known answers, and the same alternation written in cvxpy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

# Dong et al.'s three families, with α and β tuned on the truth and the F-measure that they give.
TUNED = {
    "geometric": (0.012, 0.79, 0.85),
    "Erdős–Rényi": (0.0032, 0.1, 0.71),
    "Barabási–Albert": (0.0025, 0.05, 0.89),
}
TIGHT = {"eps_abs": 1e-12, "eps_rel": 1e-12, "max_iter": 200_000}  # OSQP as an exact reference


def synthetic(family: str, seed: int, rows: int = 100, size: int = 20) -> tuple[np.ndarray, Any]:
    """Signals from N(0, L†) plus noise of sd 0.5, with tr L = n, and the true weights."""
    rng = np.random.default_rng([seed, list(TUNED).index(family)])
    if family == "geometric":
        weights = np.exp(-pdist(rng.random((size, 2)), "sqeuclidean") / 0.5)
        weights = squareform(np.where(weights < 0.75, 0, weights))
    elif family == "Erdős–Rényi":
        weights = nx.to_numpy_array(nx.gnp_random_graph(size, 0.2, seed=rng))
    else:
        weights = nx.to_numpy_array(nx.barabasi_albert_graph(size, 1, seed=rng))
    weights *= size / weights.sum()
    return signals_on(weights, rows, rng), weights


def signals_on(weights: np.ndarray, rows: int, rng: Any, noise: float = 0.5) -> np.ndarray:
    spectrum, axes = np.linalg.eigh(sparse.csgraph.laplacian(weights))
    scales = np.where(spectrum > 1e-9, np.maximum(spectrum, 1e-9) ** -0.5, 0)
    smooth, errors = rng.standard_normal((2, rows, len(weights)))
    return smooth * scales @ axes.T + noise * errors


def field(size: int, rows: int, seed: int = 0) -> np.ndarray:
    """Noisy random waves, read at random points of the unit square."""
    rng = np.random.default_rng(seed)
    phases = rng.normal(0, size**0.5 / 4, (200, 2)) @ rng.random((2, size))
    waves = np.cos(phases + rng.uniform(0, 2 * np.pi, (200, 1)))
    return rng.standard_normal((rows, 200)) @ waves / 10 + 0.1 * rng.standard_normal((rows, size))


def on_a_tree(rng: Any, rows: int, size: int, correlation: float) -> np.ndarray:
    """Nodes of unit variance, each of which follows one before it."""
    signals = rng.standard_normal((rows, size))
    for node in range(1, size):
        signals[:, node] *= np.sqrt(1 - correlation**2)
        signals[:, node] += correlation * signals[:, rng.integers(node)]
    return signals


def with_gains(signals: np.ndarray, seed: int = 0) -> np.ndarray:
    """The signals with a log-normal gain and a random sign on each node."""
    rng, size = np.random.default_rng(seed), signals.shape[1]
    return signals * rng.lognormal(0, 0.7, size) * rng.choice([-1, 1], size)


def across_blocks(found: np.ndarray, blocks: list[np.ndarray]) -> np.ndarray:
    """The entries of a matrix over nodes at the pairs that lie in different blocks of columns."""
    labels = np.repeat(range(len(blocks)), [block.shape[1] for block in blocks])
    return found[labels[:, None] < labels]


def with_gaps(signals: Any, share: float = 0.1, seed: int = 0) -> Any:
    return signals + np.where(np.random.default_rng(seed).random(signals.shape) < share, np.nan, 0)


def real(folder: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Readings and the reference graph's adjacency matrix."""
    signals = pd.read_csv(folder / "signals.csv", index_col=0)
    graph = nx.from_pandas_edgelist(pd.read_csv(folder / "edges.csv", dtype=str))
    graph.add_nodes_from(signals.columns)
    return signals, nx.to_numpy_array(graph, signals.columns)


def f_measure(fit: Any, truth: np.ndarray) -> float:
    found, true = fit.laplacian.toarray() < 0, truth > 0
    return 2 * (found & true).sum() / (found.sum() + true.sum())


def with_moved_edges(fit: Any, share: float, seed: int = 0) -> Any:
    """The fit with a share of its edges moved to other pairs, at the same weights."""
    rng, weights = np.random.default_rng(seed), -squareform(fit.laplacian.toarray(), checks=False)
    edges, others = np.flatnonzero(weights), np.flatnonzero(weights == 0)
    old = rng.choice(edges, int(np.ceil(share * len(edges))), replace=False)
    weights[rng.choice(others, len(old), replace=False)], weights[old] = weights[old], 0
    return replace(fit, laplacian=sparse.csr_array(sparse.csgraph.laplacian(squareform(weights))))


def incidence(size: int) -> sparse.csr_array:
    """The matrix that sums the weights of `np.triu_indices` pairs into degrees."""
    ends = np.concatenate(np.triu_indices(size, 1))
    pairs = np.tile(np.arange(len(ends) // 2), 2)
    return sparse.csr_array((np.ones(len(ends)), (ends, pairs)))


def cvxpy_alternation(
    signals: np.ndarray, alpha: float, beta: float, rounds: int, solver: str, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and centred signals of GL-SigRep, compiled once and warm-started."""
    import cvxpy as cp

    size, centred = signals.shape[1], signals - signals.mean(axis=0)
    degrees = incidence(size)
    weights, distances = cp.Variable(degrees.shape[1], nonneg=True), cp.Parameter(degrees.shape[1])
    penalty = cp.sum_squares(degrees @ weights) + 2 * cp.sum_squares(weights)
    problem = cp.Problem(cp.Minimize(distances @ weights + penalty), [cp.sum(weights) == size / 2])
    smooth = centred
    for _ in range(rounds):
        distances.value = alpha / beta * pdist(smooth.T, "sqeuclidean")
        problem.solve(solver, **options)
        laplacian = sparse.csgraph.laplacian(squareform(weights.value))
        smooth = np.linalg.solve(np.eye(size) + alpha * laplacian, centred.T).T
    return weights.value, smooth
