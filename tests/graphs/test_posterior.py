"""The posterior over graphs that `fit` samples."""

import pickle

import graph_problems as problems
import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ppl_inference import fit
from ppl_models import graph_factor_analysis


def test_independent_pairs_are_improbable_and_a_negative_one_is_found():
    signals = np.random.default_rng(0).standard_normal((5000, 6)) * np.geomspace(1, 100, 6)
    signals[:, 1] -= 3 * signals[:, 0]
    post = fit(graph_factor_analysis, signals, draws=200, chains=2)
    best = post.edges.iloc[0]
    assert (best.source, best.target, best.sign) == (0, 1, -1) and best.probability > 0.9
    assert post.edges.probability[1:].max() < 0.6
    assert post.call.sites["signals"].shape == (5000, 6)  # though the chains pooled the rows
    with pytest.raises(ValueError, match=r"only the rows that it was fitted to.*denoise"):
        post.predict(signals[:9])


def test_the_posterior_gives_each_pair_an_interval_and_a_probability():
    truth, names = nx.to_numpy_array(nx.path_graph(6)), list("fedcba")
    signals = problems.signals_on(truth, 200, np.random.default_rng(0), noise=0.3)
    post = fit(
        graph_factor_analysis,
        pd.DataFrame(signals, columns=names),
        noise_scale=0.3,
        forbidden=nx.Graph([("a", "f")]),
        draws=200,
        chains=2,
    )
    edges = pickle.loads(pickle.dumps(post)).edges
    assert len(edges) == 14 and post.mean["edge"].max() == pytest.approx(edges.probability[0])
    present, absent = edges[:5], edges[5:]
    assert sorted(present.source + present.target) == ["ba", "cb", "dc", "ed", "fe"]
    assert present.probability.min() > 0.9 and absent.probability.max() < 0.5
    assert ((present.low < 1) & (present.high > 1)).sum() >= 4
    with pytest.raises(ValueError, match="with_stability"):
        fit(graph_factor_analysis, np.zeros((5, 61)))
