"""Edges that are found again in halves of the rows."""

import graph_problems as problems
import networkx as nx
import numpy as np
import pytest

from ppl_inference import learn_graph
from ppl_inference.graphs.learners import LEARNERS
from ppl_models import graph_factor_analysis, log_degree, smooth_signals


@pytest.mark.parametrize("model", LEARNERS)
def test_true_edges_are_stable(model):
    truth = nx.to_numpy_array(nx.cycle_graph(12))
    signals = problems.signals_on(truth, 600, np.random.default_rng(0))
    fit = learn_graph(model, signals, degree=2.5).with_stability(5)
    shares = fit.stability.toarray()
    assert shares[truth > 0].mean() > 0.7 and shares[truth == 0].mean() < 0.25
    assert fit.edges.stability.between(0, 1).all()
    with pytest.raises(ValueError, match="too few to split"):
        fit.with_stability(block=200)


def test_one_pair_among_independent_nodes_is_stable_and_progress_shows(capsys):
    signals = np.random.default_rng(0).standard_normal((200, 20))
    signals[:, 1] -= signals[:, 0]
    fit = learn_graph(graph_factor_analysis, signals).with_stability(3, progress=True)
    assert fit.stability[0, 1] == 1 and fit.stability.sum() < 3
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("model", [smooth_signals, log_degree])
def test_the_settings_for_half_of_the_rows_ask_for_the_same_graph(signals, model):
    doubled = learn_graph(model, np.tile(signals, (2, 1)), degree=3)
    half = learn_graph(model, signals, **LEARNERS[model].settings_for_share(doubled, 0.5))
    assert set(half.edge_keys()) == set(doubled.edge_keys())
