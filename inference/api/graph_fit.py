"""The result of `learn_graph`."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from ..graphs.denoise import denoised, field_of, mean_log_density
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

    def score(self, readings: Any) -> float:
        """The mean log density of a row, with its gaps integrated out. Higher is better.

        On rows that were held out, it compares graphs of the same nodes, from any of the models.
        """
        return mean_log_density(self._field, self.nodes, readings)

    @cached_property
    def _field(self) -> Field:
        return field_of(self)

    def with_stability(
        self,
        splits: int = 20,
        block: int | None = None,
        seed: int = 0,
        *,
        progress: bool | None = None,
    ) -> GraphFit:
        """The same fit, with each edge's share of the graphs learned from half of the rows.

        Each split deals blocks of `block` consecutive rows into two halves. By default the
        length follows the autocorrelation. A half that looks like noise counts as no edges.
        A progress bar appears after five seconds, unless `progress` forces or forbids it.
        """
        return replace(self, stability=edge_stability(self, splits, block, seed, progress))

    def stored(self, *, for_pickle: bool) -> Stored:
        return stored_graph(self, for_pickle=for_pickle)

    def _repr_html_(self) -> str:
        from ..graphs.report import graph_card

        return graph_card(self)
