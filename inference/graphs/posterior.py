"""The posterior over graphs, sampled by NUTS, and its table of pairs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.signals import ends_of, mask_of, permitted_keys, read_rows

from ..errors import require_counts
from ..model.call import Call, float64
from ..model.containers import is_lazy
from ..model.prepare import prepare
from ..model.replay import replay
from ..posteriors.sampled import Sampled
from ..samplers.chains import Chains
from ..samplers.nuts import Sampler, warn_if_unmixed
from .fit import edge_table
from .learn import graph_call, screened
from .screening import warn_of_time_order
from .summary import summarize

if TYPE_CHECKING:
    import pandas as pd

WARMUP = 400  # steps, few because the latent sites are free of units and start near the posterior
SCATTER = 0.2  # of the chains' starts about the mode, too little to turn a common factor round
ACCEPT = 0.9  # above the usual 0.8, for shorter steps across the threshold that makes an edge


def sample_graphs(
    model: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any], **run: Any
) -> Sampled | None:
    """Draws of an unknown graph; None unless the model's learner offers a posterior over graphs.

    `run` holds the `seed`, `draws`, `chains` and `progress` of `fit`.
    """
    given = graph_call(model, args, kwargs)
    if given is None or given.graph_is_known:
        return None
    if (most := given.learner.limits.sampled_nodes) is None:
        return None
    if is_lazy(given.signals):
        raise ValueError("A posterior over graphs needs the rows in memory. Use learn_graph.")
    values, nodes = read_rows(given.signals)
    if len(nodes) > most:
        raise ValueError(
            f"signals has {len(nodes):,} nodes, and a posterior over graphs takes {most} at most. "
            f"Use learn_graph({given.model.__name__}, signals).with_stability()."
        )
    data = screened(summarize(values, nodes), given.learner)
    warn_of_time_order((values - data.means) / data.sds)
    # The pairs are fixed by position here, while the labels are at hand.
    settings = dict(given.settings)
    keys = permitted_keys(nodes, settings["allowed"], settings.pop("forbidden"))
    settings["allowed"] = mask_of(keys, len(nodes))
    start = given.learner.sampler_start(data, nodes, given.settings)
    call, quick = (
        prepare(
            partial(given.model, **{**settings, **start.settings, **more}), (given.signals,), {}
        )
        for more in ({}, start.shortcuts)
    )
    with float64(quick):
        sampler = Sampler(quick.run, warmup=WARMUP)
    starts = None
    if start.values:
        require_counts(chains=run["chains"])
        mode = sampler.unconstrain({site: x[None] for site, x in start.values.items()})
        shape = run["chains"], sampler.size
        starts = mode + SCATTER * np.random.default_rng(run["seed"]).standard_normal(shape)
    chains = sampler.run(accept=ACCEPT, starts=starts, **run)
    warn_if_unmixed(chains)
    return Sampled(call, chains)


def pair_table(call: Call, chains: Chains) -> pd.DataFrame:
    """Each permitted pair's probability and weight, from what `sample_graphs` returned."""
    assert isinstance(call.model, partial)
    signals = call.arguments["signals"]
    size = signals.shape[1]
    keys = permitted_keys(tuple(range(size)), call.model.keywords["allowed"], None)
    sites = replay(call, {site: np.concatenate(x) for site, x in chains.draws.items()})
    low, median, high = np.quantile(sites["weights"], [0.05, 0.5, 0.95], axis=0)
    columns = {"probability": sites["edge"].mean(0), "weight": median, "low": low, "high": high}
    columns["sign"] = sites["sign"][0].astype(int) if "sign" in sites else np.ones(len(keys), int)
    nodes = tuple(signals.columns or range(size))
    return edge_table(nodes, *ends_of(keys, size), columns, "probability")
