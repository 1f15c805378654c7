"""`cross_check` on a learned graph."""

from dataclasses import replace

import graph_problems as problems
import networkx as nx
import numpy as np
import pytest

from ppl_inference import cross_check, learn_graph
from ppl_inference.graphs import check as graph_check
from ppl_inference.graphs.learners import LEARNERS
from ppl_models import graph_factor_analysis, log_degree, smooth_signals


@pytest.mark.parametrize("model", LEARNERS)
@pytest.mark.slow
def test_a_fit_agrees_and_weights_a_hundredth_off_disagree(model):
    signals = problems.field(6, 40)
    if model is not log_degree:
        signals[[3, 3, 8], [0, 2, 4]] = np.nan
    fit = learn_graph(model, signals, degree=3)
    check, short = cross_check(fit, chains=2, draws=2000), {"chains": 1, "draws": 100}
    assert check.verdict == "agree", check.reason
    assert cross_check(replace(fit, laplacian=1.01 * fit.laplacian), **short).verdict == "disagree"
    order = np.roll(np.arange(6), 1)
    permuted = replace(fit, laplacian=fit.laplacian[order][:, order])
    assert cross_check(permuted, **short).verdict == "disagree"


@pytest.mark.parametrize(
    "model", [graph_factor_analysis, pytest.param(smooth_signals, marks=pytest.mark.slow)]
)
def test_a_large_graph_is_sampled_by_neighbourhoods(model):
    signals = problems.with_gaps(problems.on_a_tree(np.random.default_rng(0), 80, 64, 0.8), 0.005)
    signals *= np.geomspace(1, 9, 64)
    fit = learn_graph(model, signals)
    check = cross_check(fit)
    assert check.verdict == "agree" and f"of the {len(fit.edges)} edges" in check.reason
    assert cross_check(problems.with_moved_edges(fit, 0.05)).verdict == "disagree"


@pytest.mark.slow
def test_the_neighbourhoods_alone_notice_a_fit_that_is_no_mode(monkeypatch):
    fit = learn_graph(log_degree, problems.field(60, 200), degree=4)
    monkeypatch.setattr(graph_check, "STATIONARY", np.inf)
    assert cross_check(replace(fit, laplacian=1.5 * fit.laplacian)).verdict == "disagree"


def test_a_wrong_sign_disagrees():
    fit = learn_graph(
        graph_factor_analysis, problems.on_a_tree(np.random.default_rng(0), 200, 4, -0.6)
    )
    assert len(fit.negative) == 3
    assert cross_check(replace(fit, negative=fit.negative[1:])).verdict == "disagree"


def test_wrong_signals_and_a_wrong_penalty_disagree():
    fit = learn_graph(smooth_signals, problems.field(60, 20), degree=4)
    assert cross_check(replace(fit, signals=fit.readings)).verdict == "disagree"
    assert cross_check(replace(fit, beta=1.05 * fit.beta)).verdict == "disagree"


@pytest.mark.parametrize("model", LEARNERS)
def test_an_edge_that_was_forbidden_disagrees(model):
    signals = problems.field(6, 40)
    free = learn_graph(model, signals, degree=3)
    heaviest = nx.Graph([tuple(free.edges[["source", "target"]].iloc[0])])
    barred = learn_graph(model, signals, degree=3, forbidden=heaviest)
    check = cross_check(replace(barred, laplacian=free.laplacian))
    assert check.verdict == "disagree" and "not one that the model allows" in check.reason


@pytest.mark.filterwarnings("ignore:signals")
def test_a_graph_without_edges_is_inconclusive():
    noise = np.random.default_rng(0).standard_normal((100, 8))
    check = cross_check(learn_graph(graph_factor_analysis, noise))
    assert check.verdict == "inconclusive" and "no edges" in check.reason
