"""The posterior over the weights of `graph_factor_analysis`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models import graph_factor_analysis
from ppl_models.graph import laplacian_of
from ppl_models.signals import ends_of, permitted_keys, read_rows, require_variation

from ..graphs.fit import edge_table
from ..graphs.learn import bind
from ..graphs.screening import warn_of_odd_nodes, warn_of_time_order
from ..graphs.summary import summarize
from ..model.batches import Batches
from ..model.call import float64
from ..model.partitions import is_lazy
from ..model.prepare import prepare
from ..model.replay import replay
from ..posteriors.sampled import Sampled
from ..samplers.nuts import Sampler, warn_if_unmixed
from .posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

MAX_NODES = 60
WARMUP = 400


class GraphPosterior(Posterior):
    """A `Posterior` whose sites `weights` and `edge` can be read as a table of pairs."""

    @property
    def edges(self) -> pd.DataFrame:
        """Every permitted pair, likeliest first, with its probability of being an edge.

        `weight` is the posterior median, and `low` and `high` bound the central 90% interval.
        """
        signals, chains = self.call.arguments["signals"], self.solution.chains
        assert chains is not None
        size = signals.shape[1]
        keys = permitted_keys(tuple(range(size)), self.call.model.keywords["allowed"], None)  # type: ignore[attr-defined]
        found = replay(self.call, {site: np.concatenate(x) for site, x in chains.draws.items()})
        low, middle, high = np.quantile(found["weights"], [0.05, 0.5, 0.95], axis=0)
        columns = {"probability": found["edge"].mean(0), "weight": middle}
        nodes = tuple(signals.columns or range(size))
        columns |= {"low": low, "high": high}
        return edge_table(nodes, *ends_of(keys, size), columns, "probability")


def fit_graph(
    model: Callable[..., Any],
    args: tuple,
    kwargs: Mapping[str, Any],
    *,
    seed: int,
    draws: int,
    chains: int,
    progress: bool | None,
) -> Posterior | None:
    """NUTS on the generative model with an unknown graph; None for any other call."""
    bound = bind(model, args, kwargs)
    if bound is None or bound[0] is not graph_factor_analysis or bound[2]["laplacian"] is not None:
        return None
    _, signals, settings = bound
    if is_lazy(signals):
        raise ValueError("A posterior over graphs needs the rows in memory. Use learn_graph.")
    values, nodes = read_rows(signals)
    size = len(nodes)
    if size > MAX_NODES:
        raise ValueError(
            f"signals has {size:,} nodes, and a posterior over graphs takes {MAX_NODES} at most. "
            "Use learn_graph(graph_factor_analysis, signals).with_stability()."
        )
    summary = summarize(values, nodes)
    require_variation(summary.count, summary.low, summary.high, nodes)
    warn_of_odd_nodes(data := summary.centred(), nodes)
    warn_of_time_order(values - data.means)
    # The pairs are fixed by position here, while the labels are at hand.
    keys = permitted_keys(nodes, settings["allowed"], settings.pop("forbidden"))
    settings["allowed"] = laplacian_of(size, *ends_of(keys, size), np.ones(len(keys)))
    call = prepare(partial(graph_factor_analysis, **settings), (signals,), {})
    with float64(call):
        sampler = Sampler(call.run, warmup=WARMUP)
    found = sampler.run(seed, draws, chains, accept=0.9, progress=progress)
    warn_if_unmixed(found)
    return GraphPosterior(Sampled(call, found), Batches(call), "nuts")
