"""The result of `learn_graph`."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from ..graphs.denoise import denoised, field_of
from ..graphs.field import Field
from ..graphs.fit import LearnedGraph
from ..graphs.stability import edge_stability
from ..posteriors.prediction import Prediction
from ..storage.archive import Stored
from ..storage.storable import Storable
from ..storage.writing import stored_graph


class GraphFit(LearnedGraph, Storable):
    """The most probable graph of a model. Nodes are in the order of the signals' columns."""

    def denoise(self, readings: Any) -> Prediction:
        """The distribution of new rows, given their readings, which may have gaps.

        The site `signals` is free of noise, and `readings` holds what a sensor would have shown
        in each gap. Both are in the order of `nodes`, to which labelled input is aligned.
        """
        return denoised(self._field, self.nodes, readings)

    @cached_property
    def _field(self) -> Field:
        return field_of(self)

    def with_stability(self, splits: int = 20, block: int | None = None, seed: int = 0) -> GraphFit:
        """The same fit, with each edge's share of the graphs learned from half of the rows.

        Each split deals blocks of `block` consecutive rows into two halves. By default the
        length follows the autocorrelation. A half that looks like noise counts as no edges.
        """
        return replace(self, stability=edge_stability(self, splits, block, seed))

    def stored(self, *, for_pickle: bool) -> Stored:
        return stored_graph(self, for_pickle=for_pickle)

    def _repr_html_(self) -> str:
        from ..graphs.report import graph_card

        return graph_card(self)
