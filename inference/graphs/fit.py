"""The record of a learned graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from ppl_models.graph_factor import Form
from ppl_models.signals import Nodes, ends_of

from .selection import FactorFit
from .summary import Centred

if TYPE_CHECKING:
    import networkx
    import pandas as pd


@dataclass(frozen=True)
class Origin:
    """What a graph was learned from, for the calls that check it or build on it."""

    model: Callable[..., Any]
    settings: Mapping[str, Any]  # the model's keywords, as given
    data: Centred
    factors: FactorFit | None  # of `graph_factor_analysis`


@dataclass(frozen=True, eq=False, repr=False)
class LearnedGraph:
    """The most probable graph of a model. Nodes are in the order of the signals' columns."""

    laplacian: sparse.csr_array
    nodes: Nodes
    signals: Any  # denoised, with the gaps filled; a Dask array if the readings were in Dask
    readings: Any  # as given, with NaN in the gaps
    objective: np.ndarray  # what the learner minimised, after each of its rounds
    converged: bool
    alpha: float | None  # of the smoothness models
    beta: float | None
    noise_scale: float | None  # of `graph_factor_analysis`
    negative: np.ndarray  # the keys of the edges whose two nodes move in opposite directions
    node_scales: np.ndarray  # by which each node is divided before the Laplacian applies to it
    origin: Origin
    stability: sparse.csr_array | None = None  # of every pair, after `with_stability`

    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each edge once, as arrays: the positions of its two nodes, and its weight."""
        entries = sparse.coo_array(self.laplacian)
        upper = (entries.row < entries.col) & (entries.data != 0)
        return entries.row[upper], entries.col[upper], -entries.data[upper]

    def edge_keys(self) -> np.ndarray:
        """The key of each edge, source · nodes + target, in the order of `pairs`."""
        source, target, _ = self.pairs()
        return source.astype(np.int64) * len(self.nodes) + target

    def signs(self) -> np.ndarray:
        """The sign of each edge, in the order of `pairs`."""
        return np.where(np.isin(self.edge_keys(), self.negative), -1, 1)

    @property
    def standardized(self) -> bool:
        """Whether the nodes were put on one scale."""
        return bool((self.node_scales != 1).any())

    @property
    def form(self) -> Form | None:
        """The freedom that `graph_factor_analysis` took, as its keyword for a sampler."""
        return None if self.origin.factors is None else self.origin.factors.form

    def weights_at(self, keys: np.ndarray) -> np.ndarray:
        """The weights of the pairs that have these keys, with zero where there is no edge."""
        return (-self.laplacian)[ends_of(keys, len(self.nodes))]

    @property
    def edges(self) -> pd.DataFrame:
        """One row an edge, heaviest first: source, target, weight, sign, and any stability."""
        source, target, weight = self.pairs()
        columns = {"weight": weight, "sign": self.signs()}
        if self.stability is not None:
            columns["stability"] = self.stability[source, target] if len(weight) else weight
        return edge_table(self.nodes, source, target, columns, "weight")

    def to_networkx(self) -> networkx.Graph:
        """Every node, and every edge with its columns of `edges` as attributes."""
        import networkx

        graph = networkx.Graph(node_order=self.nodes)
        graph.add_nodes_from(self.nodes)
        graph.update(networkx.from_pandas_edgelist(self.edges, edge_attr=True))
        return graph

    def rows_in_memory(self, use: str) -> np.ndarray:
        """The readings, for a call that cannot work on partitions."""
        if not isinstance(self.readings, np.ndarray):
            raise ValueError(f"{use} needs the rows in memory. Learn from a sample of them first.")
        return self.readings

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return (
            f"GraphFit({self.origin.model.__name__}: {len(self.nodes):,} nodes, "
            f"{len(self.pairs()[0]):,} edges, {state})"
        )


def edge_table(
    nodes: Nodes, source: np.ndarray, target: np.ndarray, columns: Mapping[str, Any], by: str
) -> pd.DataFrame:
    """A table of labelled pairs and their `columns`, in falling order of the column `by`."""
    import pandas as pd

    labels = pd.Index(nodes, tupleize_cols=False)
    table = pd.DataFrame({"source": labels[source], "target": labels[target], **columns})
    return table.sort_values(by, ascending=False, ignore_index=True)
