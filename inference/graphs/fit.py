"""A learned graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from ppl_models.frames import is_frame
from ppl_models.graph import positions
from ppl_models.signals import Nodes, read_rows

from ..posteriors.prediction import Prediction
from .field import Denoised, Field
from .selection import FactorFit, calibrate
from .summary import Centred

if TYPE_CHECKING:
    import networkx
    import pandas as pd

MAX_DENOISE_NODES = 4000


@dataclass(frozen=True)
class Origin:
    """What a graph was learned from, for the calls that check it or build on it."""

    model: Callable[..., Any]
    settings: Mapping[str, Any]  # the model's keywords, as given
    data: Centred
    factors: FactorFit | None  # for the generative model


@dataclass(frozen=True, eq=False, repr=False)
class LearnedGraph:
    """The most probable graph of a model. Nodes are in the order of the signals' columns."""

    laplacian: sparse.csr_array
    nodes: Nodes
    signals: Any  # denoised, with the gaps filled; a Dask array if the readings were in Dask
    readings: Any  # as given, with NaN in the gaps
    objective: np.ndarray  # one value a round
    converged: bool
    alpha: float | None  # of the smoothness models
    beta: float | None
    noise_scale: float | None  # of the generative model
    origin: Origin
    stability: sparse.csr_array | None = None  # of every pair, after `with_stability`

    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each edge once, as arrays: the positions of its two nodes, and its weight."""
        entries = sparse.coo_array(self.laplacian)
        upper = (entries.row < entries.col) & (entries.data != 0)
        return entries.row[upper], entries.col[upper], -entries.data[upper]

    @property
    def edges(self) -> pd.DataFrame:
        """One row an edge, heaviest first: source, target, weight, and any stability."""
        source, target, weight = self.pairs()
        columns = {"weight": weight}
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

    def denoise(self, readings: Any) -> Prediction:
        """The distribution of new rows, given their readings, which may have gaps.

        The site `signals` is free of noise, and `readings` holds what a sensor would have shown
        in each gap. Both are in the order of `nodes`, to which labelled input is aligned.
        """
        single = np.ndim(readings) == 1
        if single:
            readings = (
                readings.to_frame().T if hasattr(readings, "loc") else np.atleast_2d(readings)
            )
        values, labels = read_rows(readings)
        named = is_frame(readings) and self.nodes != tuple(range(len(self.nodes)))
        values = values[
            :, positions(self.nodes, labels if named else None, len(labels), "readings")
        ]
        return Prediction(Denoised(self._field, values, values.shape[single:]))

    def rows_in_memory(self, use: str) -> np.ndarray:
        """The readings, for a call that cannot work on partitions."""
        if not isinstance(self.readings, np.ndarray):
            raise ValueError(f"{use} needs the rows in memory. Learn from a sample of them first.")
        return self.readings

    @cached_property
    def _field(self) -> Field:
        if self.origin.factors is not None:
            return self.origin.factors.field
        if len(self.nodes) > MAX_DENOISE_NODES:
            raise ValueError(
                f"denoise takes {MAX_DENOISE_NODES:,} nodes at most, and the graph has "
                f"{len(self.nodes):,}. Put GraphNormal(fit.laplacian) in a model and use fit()."
            )
        return calibrate(self.origin.data, sparse.csr_array(self.laplacian))

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        return (
            f"GraphFit({self.origin.model.__name__}: {len(self.nodes):,} nodes, "
            f"{len(self.pairs()[0]):,} edges, {state})"
        )


def edge_table(
    nodes: Nodes, source: np.ndarray, target: np.ndarray, columns: Mapping[str, Any], by: str
) -> pd.DataFrame:
    """Labelled pairs with their columns, in falling order of one of those."""
    import pandas as pd

    labels = pd.Index(nodes, tupleize_cols=False)
    table = pd.DataFrame({"source": labels[source], "target": labels[target], **columns})
    return table.sort_values(by, ascending=False, ignore_index=True)
