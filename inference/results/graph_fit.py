"""A learned graph."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    import networkx
    import pandas as pd


@dataclass(frozen=True, eq=False)
class GraphFit:
    """The most probable graph of a model. Nodes are in the order of the signals' columns."""

    laplacian: sparse.csr_array = field(repr=False)
    nodes: tuple[Hashable, ...] = field(repr=False)
    signals: Any = field(repr=False)  # denoised, with the gaps filled
    readings: Any = field(repr=False)  # as given, with NaN in the gaps
    objective: np.ndarray = field(repr=False)  # one value a round
    converged: bool
    alpha: float | None
    beta: float | None

    @property
    def edges(self) -> pd.DataFrame:
        """One row an edge, heaviest first: source, target and weight."""
        import pandas as pd

        weights = sparse.triu(-sparse.csr_array(self.laplacian), k=1, format="coo")
        weights.eliminate_zeros()
        labels = pd.Index(self.nodes, tupleize_cols=False)
        table = pd.DataFrame(
            {"source": labels[weights.row], "target": labels[weights.col], "weight": weights.data}
        )
        return table.sort_values("weight", ascending=False, ignore_index=True)

    def to_networkx(self) -> networkx.Graph:
        """Every node, and every edge with its columns of `edges` as attributes."""
        import networkx

        graph = networkx.Graph(node_order=self.nodes)
        graph.add_nodes_from(self.nodes)
        graph.update(networkx.from_pandas_edgelist(self.edges, edge_attr=True))
        return graph
