"""What `fit` returns for a graph model with an unknown graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..graphs.posterior import pair_table, sample_graphs
from ..model.batches import Batches
from ..posteriors.prediction import Prediction
from .posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd


class GraphPosterior(Posterior):
    """A `Posterior` whose sites `weights` and `edge` can be read as a table of pairs."""

    stored_as = "graph posterior"

    def predict(self, *args: Any, **kwargs: Any) -> Prediction:
        """Replicates of the fitted rows. The model's priors follow those, so it takes no others."""
        try:
            return super().predict(*args, **kwargs)
        except ValueError as error:
            if not (args or kwargs):
                raise
            raise ValueError(
                "A posterior over graphs predicts only the rows that it was fitted to. For new "
                "rows, use learn_graph(graph_factor_analysis, signals).denoise(rows)."
            ) from error

    @property
    def edges(self) -> pd.DataFrame:
        """Every permitted pair, likeliest first, with its probability of being an edge.

        `weight` is the posterior median, and `low` and `high` bound the central 90% interval.
        """
        assert self.solution.chains is not None
        return pair_table(self.call, self.solution.chains)


def fit_graph(
    model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any], **run: Any
) -> GraphPosterior | None:
    """The posterior over graphs, or None if this call does not ask for one."""
    solution = sample_graphs(model, args, kwargs, **run)
    return None if solution is None else GraphPosterior(solution, Batches(solution.call), "nuts")
