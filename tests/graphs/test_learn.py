"""What holds for every learner: invariance, prior knowledge, gaps, and bad input."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import graph_problems as problems
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from ppl_inference import learn_graph
from ppl_inference.graphs.learners import LEARNERS
from ppl_models import GraphNormal, graph_factor_analysis, log_degree, smooth_signals

every_model = pytest.mark.parametrize("model", LEARNERS)
NAMES = list("lkjihgfedcba")


def shape_of(fit):
    return fit.laplacian.toarray() / fit.laplacian.trace()


@every_model
@pytest.mark.parametrize("gaps", [0, 0.05])
@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_units_offsets_and_order_do_not_matter(signals, model, gaps, unit):
    rng, signals = np.random.default_rng(1), problems.with_gaps(signals, gaps)
    rows, columns, offsets = rng.permutation(150), rng.permutation(12), 1e7 * rng.random(12)
    fit = learn_graph(model, signals)
    moved = learn_graph(model, unit * (signals + offsets)[rows][:, columns])
    np.testing.assert_allclose(shape_of(moved), shape_of(fit)[columns][:, columns], atol=1e-6)
    expected = (fit.signals + offsets)[rows][:, columns]
    np.testing.assert_allclose(moved.signals / unit, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", [smooth_signals, log_degree])
def test_the_chosen_penalty_ignores_the_row_count_and_can_be_passed_back(signals, model):
    fit = learn_graph(model, signals)
    repeated = learn_graph(model, np.tile(signals, (7, 1)))
    again = learn_graph(model, signals, alpha=fit.alpha, beta=fit.beta)
    assert max(abs(other.laplacian - fit.laplacian).max() for other in (repeated, again)) < 1e-9


@every_model
@pytest.mark.parametrize("degree", [2.5, 4, 9])
def test_degree_is_met(model, degree):
    fit = learn_graph(model, problems.field(40, 200), degree=degree)
    assert 2 * len(fit.edges) / 40 == pytest.approx(degree, rel=0.1)


@every_model
def test_forms_of_input_agree(signals, model):
    whole = np.round(1000 * signals).astype(int)
    expected = learn_graph(model, whole.astype(float))
    frames = pd.DataFrame(whole, columns=NAMES), pl.DataFrame(whole, NAMES)
    for form in [whole, whole.tolist(), jnp.asarray(whole), sparse.csr_array(whole), *frames]:
        fit = learn_graph(partial(partial(model, allowed=None), form), seed=3)
        np.testing.assert_allclose(shape_of(fit), shape_of(expected), atol=1e-9)
    assert list(fit.nodes) == NAMES and fit.signals.dtype == np.float64
    assert fit.edges.weight.is_monotonic_decreasing
    stored = pickle.loads(pickle.dumps(fit))
    assert abs(GraphNormal(stored.to_networkx()).graph.laplacian() - fit.laplacian).max() < 1e-12


@every_model
def test_allowed_and_forbidden_edges(model):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 12)).cumsum(1), columns=NAMES)
    best = tuple(learn_graph(model, frame).edges.loc[0, ["source", "target"]])
    assert not learn_graph(model, frame, forbidden=nx.Graph([best])).to_networkx().has_edge(*best)
    rings = nx.union(nx.cycle_graph(sorted(NAMES[:6])), nx.cycle_graph(NAMES[6:]))
    fit = learn_graph(model, frame, allowed=rings)
    assert len(fit.edges) and all(rings.has_edge(*edge) for edge in fit.to_networkx().edges)
    for mask in nx.to_numpy_array(rings, NAMES) > 0, nx.to_pandas_adjacency(rings) > 0:
        assert abs(learn_graph(model, frame, allowed=mask).laplacian - fit.laplacian).max() == 0


@every_model
def test_gaps_are_inferred(model):
    signals = problems.field(30, 200) + 100 + 5 * np.sin(np.arange(200) / 30)[:, None]
    gappy = problems.with_gaps(signals)
    gappy[:80, 0] = gappy[100] = np.nan
    fit, missing = learn_graph(model, gappy), np.isnan(gappy)
    missing[100] = False
    assert np.isfinite(fit.signals).all() and np.isnan(fit.readings[100]).all()
    assert np.sqrt(np.mean((fit.signals - signals)[missing] ** 2)) < 0.3
    assert abs(np.mean((fit.signals - signals)[:80, 0])) < 0.3


@every_model
def test_noise_is_not_a_confident_graph(model):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((400, 25)) * rng.uniform(1, 3, 25)
    with pytest.warns(UserWarning, match="look independent"):
        fit = learn_graph(model, noise)
    assert fit.with_stability(4).stability.nnz == 0
    assert fit.edges.empty == (model is graph_factor_analysis)
    assert len(fit.to_networkx()) == 25 and np.isfinite(fit.denoise(noise[:2]).std["signals"]).all()
    for row in range(1, 400):
        noise[row] += 0.9 * noise[row - 1]
    assert learn_graph(model, noise, degree=4).with_stability(4).stability.max() <= 0.5


@every_model
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.assign(c=1.5), "node 'c' is constant"),
        (lambda x: x.assign(c=np.nan), "node 'c' has no readings"),
        (lambda x: x.assign(c=np.inf), "infinite at row 0, node 'c'"),
        (lambda x: x.assign(town="Cork"), "column 'town'"),
        (lambda x: x.assign(day=pd.Timestamp(0)), "column 'day'"),
        (lambda x: x[:1], "a single row"),
        (lambda x: x[:0], "no rows"),
        (lambda x: x[["a"]], "at least two nodes"),
        (lambda x: x["a"], "one column for each"),
    ],
)
def test_bad_signals_are_named(signals, model, change, message):
    for call in partial(learn_graph, model), model:
        with pytest.raises(ValueError, match=message):
            call(change(pd.DataFrame(signals, columns=NAMES)))


@every_model
def test_duplicates_get_a_warning_and_other_units_need_none(signals, model):
    frame = pd.DataFrame(signals, columns=NAMES)
    with pytest.warns(UserWarning, match="nodes 'a', 'copy' are duplicates"):
        assert learn_graph(model, frame.assign(copy=frame.a)).to_networkx().has_edge("a", "copy")
    with warnings.catch_warnings(action="error"):
        assert learn_graph(model, frame.assign(d=1000 * frame.d)).standardized


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (smooth_signals, {"alpha": -1}, "alpha is -1"),
        (smooth_signals, {"beta": np.nan}, "beta is nan"),
        (smooth_signals, {"beta": 1, "degree": 3}, "only one"),
        (log_degree, {"degree": 12}, "has 11 others"),
        (log_degree, {"allowed": nx.path_graph(11)}, "node 11 may have none"),
        (smooth_signals, {"allowed": nx.DiGraph([(0, 1)])}, "'allowed' is directed"),
        (smooth_signals, {"allowed": np.tri(12)}, "'allowed' is not symmetric"),
        (smooth_signals, {"allowed": nx.Graph([(0, 1, {"weight": -1})])}, "negative weight"),
        (smooth_signals, {"forbidden": nx.Graph([(0, "x")])}, "node 'x'"),
        (smooth_signals, {"forbidden": np.ones((3, 3))}, "3 nodes, but 12"),
        (smooth_signals, {"forbidden": np.ones((12, 12))}, "leave no pair"),
        (log_degree, {"standardize": "yes"}, "standardize is 'yes'"),
        (graph_factor_analysis, {"form": {}}, "form is what learn_graph chooses"),
        (graph_factor_analysis, {"noise_scale": 0}, "noise_scale is 0"),
        (graph_factor_analysis, {"laplacian": nx.path_graph(12)}, "no graph to learn"),
    ],
)
def test_bad_settings_are_named(signals, model, keywords, message):
    with pytest.raises(ValueError, match=message):
        learn_graph(model, signals, **keywords)


def test_other_models_and_sizes_past_the_limits_are_refused(signals):
    with pytest.raises(TypeError, match="cannot solve <lambda>"):
        learn_graph(lambda x: smooth_signals(x), signals)
    with pytest.raises(ValueError, match="takes 2,000 nodes at most"):
        learn_graph(graph_factor_analysis, np.zeros((3, 2001)))
    with pytest.raises(ValueError, match="takes 200,000 nodes at most"):
        learn_graph(smooth_signals, np.zeros((3, 200_001)))


@every_model
def test_threads_and_changes_in_place(signals, model):
    fit = learn_graph(model, signals)
    with ThreadPoolExecutor(4) as pool:
        for other in pool.map(partial(learn_graph, model), [signals] * 8):
            assert abs(other.laplacian - fit.laplacian).max() < 1e-9
    signals[:] = signals[:, ::-1].copy()
    np.testing.assert_array_equal(fit.readings, signals[:, ::-1])
    np.testing.assert_allclose(
        shape_of(learn_graph(model, signals)), shape_of(fit)[::-1, ::-1], atol=1e-7
    )
